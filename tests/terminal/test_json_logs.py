"""Under --log-format json. Both streams are read as one, as a container's are."""

import json
import re
import signal

import pytest

JSON = ("--log-format", "json")


def events(log):
    found = [json.loads(line) for line in log.splitlines()]
    assert all({"timestamp", "level", "message"} <= event.keys() for event in found)
    return found


def test_a_run_of_three_services_is_all_json(folder):
    address = r"listening on (http://[\d.:]+)\D"
    server = folder.start("env-server", "--config", "tiny.toml", "--bind", "127.0.0.1:0", *JSON)
    run = ("--config", "tiny.toml", "--out", "run", "--set", f"env.urls={server.says(address)[1]}")
    # On a terminal too, which would otherwise have a bar.
    learner = folder.start("learner", *run, "--bind", "127.0.0.1:0", *JSON, columns=400)
    actor = folder.start("actor", *JSON, "--learner", learner.says(address)[1], "--threads", "1")

    learner.exits_with(0)
    server.child.terminate()
    assert events(actor.exits_with(0)) and events(server.exits_with(0))
    said = events(learner.log.read_text())
    records = folder.lines("run/metrics.jsonl")
    steps = [event for event in said if "loss" in event]
    for field in ("step", "reward_mean", "loss", "tokens_per_second"):
        assert [event[field] for event in steps] == [record[field] for record in records]
    assert all(event["actors"] == 1 and event["tokens_per_second"] > 0 for event in steps)
    [summary] = [event for event in said if event["target"] == "outcome"]
    assert (summary["step"], summary["directory"]) == (4, "run") and "Adapter: run/adapter" in summary["message"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("learner --config tiny.toml --set train.stesp=1 --log-format json", "train.steps"),
        ("learner --log-format json eval --config missing.toml", "cannot read missing.toml"),
        ("learner eval --log-format=json --confg tiny.toml", "--confg"),
        ("actor --log-format json", "--learner"),
        ("env-server --log-format=json check --config missing.toml", "cannot read missing.toml"),
    ],
)
def test_errors_are_json_whatever_the_level(folder, command, cause):
    [error] = events(folder.run(*command.split(), code=2, RUST_LOG="off"))
    assert (error["level"], error["exit_code"]) == ("ERROR", 2) and cause in error["message"]


def test_a_stop_and_a_bad_level_are_json(folder):
    learner = folder.start("learner", "--config", "tiny.toml", "--set", "train.steps=100000", *JSON, RUST_LOG="a=b=c")
    learner.says("step 1/")
    learner.child.send_signal(signal.SIGTERM)
    first, *_, last = events(learner.exits_with(75))
    assert "RUST_LOG is ignored" in first["message"]
    assert last["exit_code"] == 75 and re.match("interrupted", last["message"])
