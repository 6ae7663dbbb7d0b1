"""Reward functions get a whole group, from any server, in their own environment or on top of another."""

import itertools
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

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


def test_a_function_that_needs_two_completions_can_be_evaluated(serve):
    def unusual(completions, **_):
        return [sum(it != other for other in completions) / (len(completions) - 1) for it in completions]

    client = serve(trl(unusual))
    assert rewards(client.scores(client.play_group("aab")), "unusual") == [0.5, 0.5, 1]
    assert rewards(client.scores(client.play_group("a")), "unusual") == [0]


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


def notebook(folder, answer=lambda: "Written."):
    class Notebook:
        def __init__(self):
            self.page = Path(tempfile.mkdtemp(dir=folder), "page")

        def reset(self, **_):
            self.page.write_text("")

        def write(self, word: str) -> str:
            """Writes.

            Args:
                word: What.
            """
            self.page.write_text(word)
            return answer()

        def get_reward(self):
            return self.page.exists()

    return Notebook


def written(*words):
    return [lambda stream, word=it: stream.use(("write", {"word": word})) and stream.say("Done.") for it in words]


def longest(**given):
    """It compares what only the instances have, and then tears their pages out."""
    pages = [it.page for it in SimpleNamespace(**given).environments]
    sizes = [len(it.read_text()) for it in pages]
    for page in pages:
        page.unlink()
    return [it / max(sizes) for it in sizes]


@pytest.mark.parametrize("lost", ["none", "to a limit", "with their server"])
def test_a_function_gets_each_instance_as_its_episode_left_it(serve, tmp_path, monkeypatch, lost):
    calls = []
    if lost == "to a limit":
        monkeypatch.setattr("troupe._trl.kept._LEAST", 2)
        monkeypatch.setattr("troupe._trl.kept._PER_OPEN_EPISODE", 0)

    def start():
        return serve(trl(longest, environment_factory=notebook(tmp_path, lambda: calls.append(1) or ""), version="1"))

    client = start()
    group = client.play_group(written("a", "abcd", "ab"))
    scores = (start() if lost == "with their server" else client).scores(group)
    assert rewards(scores, "longest") == [0.25, 1, 0.5] and rewards(scores, "Notebook") == [0, 0, 0]
    assert len(calls) == {"none": 3, "to a limit": 4, "with their server": 6}[lost]


def test_instances_are_used_again_once_their_group_is_scored(serve, tmp_path):
    client = serve(trl(longest, environment_factory=notebook(tmp_path)))
    for _ in range(5):
        assert rewards(client.scores(client.play_group(written("a", "ab"))), "longest") == [0.5, 1]
    assert len(list(tmp_path.iterdir())) == 2


def test_an_instance_that_cannot_be_rebuilt_is_not_scored(serve, tmp_path):
    serials = itertools.count()
    client = serve(trl(longest, environment_factory=notebook(tmp_path, lambda: str(next(serials)))))
    group = client.play_group(written("a", "ab"))
    client.scores(group)
    with pytest.raises(grpc.RpcError, match="Seed `reset` from the row"):
        client.scores(group)


def test_under_max_episodes_an_instance_is_scored_as_its_episode_ends(serve, tmp_path, caplog):
    client = serve(trl([longest, relative], environment_factory=notebook(tmp_path), max_episodes=1))
    replies = [
        lambda stream, it=it: stream.use(("write", {"word": "w"}), prose=it) and stream.say("") for it in ("a", "ab")
    ]
    scores = client.scores(client.play_group(replies))
    assert (rewards(scores, "longest"), rewards(scores, "relative")) == ([1, 1], [0.5, 1])
    assert len(list(tmp_path.iterdir())) == 1 and "`longest` scores each episode alone" in caplog.text


def test_instances_that_a_function_did_not_name_are_an_error_to_use(serve, tmp_path):
    def sly(**given):
        return [it.page for it in given["environments ".strip()]]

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
