"""Each source of conversations under the real learner, and what a run does with its warm start."""

import json
import signal
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import until

DATA = ("warm_start.data=good.jsonl", "warm_start.learning_rate=0.03")
TRIAGE = 'env = { name = "support-ops", options = { scenarios = ["triage"], max_turns = 4 } }'
TUNER = 'env = { name = "neural-tuner", options = { scenarios = ["easy-keyword"], max_turns = 6 } }'


def good(count=16):
    return [{"prompt": f"Row {row}", "completion": "e"} for row in range(100, 100 + count)]


def test_the_table_shows_what_the_warm_start_gave_and_what_grpo_added(project):
    project.write("good.jsonl", good(40))
    said = project.train(*DATA, "warm_start.epochs=3")
    table = project.json("out/comparison.json")
    assert table["policies"] == ["base", "warm_start", "adapter", "random"] and "over warm_start" in said
    rewards = table["overall"]["rewards"]
    assert rewards["base"]["mean"] < 0.5 and rewards["warm_start"]["mean"] == 1
    assert project.json("out/best/evaluation.json") == {"step": 0, "reward_mean": 1}
    assert "already finished" in project.train(*DATA, "warm_start.epochs=3")
    project.train(*DATA, "lora.init=out", "train.steps=0", out="further")
    assert project.json("further/comparison.json")["policies"] == ["base", "start", "warm_start", "random"]

    project.write("good.jsonl", good(41))
    assert "the source of the warm start changed" in project.train(*DATA, "warm_start.epochs=3", code=2)


def test_a_plain_fine_tune_needs_no_environment_and_is_what_grpo_would_start_from(project):
    project.write("good.jsonl", good())
    project.train(*DATA, "train.learning_rate=0", out="whole")
    project.use("")
    assert "Trained a warm start of 4 steps" in project.train(*DATA, "train.steps=0")
    assert project.adapter("out") == project.adapter("whole")
    assert "supervised steps by Troupe." in (project.path / "out/adapter/README.md").read_text()
    project.run("learner", "--config=out/run.toml", "--out=again")
    assert project.adapter("again") == project.adapter("out")
    assert "has 16 conversations" in project.run("learner", "--config=out/run.toml", "--dry-run")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_stopped_in_or_after_its_warm_start_ends_the_same(project, how):
    project.write("good.jsonl", good())
    settings = (
        *DATA,
        "warm_start.epochs=100",
        "objective.beta=0.1",
        "train.lr_schedule=constant",
        "checkpoint.every=7",
    )
    project.train(*settings, out="whole")
    learner, checkpoint = (
        project.start(*settings, "train.steps=1"),
        project.path / "out/checkpoints/step-000000.safetensors",
    )
    until(lambda: checkpoint.exists() and b"grad_norm" in checkpoint.read_bytes(), pause=0.001)
    learner.child.send_signal(how)
    assert learner.child.wait() != 0
    assert "400 of 400 steps to go" not in project.train(*settings, "train.steps=1")
    # The KL term's reference is then only in the checkpoint of step 1.
    checkpoint.unlink()
    project.train(*settings)
    assert project.adapter("out") == project.adapter("whole")
    assert project.lines("out/metrics.jsonl")[0]["reference_kl"] == 0


def test_held_out_tasks_that_the_data_has_do_not_count_even_after_a_resume(project):
    project.train("train.steps=1", out="first")
    held_out = [it["prompt"] for it in project.lines("first/episodes/eval-000000.jsonl")]
    project.write("good.jsonl", [{"prompt": it, "completion": "e"} for it in held_out[:3]])
    for steps in (0, 1):
        project.train(*DATA, f"train.steps={steps}")
        assert [project.json("out/comparison.json")[it] for it in ("tasks", "trained_on")] == [5, 3]
    project.train("teacher.adapter=out", "train.steps=1", out="student")
    assert project.json("student/comparison.json")["trained_on"] == 3


def test_one_conversation_may_be_a_whole_file_and_an_encoding_error_names_its_own_setting(project):
    messages = [{"role": "user", "content": "Café?"}, {"role": "assistant", "content": "e"}]
    (project.path / "one.json").write_bytes(json.dumps({"messages": messages}, ensure_ascii=False).encode("cp1252"))
    settings = ("warm_start.data=one.json", "train.steps=0")
    assert "set warm_start.encoding" in project.train(*settings, code=2)
    assert "on 1 conversations" in project.train(*settings, "warm_start.encoding=cp1252")


def test_a_heuristics_episodes_are_stored_as_data_that_trains_alike(project):
    project.use(TUNER)
    quick = ("train.steps=0", "eval.every=0")
    project.train("warm_start.policy=heuristic", "warm_start.episodes=4", *quick)
    rows = project.lines("out/warm_start.jsonl")
    assert len(rows) == 4 and all(row["played"]["reward"] > 0.5 and row["tools"] for row in rows)
    project.train("warm_start.data=out/warm_start.jsonl", *quick, out="again")
    assert project.adapter("again") == project.adapter("out")
    said = project.train("warm_start.policy=heuristic", "warm_start.min_reward=2", *quick, out="none", code=2)
    assert "none of 256 episodes earned enough" in said


def test_an_earlier_runs_best_episodes_are_scored_again_and_are_never_held_out_ones(project):
    project.train("train.steps=8", "sampling.max_new_tokens=400", out="first")
    project.train("warm_start.run=first", "train.steps=0", "sampling.max_new_tokens=400")
    trained = [it for path in project.path.glob("first/episodes/train-*") for it in project.lines(path)]
    best = {it["prompt"][0]["content"] for it in trained if it["reward"] == 1 and not it["turns"][0]["cut_off"]}
    assert best and {row["prompt"][0]["content"] for row in project.lines("out/warm_start.jsonl")} == best
    assert project.json("out/comparison.json")["trained_on"] == 0

    project.write("rows.jsonl", [{"prompt": f"Other {row}", "answer": "e"} for row in range(40)])
    assert "has another prompt" in project.train("warm_start.run=first", out="other", code=1)


def heard(messages):
    return tuple(it["content"] for it in messages if it["role"] != "assistant")


@pytest.fixture
def stronger():
    """A server that is busy at first, refuses an optional field, and then makes the calls in its `plan`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.requests.append(asked)
            if self.headers["authorization"] != "Bearer open-sesame":
                status, answer = 401, {"error": {"message": "Who?"}}
            elif len(server.requests) == 1:
                status, answer = 429, {"error": {"message": "Busy"}}
            elif "parallel_tool_calls" in asked:
                status, answer = 400, {"error": {"message": "parallel_tool_calls is not supported"}}
            else:
                call = server.plan[heard(asked["messages"])]
                arguments = json.dumps(dict(reversed(call["arguments"].items())), indent=1)
                message = {"content": "Let me see.", "tool_calls": [{"function": call | {"arguments": arguments}}]}
                status, answer = 200, {"choices": [{"message": message}]}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_stronger_model_that_plays_as_the_heuristic_does_teaches_the_same(project, stronger):
    project.use(TUNER)
    quick = ("train.steps=0", "eval.every=0", "warm_start.episodes=4")
    project.train("warm_start.policy=heuristic", *quick, out="heuristic")
    talks = [row["prompt"] + row["completion"] for row in project.lines("heuristic/warm_start.jsonl")]
    stronger.plan = {
        heard(talk[:end]): call["function"]
        for talk in talks
        for end, it in enumerate(talk)
        for call in it.get("tool_calls", [])
    }
    remote = (f"warm_start.url=http://127.0.0.1:{stronger.server_port}", "warm_start.model=big", *quick)
    assert "waiting, and trying" in project.train(
        *remote, "warm_start.min_reward=2", code=2, WARM_START_API_KEY="open-sesame"
    )
    paid = len(stronger.requests)
    project.train(*remote, WARM_START_API_KEY="open-sesame")
    assert len(stronger.requests) == paid and not (project.path / "out/warm_start.played").exists()
    assert project.adapter("out") == project.adapter("heuristic")
    *_, asking, result = max((it["messages"] for it in stronger.requests), key=len)
    assert result["tool_call_id"] == asking["tool_calls"][0]["id"]
    assert "Set WARM_START_API_KEY" in project.train(*remote, out="denied", code=2)


def test_a_real_server_can_play(project):
    project.write("good.jsonl", good(40))
    project.train(*DATA, "warm_start.epochs=3", "train.steps=0", out="strong")
    url = project.spawn("learner", "serve", "strong", "--bind=127.0.0.1:0", "--set=threads=1").url()
    project.train(f"warm_start.url={url}", "warm_start.model=trained", "warm_start.episodes=8", "train.steps=0")
    assert [row["completion"] for row in project.lines("out/warm_start.jsonl")] == [
        [{"role": "assistant", "content": "e"}]
    ] * 8


def test_a_run_with_nothing_to_learn_from_gives_lines_that_can_be_pasted(project):
    project.use(TRIAGE)
    project.train("eval.every=0")
    advice = next(
        it["advice"] for it in project.json("out/diagnoses.json")["diagnoses"] if it["cause"] == "uniform_groups"
    )
    assert tomllib.loads(advice.split("\n", 1)[1]) == {"warm_start": {"policy": "heuristic"}}


def test_what_is_too_long_is_left_out_by_name_and_a_mistake_is_named(project):
    project.write("good.jsonl", [*good(2), {"prompt": "Q", "completion": "x" * 99}])
    assert "good.jsonl:3" in project.train(*DATA, "sampling.max_context=64", "train.steps=0")
    assert project.json("out/warm_start.json")["conversations"] == 2
    project.write("good.jsonl", [*good(2), {"question": "Q", "answer": "A"}])
    for settings, words in [
        (DATA, "good.jsonl:3: it needs `messages`"),
        ((*DATA, "warm_start.run=out"), "give this or `data`, not both"),
        (["warm_start.epochs=2"], "it needs conversations"),
        (["warm_start.policy=heuristic"], "`dataset` has no heuristic policy"),
        (["warm_start.run=absent"], "is not a run directory"),
        (["warm_start.url=http://127.0.0.1:1"], "needs the model's name"),
        (["train.steps=0"], "unless there is a warm start"),
    ]:
        assert words in project.train(*settings, out="refused", code=2)
    assert not (project.path / "refused").exists()
