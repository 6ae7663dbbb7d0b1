"""Servers that are full, slow, guarded, broken or gone. Nothing of this may become a reward."""

import time

import pytest

ADD = '{"op": "add", "n": 3}\n'


def test_waiting_for_a_session_outlasts_the_time_out(folder, url):
    folder.bridge(url("single"))
    holder = folder.start("env-server play")
    holder.says("Task 0")
    learner = folder.start("learner --out out", "env.timeout_seconds=2")
    learner.says("further episodes will queue")
    # The learner first spends five seconds on a trial episode.
    time.sleep(10)
    holder.exits_with(0)
    learner.exits_with(0)
    assert [(step["episodes"], step["attempts_failed"]) for step in folder.lines("out/metrics.jsonl")] == [(16, 0)] * 2


def test_a_late_answer_costs_an_attempt_and_is_never_read(folder, url):
    folder.bridge(url("stalling"))
    steps = folder.train("env.timeout_seconds=2")
    assert [(step["episodes"], step["attempts_failed"]) for step in steps] == [(16, 1), (16, 0)]
    assert all(step["reward_mean"] <= 2 and step["turns_mean"] == 2 for step in steps)


def test_the_connection_outlasts_the_ping_time_out_while_a_reply_is_written(folder, url):
    folder.bridge(url("counter", listener="impatient"))
    player = folder.start("env-server play")
    player.says("Task 0")
    time.sleep(4)
    assert "Return: 2.000" in player.exits_with(0, typed=ADD * 2)


def test_an_invalid_action_is_explained_and_the_episode_goes_on(folder, url):
    folder.bridge(url("counter", "0.3"))
    said = folder.start("env-server play").exits_with(0, typed='{"op": "mul", "n": 1}\n{"n": 1, "x": 2}\n' + ADD * 2)
    assert "op: Input should be 'add' or 'cut'" in said and "op: Field required" in said
    assert "format: -2.000" in said and "reward: 2.000" in said


def test_an_action_that_always_raises_is_scored(folder, url):
    folder.bridge(url("fragile"))
    steps = folder.train()
    assert all(step["attempts_failed"] == 0 for step in steps)
    assert any(step["rewards"].get("format", 0) < 0 and step["metrics"]["errors"] > 0 for step in steps)
    assert all(step["parse_ok_ratio"] == 1 for step in steps)


def test_an_outage_that_only_some_actions_meet_is_not_scored(folder, url):
    folder.bridge(url("ungraded"))
    said = folder.start("env-server play").exits_with(1, typed=ADD + ADD.replace("add", "cut"))
    assert "connection refused" in said and "Return" not in said


@pytest.mark.parametrize("release", ["0.10", "0.3", "0.2"])
def test_a_tools_errors_are_told_apart(folder, url, release):
    folder.bridge(url("faulty", release))

    def play(arguments, code):
        return folder.start("env-server play").exits_with(code, typed=f"fail {arguments}\n" * 2)

    assert "format: -2.000" in play('{"text": "a", "timeout": "soon"}', 0)
    said = play('{"text": "invalid room, or not found"}', 0)
    assert said.count("the tool `fail` raised") == 1 and "format:" not in said
    assert "infrastructure" in play('{"text": "database: connection refused"}', 1)


def test_a_step_that_never_returns_stops_the_run(folder, url):
    folder.bridge(url("hanging"))
    said = folder.start("learner --out out", "env.timeout_seconds=1 train.group_size=2").exits_with(1)
    assert "restart the server" in said.splitlines()[-1]


def test_an_environment_in_which_every_action_raises_stops_the_run_unscored(folder, url):
    folder.bridge(url("broken"))
    said = folder.start("learner --out out", "train.group_size=2 train.groups_per_step=1").exits_with(1)
    assert "no grade was given" in said and folder.lines("out/metrics.jsonl") == []


def test_null_rewards_that_never_end_meet_the_turn_limit_and_stay_missing(folder, url):
    folder.bridge(url("endless"))
    for step in folder.train("sampling.max_turns=3"):
        assert (step["stop_reasons"], step["reward_mean"], step["rewards"]) == ({"turn_limit": 16}, None, {})


def test_a_run_whose_servers_are_all_dead_stops_and_says_so(folder):
    address = folder.address()
    folder.bridge(f"ws://{address}")
    said = folder.start("learner --out out", "env.timeout_seconds=1").exits_with(1)
    assert f"{address} is down" in said.splitlines()[-1]


def test_a_server_that_keeps_no_episodes_over_http_is_refused(folder, url):
    folder.bridge(url("counter", scheme="http"), options="protocol = 'http'")
    assert "gave no `episode_id`" in folder.start("env-server play").exits_with(1)


def test_wss_carries_credentials_that_reach_no_log_or_file(folder, url, certificate):
    secure = url("counter", listener="secure", scheme="wss")
    headers = "headers.X-Site = 'red-sesame'\nheader_variables.X-Team = 'TEAM'"
    folder.variables["TEAM"] = "blue-sesame"
    folder.bridge(secure, options=headers)
    assert "certificate" in folder.start("env-server play", "env.timeout_seconds=1").exits_with(1)
    folder.bridge(secure, options=f"{headers}\nca_file = '{certificate}'")
    assert "refused the credentials" in folder.start("env-server play").exits_with(1)

    folder.variables |= {"OPENENV_API_KEY": "open-sesame", "RUST_LOG": "trace"}
    assert [step["episodes"] for step in folder.train("train.steps=1")] == [16]
    written = [path for path in folder.path.rglob("*") if path.is_file() and path != folder.path / "run.toml"]
    assert [path for path in written if b"sesame" in path.read_bytes()] == []
