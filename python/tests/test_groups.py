"""Reward functions get a whole group, from any server, in their own environment or on top of another."""

import pickle
import sqlite3
import threading

import grpc
import pytest

from harness import PATIENCE
from troupe import InputError, Scorer, from_trl
from troupe._wire import messages as pb

ROWS = [{"prompt": [{"role": "user", "content": f"question {n}"}], "answer": str(n)} for n in range(4)]


def trl(reward_funcs, **options):
    return from_trl(train_dataset=ROWS, reward_funcs=reward_funcs, eval_fraction=0, **options)


def rewards(scores, name):
    return [it.rewards.get(name) for it in scores]


def relative(completions, **_):
    lengths = [len(it[0]["content"]) for it in completions]
    return [it / max(lengths) for it in lengths]


def test_a_group_is_one_batch_and_a_server_that_did_not_play_it_scores_it(serve):
    group = serve(trl(relative)).play_group(["x", "xxxx", "xx"], seed=2)
    assert rewards(serve(trl(relative)).scores(group), "relative") == [0.25, 1, 0.5]


def test_a_function_that_changes_one_item_changes_no_other(serve):
    def meddle(prompts, **_):
        prompts[0].clear()
        return [len(it) for it in prompts]

    client = serve(trl([meddle, lambda prompts, **_: [len(it) for it in prompts]]))
    scores = client.scores(client.play_group("ab"))
    assert (rewards(scores, "meddle"), rewards(scores, "<lambda>")) == ([0, 1], [1, 1])


def test_a_server_with_other_code_refuses_the_group(serve):
    client = serve(trl(relative))
    (stream,) = client.play_group("a")
    with pytest.raises(grpc.RpcError) as caught:
        list(client.score(stream.task, [stream.transcript], "another"))
    assert caught.value.code() == grpc.StatusCode.ABORTED


def test_a_memo_cannot_run_code(serve, tmp_path):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    client = serve(trl(relative))
    (stream,) = client.play_group("a")
    stream.transcript.memo = pickle.dumps(Call())
    with pytest.raises(grpc.RpcError, match="a memo names"):
        client.scores([stream])
    assert not (tmp_path / "made").exists()


def test_groups_can_be_scored_side_by_side(serve):
    barrier = threading.Barrier(4)
    client = serve(trl(lambda **_: [barrier.wait(PATIENCE)], main_thread="none"))
    calls = [client.score(it.task, [it.transcript]) for it in client.play_group("abcd")]
    assert {list(call)[-1].episodes[0].rewards["<lambda>"] for call in calls} == {0, 1, 2, 3}


def test_a_group_hears_that_it_waits_for_the_main_thread(serve, monkeypatch):
    monkeypatch.setattr("troupe._worker.NOTICE_EVERY_SECONDS", 0.01)
    entered, leave = threading.Semaphore(0), threading.Semaphore(0)
    client = serve(trl(lambda **_: [entered.release() or leave.acquire(timeout=PATIENCE)]))
    (stream,) = client.play_group("a")
    first = client.score(stream.task, [stream.transcript])
    assert entered.acquire(timeout=PATIENCE)
    second = client.score(stream.task, [stream.transcript])
    assert next(second).waiting
    leave.release(2)
    assert [list(call)[-1].episodes[0].rewards for call in (first, second)] == [{"<lambda>": 1}] * 2


def notebook(folder):
    class Notebook:
        def __init__(self):
            self.database, self.path = sqlite3.connect(":memory:", check_same_thread=False), str(folder / "page")
            self.key = "sk-" + "0123456789" * 3

        def reset(self, **_):
            self.words = set()

        def write(self, word: str) -> str:
            """Writes.

            Args:
                word: What.
            """
            self.words.add(word)
            (folder / "page").write_text(word)
            self.database.execute(f"pragma user_version = {len(word)}")
            return "Written."

        @property
        def size(self):
            return sum(map(len, self.words))

        def __del__(self):
            if not hasattr(self, "database"):
                (folder / "cleaned-by-a-copy").touch()

    return Notebook


def written(*words):
    return [lambda stream, word=it: stream.use(("write", {"word": word})) and stream.say("Done.") for it in words]


def test_copies_stand_in_for_instances_only_where_they_earn_the_same(serve, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-" + "0123456789" * 3)

    def compares(**given):
        return [it.size / max(other.size for other in given["environments"]) for it in given["environments"]]

    def queries(environments, **_):
        return [it.database.execute("pragma user_version").fetchone()[0] for it in environments]

    def reads_a_file(environments, **_):
        return [len((tmp_path / it.path).read_text()) for it in environments]

    client = serve(trl([compares, queries, reads_a_file], environment_factory=notebook(tmp_path), max_episodes=1))
    group = client.play_group(written("a", "abcd", "ab"))
    scores = client.scores(group)
    assert rewards(scores, "compares") == [0.25, 1, 0.5]
    assert rewards(scores, "queries") == rewards(scores, "reads_a_file") == [1, 4, 2]
    assert caplog.text.count("scores each episode alone") == 2 and "`compares`" not in caplog.text
    assert b"sk-" not in group[0].transcript.memo and not (tmp_path / "cleaned-by-a-copy").exists()


def test_a_failure_on_the_group_is_not_replaced_by_the_episodes_own_scores(serve, tmp_path):
    def fails_together(environments, **_):
        (only,) = environments
        return [only.size]

    client = serve(trl(fails_together, environment_factory=notebook(tmp_path)))
    with pytest.raises(grpc.RpcError, match="too many values"):
        client.scores(client.play_group(written("a", "b")))


def test_instances_that_a_function_did_not_name_are_an_error_to_use(serve, tmp_path):
    def sly(**given):
        return [it.size for it in given["environments ".strip()]]

    client = serve(trl(sly, environment_factory=notebook(tmp_path)))
    with pytest.raises(grpc.RpcError, match="declare a parameter `environments`"):
        client.scores(client.play_group(written("a")))


def test_a_scorer_reads_another_environments_transcript(serve):
    seen = {}

    def look(replies, **given):
        seen.update(given, replies=replies)
        return [2]

    call = pb.Reply(text='{"name": "go"}', tool_calls=[pb.ToolCall(name="go", arguments='{"far": 1}')])
    turns = [
        pb.Exchange(reply=call, observation=[pb.Message(role="tool", content="Gone.")]),
        pb.Exchange(reply=pb.Reply(text="Done.", thought="Hm.", whole="<think>Hm.</think>Done.")),
    ]
    figures = {"rewards": {"won": 1}, "metrics": {"steps": 2}, "expected": "north"}
    transcript = pb.Transcript(prompt=[pb.Message(role="user", content="Go.")], turns=turns, **figures)
    scorer = Scorer(look, [0.5])
    (answer,) = serve(scorer).score(pb.Task(scenario="maze"), [transcript], scorer.fingerprint)
    assert answer.episodes[0].rewards == {"look": 1}
    assert [seen[name] for name in ("prompts", "rewards", "metrics", "answer", "scenario")] == [
        [[{"role": "user", "content": "Go."}]],
        [{"won": 1}],
        [{"steps": 2}],
        ["north"],
        ["maze"],
    ]
    ((called, result, last),) = seen["completions"]
    assert called["tool_calls"][0]["function"] == {"name": "go", "arguments": {"far": 1}}
    assert (result, last["content"]) == ({"role": "tool", "content": "Gone."}, "Done.")
    assert seen["replies"][0][1].thought == "Hm."


def test_a_scorers_fingerprint_follows_its_code_and_weights():
    scorers = [Scorer(relative), Scorer(relative, [2]), Scorer(lambda **_: [0]), Scorer(relative, version="1")]
    assert len({it.fingerprint for it in scorers}) == 4
    with pytest.raises(InputError, match="nothing gives a reward"):
        Scorer([])
