"""Agents under the real learner, on a model whose replies are random bytes, which no tokenizer would cut alike."""

import json
import signal
from pathlib import Path

import pytest

from harness import ROOT, until

LONG = "sampling.max_new_tokens=100"
SCORER = (
    "import troupe\nscorer = troupe.Scorer([lambda completions, **_: [len(it[0]['content']) for it in completions]])"
)


def assert_trained(project, extended, may_die=False):
    for step in project.lines("out/metrics.jsonl"):
        assert step["attempts_failed"] == 0 and step["grad_norm"] > 0
        assert step["metrics"]["extended_ratio"] == pytest.approx(extended)
        assert may_die or step["metrics"]["errors"] == 0
        # In any other context, this model's log-probabilities are several nats apart.
        assert step["sampler_kl"] < 0.01


def test_a_history_that_is_spelt_again_keeps_its_ids_and_its_cache(project):
    project.runs("plain.py", "straight")
    project.train(LONG)
    assert_trained(project, 1)
    for step in project.lines("out/metrics.jsonl"):
        assert step["actor_tokens"] < step["episode_tokens"] / 2 > step["packed_tokens"]
    assert "replaying stored episodes" in (said := project.train(LONG, "train.steps=3")) and "no stored" not in said
    project.train(LONG, "train.steps=3", out="whole")
    assert project.adapter("out") == project.adapter("whole")

    (project.path / "plain.py").write_text((project.path / "plain.py").read_text().replace("aeiou", "ae"))
    assert "changed" in project.train(LONG, "train.steps=4", code=2)


def test_every_branch_is_trained_in_its_own_context_and_draws_alike_whatever_the_order(project):
    project.runs("plain.py", "unruly")
    assert "different" not in project.train()
    assert_trained(project, 6 / 9)
    episodes, first = project.episodes(), project.lines("out/metrics.jsonl")[0]
    assert first["trained_tokens"] == sum(turn["tokens"] for it in episodes[:8] for turn in it["turns"])
    assert first["groups_uniform"] == 0 and first["packed_tokens"] < first["episode_tokens"]
    # The run's temperature replaces the request's.
    assert all(it["turns"][0]["reply"] != it["turns"][1]["reply"] for it in episodes)

    project.train("train.steps=1", out="again")
    for one, other in zip(episodes[:8], project.episodes("again"), strict=True):
        assert sorted(it["reply"] for it in one["turns"]) == sorted(it["reply"] for it in other["turns"])


def test_a_resume_replays_episodes_with_branches_and_sees_a_changed_reward(project):
    project.runs("plain.py", "forgetful")
    (project.path / "bonus").write_text("0")
    project.train()
    assert "no stored" not in project.train("train.steps=3")
    (project.path / "bonus").write_text("1")
    assert "the reward `reward` changed" in project.train("train.steps=4", code=2)


def test_a_reply_that_kills_the_program_ranks_last_and_no_task_is_left_out(project):
    project.runs("plain.py", "fragile")
    project.train("eval.tasks=8", "env.options.eval_fraction=0.5")
    dead = [it for it in project.episodes() if it["metrics"]["errors"]]
    assert dead and all("I cannot parse that" in it["turns"][0]["observation"][-1]["content"] for it in dead)
    for it in dead:
        group = [other for other in project.episodes() if other["group"] == it["group"]]
        assert it["reward"] == min(other["reward"] for other in group if other not in dead) - 1
    assert all(it["groups_failed"] == 0 for it in project.lines("out/metrics.jsonl"))
    evaluations = project.lines("out/eval.jsonl")
    assert any(it["metrics"]["errors"] for it in evaluations) and {it["tasks"] for it in evaluations} == {5}


def test_a_first_evaluation_in_which_every_program_dies_does_not_stop_the_run(project):
    project.runs("plain.py", "picky")
    said = project.train("train.learning_rate=0.05", "eval.tasks=1")
    assert [it["metrics"]["errors"] for it in project.lines("out/eval.jsonl")] == [1, 0]
    rewards = json.loads((project.path / "out/comparison.json").read_text())["overall"]["rewards"]
    assert rewards["base"]["mean"] == min(rewards["adapter"]["mean"], rewards["random"]["mean"]) - 1
    assert "base gave up or died on 1 of the tasks" in said


def test_the_turn_limit_ends_a_program_that_never_would(project):
    project.runs("plain.py", "endless")
    project.train("sampling.max_turns=3", "env.options.crash_reward=-1")
    assert {(it["stop_reason"], len(it["turns"]), it["reward"]) for it in project.episodes()} == {("turn_limit", 3, -1)}


def test_a_scorer_may_give_the_reward(project):
    project.runs("plain.py", "silent")
    (project.path / "score.py").write_text(SCORER)
    project.train("scorer.python=score.py")
    assert all(it["reward"] == len(it["turns"][0]["reply"]) for it in project.episodes())
    assert "its last line is `Done.`" in project.train(out="unscored", code=1)


def test_no_secret_reaches_a_transcript_and_the_token_does_not_reach_the_program(project):
    project.runs("plain.py", "prying")
    secrets = {"TROUPE_TOKEN": "the-token-0123", "SEARCH_API_KEY": "the-key-012345"}
    said = project.run("learner", "--config=run.toml", "--dry-run", **secrets)
    assert " None [secret]" in said and "every episode had an error" in said and "the-key" not in said


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_no_program_outlives_the_learner(project, how):
    project.runs("plain.py", "stuck")
    learner, ids = project.spawn("learner", "--config=run.toml", "--set=eval.every=0"), project.path / "stuck"
    until(lambda: ids.exists() and len(ids.read_text().split()) == 16)
    learner.child.send_signal(how)

    def is_running(id):
        try:
            return ") Z " not in Path(f"/proc/{id}/stat").read_text()
        except OSError:
            return False

    until(lambda: not any(map(is_running, ids.read_text().split())), "they ended")


@pytest.mark.parametrize("env", ["command", "function"])
def test_check_play_and_an_env_server_all_run_it(project, env):
    project.runs("plain.py", "straight") if env == "command" else project.use('env.python = "function.py:env"')
    assert "one seed gives one start" in project.run("env-server", "check", "--config=run.toml", "--tasks=8")
    typed = 'f {"z": 1, "a": "x"}\nHello\nHello\n' if env == "command" else "aeio\n"
    assert "Return: 4.000" in project.spawn("env-server", "play", "--config=run.toml").exits_with(0, typed)
    project.train(LONG)
    url = project.spawn("env-server", "--config=run.toml", "--bind=127.0.0.1:0").says(r"INFO listening on (\S+)\s")[1]
    project.train(LONG, f"env.urls={url}", out="apart")
    assert project.adapter("out") == project.adapter("apart")


def test_a_function_that_raises_or_hangs_gets_the_crash_reward(project):
    project.use('env.python = "function.py:dying"')
    project.train("env.timeout_seconds=4", "eval.every=0", "train.steps=1", "train.groups_per_step=4")
    words = {json.dumps(it["turns"][0]["observation"]) for it in project.episodes() if it["reward"] == -5}
    assert {it["reward"] for it in project.episodes()} == {1, -5}
    assert any("ValueError: I cannot parse that" in it for it in words) and any("hung" in it for it in words)


@pytest.mark.parametrize("file", ["on_agents_sdk.py", "on_langgraph.py", "on_verifiers.py"])
def test_a_framework_trains(project, file):
    project.runs(file) if file == "on_agents_sdk.py" else project.use(f'env.python = "{file}"')
    apart = [f"env.interpreter={ROOT}/.venv/verifiers/bin/python"] if file == "on_verifiers.py" else []
    project.train("sampling.max_new_tokens=300", "eval.every=0", "train.groups_per_step=1", *apart)
    # The SDK raises on a reply that is cut off, which is the model's doing.
    assert_trained(project, 1, may_die=file == "on_agents_sdk.py")
