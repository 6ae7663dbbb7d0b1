"""Training through the bridge, on servers of the real library."""

import pytest
from bridge import python

from harness import ROOT, TINY_LLAMA

each_release = pytest.mark.parametrize("release", ["0.10", "0.3", "0.2"])


def assert_played_in_full(steps, turns):
    assert [step["episodes"] for step in steps] == [16, 16]
    for step in steps:
        assert (step["attempts_failed"], step["parse_ok_ratio"], step["turns_mean"]) == (0, 1, turns), step
        assert step["stop_reasons"] == {"done": 16} and list(step["rewards"]) == ["reward"], step
    assert any(step["grad_norm"] > 0 for step in steps)


@each_release
def test_groups_of_eight_queue_for_one_session_and_none_is_scored_for_it(folder, url, release):
    folder.bridge(url("single", release, scheme="http"))
    assert_played_in_full(folder.train(), turns=2)


@each_release
def test_mcp_tools_are_called_as_steps(folder, url, release):
    folder.bridge(url("lamp", release))
    assert_played_in_full(folder.train(), turns=2)


@each_release
def test_a_validator_that_ends_the_session_is_the_models_fault(folder, url, release):
    folder.bridge(url("odd", release))
    steps = folder.train()
    assert all(step["attempts_failed"] == 0 for step in steps)
    assert any(step["metrics"]["errors"] > 0 and step["rewards"]["format"] < 0 for step in steps)


def test_the_held_out_score_rises_on_replies_passed_as_text(folder, url):
    folder.bridge(url("letters"))
    folder.train("train.steps=20 train.learning_rate=0.02 sampling.max_new_tokens=6 eval.every=20 eval.temperature=1")
    before, after = (record for record in folder.lines("out/eval.jsonl") if record["policy"] != "random")
    assert after["reward_mean"] > before["reward_mean"] + 0.2


def test_several_actors_and_env_servers_share_one_session(folder, url):
    folder.bridge(url("single", "0.3"))
    servers = [folder.start("env-server --bind 127.0.0.1:0").url() for _ in range(2)]
    learner = folder.start("learner --out out --bind 127.0.0.1:0", f"env.urls={servers}".replace(" ", ""))
    address = learner.url()
    for _ in range(3):
        folder.spawn("actor", "--learner", address, "--threads=1")
    learner.exits_with(0)
    assert_played_in_full(folder.lines("out/metrics.jsonl"), turns=2)


def test_a_run_resumes_on_another_server(folder, url):
    folder.bridge(url("counter"))
    folder.train("train.steps=1")
    folder.bridge(url("counter", "0.3"), url("single"), options="max_sessions = 1")
    assert_played_in_full(folder.train(), turns=2)


def test_the_random_policy_serves_dry_runs_evaluation_and_play(folder, url):
    for name, reply in [("counter", '"op":'), ("lamp", "switch {")]:
        folder.bridge(url(name))
        said = folder.start("learner --dry-run").exits_with(0)
        assert said.count("stop reason: done") == 3 and reply in said and "malformed" not in said
    folder.start("learner eval --out scores").exits_with(0)
    assert [(it["policy"], it["episodes"]) for it in folder.lines("scores/eval.jsonl")] == [("base", 8), ("random", 8)]
    said = folder.start("env-server play").exits_with(0, typed='switch {"on": 7}\nswitch {"on": true}\n')
    assert "Error: " in said and "lit" in said and "reward: 1.000" in said


def test_the_example_trains_on_a_server_that_starts_after_the_learner(folder):
    example, address = ROOT / "examples/reasoning-gym", folder.address()
    (folder.path / "run.toml").write_text((example / "run.toml").read_text())
    settings = f"model.name={TINY_LLAMA} threads=1 train.steps=1 eval.tasks=4 env.timeout_seconds=200"
    learner = folder.start("learner --out out", f"{settings} env.options.urls=['ws://{address}']")
    learner.says("will be tried again")
    folder.spawn(python("0.10"), example / "server.py", "--port", address.partition(":")[2])
    learner.exits_with(0)
    [step] = folder.lines("out/metrics.jsonl")
    assert step["attempts_failed"] == 0 and list(step["rewards"]) == ["reward"] and "correct" in step["metrics"]


def test_python_rewards_on_top_see_constrained_replies_and_the_servers_fields(folder, url):
    (folder.path / "shaping.py").write_text("""
import json, troupe
def cuts(completions, **_):
    moves = [[json.loads(it["content"]) for it in turns if it["role"] == "assistant"] for turns in completions]
    return [sum(move["op"] == "cut" for move in own) for own in moves]
def lowest(metrics, **_):
    return [it["total"] == min(other["total"] for other in metrics) for it in metrics]
scorer = troupe.Scorer([cuts, lowest])
""")
    folder.bridge(url("counter"), options='metrics = { total = "total" }')
    scorer = f"scorer.python=shaping.py env.interpreter={ROOT}/.venv/bin/python env.reward_weights.reward=0"
    steps = folder.train(f"{scorer} env.reward_weights.cuts=-1 train.steps=12 train.learning_rate=0.02")
    assert all((step["attempts_failed"], step["groups_failed"], step["parse_ok_ratio"]) == (0, 0, 1) for step in steps)
    assert steps[-1]["rewards"]["cuts"] < 0.3 < steps[0]["rewards"]["cuts"]
    group = folder.lines("out/episodes/train-000001.jsonl")[:8]
    totals = [episode["metrics"]["total"] for episode in group]
    assert [episode["rewards"]["lowest"] for episode in group] == [it == min(totals) for it in totals]
