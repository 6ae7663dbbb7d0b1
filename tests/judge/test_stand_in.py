"""The real learner, with a judge that fails in each way that real ones do."""

import itertools
import json
import re
import threading
import time

import pytest
from stand_in import case_of, completion, refusal, worth

from harness import PATIENCE, until

KEY = "sk-0123456789abcdefghij"


def episodes(folder, out="out"):
    return [line for path in sorted((folder.path / out / "episodes").iterdir()) for line in folder.lines(path)]


def adapter(folder, out):
    return (folder.path / out / "adapter/adapter_model.safetensors").read_bytes()


def total(folder, field, out="out"):
    return sum(line["scoring"][field] for log in ("metrics", "eval") for line in folder.lines(f"{out}/{log}.jsonl"))


def test_each_episode_gets_its_own_score_and_reason_in_as_many_calls_as_check_says(folder, judge, train):
    checked = folder.spawn("env-server", "check", "--config", "run.toml")
    checked.child.wait(PATIENCE)
    assert int(checked.says(r"this check made (\d+) calls")[1]) == len(judge.requests) == 8
    judge.requests.clear()
    train().exits_with(0)
    assert int(checked.says(r"a run will make (\d+) calls")[1]) == len(judge.requests) == 18

    for line in episodes(folder):
        reply = line["turns"][0]["reply"]
        assert line["rewards"]["judge"] == worth(reply) / 100 and line["reasons"]["judge"] == f"<b>{reply!a}"
    # The logs have all but the random policy's three.
    counts = [total(folder, f"judge_{name}") for name in ("calls", "prompt_tokens", "completion_tokens")]
    assert counts == [15, 1500, 150]

    played = {}
    for line in episodes(folder):
        played.setdefault(line["group"], []).append(line["turns"][0]["reply"])
    shown = [
        [next(iter(it[0].values())) for it in case_of(request)["transcripts"].values()] for request in judge.requests
    ]
    groups = [it for it in played.values() if len(set(it)) == 4]
    assert all(sorted(it) in map(sorted, shown) for it in groups) and any(it not in shown for it in groups)
    assert all("Digits are good." in it["messages"][0]["content"] and it["key"] is None for it in judge.requests)


def test_the_judges_taste_is_learned(folder, judge, train):
    train("train.steps=30", "train.group_size=8", "train.learning_rate=0.02", "eval.every=0").exits_with(0)
    means = [line["rewards"]["judge"] for line in folder.lines("out/metrics.jsonl")]
    assert sum(means[-5:]) / 5 > sum(means[:5]) / 5 + 0.2


def test_no_fault_is_scored_and_none_changes_the_adapter(folder, judge, train):
    train(out="calm").exits_with(0)
    faults = itertools.cycle(
        [
            lambda: refusal(429, "Rate limit reached", Retry_After="0.2"),
            lambda: completion("I would rather not."),
            lambda: refusal(503, "Loading model"),
            lambda: completion('{"1": {"reason": "Superb.", "score": 900}}'),
            lambda: time.sleep(1.5) or completion('{"1": {"reason": "Late.", "score": 100}}'),
            lambda: (200, "<html>a proxy</html>"),
            lambda: refusal(500, "Internal error"),
            lambda: completion('{"1": {"reason": "and so on', "length"),
        ]
    )
    judge.requests.clear()
    # One at a time, so that each group meets one fault.
    judge.fault = lambda _: next(faults)() if len(judge.requests) % 2 else None
    train("judge.timeout_seconds=1", "judge.concurrency=1").exits_with(0)
    assert adapter(folder, "out") == adapter(folder, "calm") and episodes(folder) == episodes(folder, "calm")
    assert total(folder, "judge_calls") == 2 * total(folder, "judge_calls", "calm")


def test_a_long_outage_pauses_the_run_and_a_kill_in_it_loses_nothing(folder, judge, train):
    train(out="calm").exits_with(0)
    judge.requests.clear()
    judge.fault = lambda _: refusal(500, "Down") if len(judge.requests) > 5 else None
    learner = train()
    # More than a group's own fault would be given.
    until(lambda: len(judge.requests) > 5 + 2 * 11)
    learner.says("answered 500 Internal Server Error: Down; waiting")
    learner.child.kill()
    judge.close()

    learner = train()
    learner.says("cannot be reached")
    judge.fault = lambda _: None
    judge.start()
    assert "resuming after step 1" in learner.exits_with(0)
    assert adapter(folder, "out") == adapter(folder, "calm")
    assert {line["groups_failed"] for line in folder.lines("out/metrics.jsonl")} == {0}


def test_the_pause_that_a_server_asks_for_is_kept(judge, train):
    times = []

    def busy_at_first(_):
        times.append(time.monotonic())
        return refusal(429, "Slow down", Retry_After="2") if len(times) == 1 else None

    judge.fault = busy_at_first
    train("judge.concurrency=1").exits_with(0)
    assert times[1] - times[0] >= 2


def test_a_stop_does_not_wait_for_the_judge(judge, train):
    released = threading.Event()
    judge.fault = lambda _: released.wait(PATIENCE) and None
    learner = train()
    until(lambda: judge.requests)
    learner.child.terminate()
    learner.exits_with(75)
    released.set()


@pytest.mark.parametrize("answer", [completion("I cannot help with that."), refusal(400, "It was filtered")])
def test_a_group_that_alone_gets_no_verdict_is_dropped_with_its_reason(folder, judge, train, answer):
    first = []

    def refuses_one_task(request):
        first.append(case_of(request)["task"])
        return answer if first[-1] == first[0] else None

    judge.fault = refuses_one_task
    said = train("train.steps=1", "eval.every=0").exits_with(0)
    assert "for this group alone" in said and len(episodes(folder)) == 8
    assert [line["groups_failed"] for line in folder.lines("out/metrics.jsonl")] == [1]


def test_what_is_too_long_is_shortened_until_it_fits(folder, judge, train):
    (folder.path / "rows.csv").write_text("prompt,answer\n" + "".join(f"Say {n}.,{'x' * 9000}\n" for n in range(20)))
    too_long = refusal(400, "This model's maximum context length is 512 tokens.")
    judge.fault = lambda request: too_long if len(request["messages"][1]["content"]) > 2500 else None
    train().exits_with(0)
    assert {line["metrics"]["judge/shortened"] for line in episodes(folder)} == {1}
    assert re.search(r"x… \d+ characters left out …x", case_of(judge.requests[-1])["task"][1]["reference"])

    judge.fault = lambda _: too_long
    assert "however short the group" in train(out="small").exits_with(2)


def test_a_field_that_the_model_refuses_is_left_out(judge, train):
    judge.fault = lambda it: "temperature" in it and refusal(400, "Unsupported value: 'temperature' is not 1")
    train("judge.options.reasoning_effort=low").exits_with(0)
    last = judge.requests[-1]
    assert "temperature" not in last and last["response_format"] and last["reasoning_effort"] == "low"


def test_the_key_reaches_the_judge_and_no_output(folder, judge, train):
    judge.fault = lambda it: len(judge.requests) > 5 and refusal(401, f"Incorrect API key: {it['key']}")
    said = train("judge.key_variable=MINE", MINE=KEY, OPENAI_API_KEY="sk-another-0123456789").exits_with(2)
    assert {it["key"] for it in judge.requests} == {f"Bearer {KEY}"} and "Check the key in MINE" in said
    assert not any(KEY.encode() in it.read_bytes() for it in folder.path.rglob("*") if it.is_file())
    judge.fault = lambda _: None
    assert "resuming after step 1" in train().exits_with(0)


def test_a_rubric_in_a_file_is_the_same_judge_and_another_rubric_is_another_run(folder, judge, train):
    train().exits_with(0)
    (folder.path / "rubric.md").write_bytes("Digits are good.\r\n".encode("utf-8-sig"))
    assert "resuming after step 3" in train("judge.rubric=rubric.md", "train.steps=4").exits_with(0)
    assert "judge.rubric was" in train("judge.rubric=Letters are good.").exits_with(2)


@pytest.mark.parametrize(
    ("setting", "fault", "cause"),
    [
        ("seed=0", refusal(404, "The model `fair` does not exist"), "does not exist. Check judge.url, judge.model"),
        ("seed=0", refusal(401, "No key"), "Set JUDGE_API_KEY"),
        ("seed=0", completion("Hello!"), "even on a trivial case"),
        ("seed=0", (200, "<html>Log in</html>"), "Check judge.url"),
        ("judge.url=localhost:1", None, "is not a URL such as"),
        ("judge.rubric= ", None, "needs `url`, `model` and `rubric`"),
        ("judge.rubric=absent.yaml", None, "cannot read"),
        ("judge.key_variable=ABSENT", None, "is not set"),
        (f"judge.key_variable={KEY}", None, "not the key itself"),
        (f"judge.options.api_key={KEY}", None, "cannot be set here"),
    ],
)
def test_a_judge_that_cannot_work_stops_the_run_with_the_cause(judge, train, setting, fault, cause):
    judge.fault = lambda _: fault
    said = train(setting).exits_with(2)
    assert cause in said and KEY not in said


def test_the_key_crosses_no_network_in_clear(judge, train):
    # It is refused before anything is dialled.
    assert "in clear" in train("judge.url=http://judge.invalid/v1", JUDGE_API_KEY=KEY).exits_with(2)


def test_check_finds_a_judge_that_is_down_or_pays_for_nothing(folder, judge):
    def pays_silence(request):
        shown = case_of(request)["transcripts"].items()
        return completion(json.dumps({key: {"score": 100 * (it == [{"assistant": ""}])} for key, it in shown}))

    judge.fault = pays_silence
    assert re.search("FAULT +policies.*doing nothing", folder.run("env-server", "check", "--config=run.toml", code=1))
    judge.close()
    assert re.search("FAULT +judge.*cannot be reached", folder.run("env-server", "check", "--config=run.toml", code=1))


def test_play_shows_the_verdict(folder, judge):
    said = folder.spawn("env-server", "play", "--config", "run.toml").exits_with(0, "123\n")
    assert "judge: 0.630" in said and "[judge]\n<b>'123'" in said


def test_rows_need_no_answers_if_a_judge_scores_them(folder, judge, train):
    (folder.path / "rows.csv").write_text("prompt\n" + "".join(f'"Say {n}, please."\n' for n in range(20)))
    assert 'set answer_field = ""' in train().exits_with(2)
    assert "random" in train("env.options.answer_field=").exits_with(0)
    assert {name for line in episodes(folder) for name in line["rewards"]} == {"judge"}
    assert all(len(case_of(it)["task"]) == 1 for it in judge.requests)
    (folder.path / "run.toml").write_text((folder.path / "run.toml").read_text().partition("[judge]")[0])
    assert "nothing gives a reward" in train("env.options.answer_field=").exits_with(2)


def test_a_group_that_always_outlasts_a_gateway_is_shortened_and_a_passing_500_is_not(folder, judge, train):
    (folder.path / "rows.csv").write_text("prompt,answer\n" + "".join(f"Say {n}.,{'x' * 3000}\n" for n in range(20)))
    brief = ("train.steps=1", "eval.every=0")
    judge.fault = lambda _: len(judge.requests) == 1 and refusal(500, "The model took too long; please retry")
    train(*brief, out="passing").exits_with(0)
    judge.fault = lambda request: len(request["messages"][1]["content"]) > 2000 and refusal(504, "Gateway Time-out")
    train(*brief).exits_with(0)
    for out, shortened in [("passing", 0), ("out", 1)]:
        (step,) = folder.lines(f"{out}/metrics.jsonl")
        assert (step["groups_failed"], step["metrics"]["judge/shortened"]) == (0, shortened)
