"""What an OTLP receiver is sent, and what becomes of a run whose collector is no good."""

import os
import re
import socket
import subprocess
import sys

import pytest
import yaml
from conftest import KEY, STEPS, Fleet
from otlp import Receiver, Span
from rig import REPOSITORY, RUN, Rig

COLLECTOR = REPOSITORY / "deploy/otel-collector.yaml"


def groups(spans: list[Span], purpose: str = "train") -> list[Span]:
    return [span for span in spans if span.name == "group" and span["purpose"] == purpose]


def service(span: Span) -> str:
    return span.resource["service.name"]


def size(span: Span) -> int:
    return 1 + sum(map(size, span.children))


def test_one_trace_follows_each_group_through_three_processes_to_its_step(fleet: Fleet) -> None:
    spans = fleet.receiver.spans()
    assert sorted(group["step"] for group in groups(spans)) == sorted(2 * list(range(1, STEPS + 1)))
    followed = 0
    for group in groups(spans):
        leases, (queued,), (step,) = group.named("lease"), group.named("queued"), group.named("step")
        line = fleet.rig.lines("out/metrics.jsonl")[group["step"] - 1]
        assert (group.parent, group["outcome"], service(group)) == (b"", "trained", "troupe-learner")
        assert (step["step"], step["loss"]) == (line["step"], line["loss"])
        assert step["staleness"] == step["step"] - 1 - leases[0]["version"]
        assert group.start <= leases[0].start < queued.start <= queued.end <= step.start < step.end <= group.end
        # The victim's spans died with it, and a straggler's episodes are played twice.
        if len(leases) > 1 or not leases[0]["actor"].endswith(f"/{fleet.survivor}"):
            continue
        followed += 1
        assert size(group) == sum(span.trace == group.trace for span in spans), "a span has no parent"
        episodes = leases[0].named("episode")
        assert sorted(episode["episode"] for episode in episodes) == [0, 1, 2]
        for episode in episodes:
            turns = episode.named("turn")
            assert (service(episode), episode["outcome"], episode["turns"]) == ("troupe-actor", "played", len(turns))
            assert sum(turn["completion_tokens"] for turn in turns) == episode["completion_tokens"] > 0
            assert all([part.name for part in turn.children] == ["reply", "act"] for turn in turns)
            calls = [*episode.named("start"), *(turn.children[1] for turn in turns), *episode.named("finish")]
            answers = [answer for call in calls for answer in call.children]
            ending = [] if episode["stop_reason"] == "done" else ["finish"]
            expected = [f"environment {call}" for call in ("start", *["step"] * len(turns), *ending)]
            assert [answer.name for answer in answers] == expected
            assert {service(answer) for answer in answers} == {"troupe-env-server"}
            assert all(a.start <= b.start <= b.end <= a.end for a, b in zip(calls, answers, strict=True))
    assert followed > STEPS
    assert {"weights", "finish"} <= {span.name for span in spans}
    assert {group["outcome"] for group in groups(spans, "eval")} == {"evaluated"}


def test_a_replay_is_in_the_trace_of_the_lease_that_was_lost(fleet: Fleet) -> None:
    (group,) = (span for span in fleet.receiver.spans() if span.events)
    assert group.events == [("setback", {"troupe.cause": "loss"})] and not group.is_error
    (lost,) = (lease for lease in group.named("lease") if lease.is_error)
    assert lost["outcome"] == "lost" and lost["actor"].endswith(f"/{fleet.victim}")
    (replay,) = (lease for lease in group.named("lease") if lease["attempt"] == 2)
    assert replay.start >= lost.end
    assert [episode["outcome"] for episode in replay.children if episode["attempt"] == 2] == ["played"]


def test_the_variables_are_followed_and_spans_hold_no_secret_and_no_text(fleet: Fleet) -> None:
    spans = fleet.receiver.spans()
    assert fleet.receiver.headers["x-key"] == KEY
    assert all(span.resource["team"] == "research" for span in spans)
    assert b"hush" not in fleet.receiver.everything() and "hush" not in fleet.logs
    texts = {key for span in spans for key, value in span.attributes.items() if isinstance(value, str)}
    assert texts == {
        f"troupe.{key}" for key in ("outcome", "group", "purpose", "scenario", "task", "actor", "stop_reason")
    }
    manual = (REPOSITORY / "docs/reference/telemetry.md").read_text()
    used = {word for span in spans for word in (span.name, span["outcome"], *span.attributes)}
    assert {word for word in used if f"`{word.removeprefix('troupe.')}`" not in manual} == set()


def test_a_dropped_group_shows_each_attempt_and_not_the_errors_text(rig: Rig) -> None:
    flaky = REPOSITORY / "tests/telemetry/flaky.py"
    url = rig.start(sys.executable, f"-B -m troupe serve {flaky} --bind 127.0.0.1:0").says("listening on ")
    (rig.folder / "run.toml").write_text(re.sub(r"(?m)^env = .*", f"env.urls = ['{url}']", RUN))
    with Receiver("http/protobuf") as receiver:
        said = rig.learner("--out out", receiver.variables | {"OTEL_SERVICE_NAME": "mine"}).exits_with(0)
    assert "cannot score hush-prompt" in said and b"hush" not in receiver.everything()
    dropped = [group for group in groups(receiver.spans()) if group["outcome"] == "dropped"]
    assert len(dropped) == sum(line["groups_failed"] for line in rig.lines("out/metrics.jsonl")) > 0
    for group in dropped:
        assert group.is_error and service(group) == "mine" and not group.named("step")
        assert {attributes["troupe.cause"] for _, attributes in group.events} == {"failure"}
        failed = [episode for lease in group.named("lease") for episode in lease.children if episode.is_error]
        assert {episode["attempt"] for episode in failed} == {1, 2, 3}
        assert all(episode.named("turn")[0].named("act")[0].is_error for episode in failed)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_stopped_learner_sends_its_open_groups_over_mutual_tls(rig: Rig, protocol: str) -> None:
    files = {"CERTIFICATE": "ca.pem", "CLIENT_CERTIFICATE": "run.pem", "CLIENT_KEY": "run.key"}
    with Receiver(protocol, rig.folder) as receiver:
        variables = receiver.variables | {f"OTEL_EXPORTER_OTLP_{name}": file for name, file in files.items()}
        learner = rig.learner(
            "--out out --set eval.every=0 --set train.steps=1000000 --set train.max_staleness=2", variables
        )
        rig.await_step("out")
        learner.child.terminate()
        learner.exits_with(75)
    outcomes = [group["outcome"] for group in groups(receiver.spans())]
    assert outcomes.count("trained") == 2 * len(rig.lines("out/metrics.jsonl")) and outcomes.count("cancelled") >= 4


def test_a_run_is_the_same_whatever_becomes_of_its_spans(rig: Rig) -> None:
    # The silent one takes connections and never answers. Waiting for it even once would outlast the test's patience.
    with socket.create_server(("127.0.0.1", 0)) as silent, Receiver("grpc") as sound, Receiver("grpc") as unused:
        stuck = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600000",
            "OTEL_BSP_MAX_QUEUE_SIZE": "8",
        }
        dead = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{rig.address()}"}
        grpc = {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
        cases = {
            "off": {},
            "on": sound.variables,
            "unsampled": unused.variables | {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"},
            "stuck-http": stuck,
            "stuck-grpc": stuck | grpc,
            "dead-http": dead,
            "dead-grpc": dead | grpc,
        }
        learners = {
            name: rig.learner(f"--out {name} --set eval.every=0", variables) for name, variables in cases.items()
        }
        said = {name: learner.exits_with(0) for name, learner in learners.items()}
    assert len({(rig.folder / name / "adapter/adapter_model.safetensors").read_bytes() for name in cases}) == 1
    assert any(line["grad_norm"] > 0 for line in rig.lines("off/metrics.jsonl"))
    assert len(groups(sound.spans())) == 6 and not unused.requests
    for protocol in ("http", "grpc"):
        assert "the last spans are lost" in said[f"stuck-{protocol}"]
        assert said[f"dead-{protocol}"].count("check the collector at 127.0.0.1") == 1, said[f"dead-{protocol}"]


def test_a_wrong_variable_stops_each_service_before_it_starts(rig: Rig) -> None:
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{rig.address()}", "OTEL_EXPORTER_OTLP_PROTOCOL": "udp"}
    run = "--config run.toml --bind 127.0.0.1:0"
    for program, args in (("learner", run), ("actor", f"--learner {rig.address()}"), ("env-server", run)):
        said = rig.start(program, args, variables).exits_with(2)
        assert "OTEL_EXPORTER_OTLP_PROTOCOL: `udp` is not one of http/protobuf, grpc" in said


def test_the_collectors_pipeline_uses_exactly_what_is_defined() -> None:
    config = yaml.safe_load(COLLECTOR.read_text())
    for kind, used in config["service"]["pipelines"]["traces"].items():
        assert used == list(config[kind])


@pytest.mark.skipif(not os.environ.get("OTELCOL"), reason="there is no OpenTelemetry Collector")
def test_a_collector_accepts_its_configuration() -> None:
    command = [os.environ["OTELCOL"], "validate", f"--config={COLLECTOR}"]
    subprocess.run(command, env={"TRACES_BACKEND": "127.0.0.1:1"}, check=True)
