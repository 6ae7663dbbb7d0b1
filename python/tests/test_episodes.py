"""Environments that are written as classes."""

import asyncio
import functools
import json
import queue
import sqlite3
import sys
import threading

import grpc
import pytest

import troupe
from harness import PATIENCE
from support import Stream, environment, said
from troupe import Episode, InputError, Observation, Scenario
from troupe._seats import Seats
from troupe._wire import messages as pb


class Greeting(Episode):
    def start(self, task):
        return Observation(f"task {task.item} {task.rng().random()}")


class Count(Greeting):
    def step(self, reply):
        return Observation("more", rewards={"a": 1, "b": None}, done=reply.text == "stop", metrics={"m": 2})

    def score(self, transcript):
        return {"a": 10 * len(transcript.replies), "b": len(transcript.messages) if transcript.done else float("nan")}

    def heuristic(self, transcript, rng):
        return "stop"


class AsyncCount(Count):
    async def start(self, task):
        return super().start(task)

    async def step(self, reply):
        return super().step(reply)

    async def score(self, transcript):
        return super().score(transcript)

    async def heuristic(self, transcript, rng):
        return "stop"


def failure(action):
    with pytest.raises(grpc.RpcError) as caught:
        action()
    return caught.value.code(), caught.value.details()


def test_describe(serve):
    described = serve(environment(Count, choices=["go", "stop"])).describe()
    assert (described.name, described.reward_names, described.choices) == ("Count", ["a", "b"], ["go", "stop"])
    assert list(described.scenarios) == [pb.Scenario(name="easy", train_tasks=10, eval_tasks=3)]
    assert described.baselines == [pb.BASELINE_RANDOM, pb.BASELINE_HEURISTIC]
    assert serve(environment(Greeting)).describe().baselines == [pb.BASELINE_RANDOM]


@pytest.mark.parametrize("kind", [Count, AsyncCount])
def test_the_score_is_added_however_the_episode_ends_and_a_missing_reward_stays_missing(serve, kind):
    client = serve(environment(kind))
    stream = client.start()
    first = stream.say("go")
    assert (said(first), first.rewards, first.metrics, first.done) == ([("user", "more")], {"a": 1}, {"m": 2}, False)
    last = stream.baseline(pb.BASELINE_HEURISTIC)
    assert (last.baseline_reply.text, last.rewards, last.done) == ("stop", {"a": 21, "b": 5}, True)

    limited = client.start()
    limited.say("go")
    assert limited.finish() == pb.Observation(rewards={"a": 10}, done=True)


def test_a_task_fixes_the_start(serve):
    client = serve(environment(Greeting))
    tasks = [(0, pb.SPLIT_TRAIN), (0, pb.SPLIT_TRAIN), (1, pb.SPLIT_TRAIN), (0, pb.SPLIT_EVAL)]
    words = [client.start(*task).opening.messages[0].content.split() for task in tasks]
    assert [item for _, item, _ in words] == ["0", "0", "1", "10"]
    assert words[0] == words[1] and len({draw for *_, draw in words}) == 3


def test_an_episode_cannot_change_its_task_for_the_next(serve):
    class Greedy(Episode):
        def start(self, task):
            return Observation(task.item.pop())

    client = serve(environment(Greedy, scenarios=[Scenario("s", [["first", "last"]])]))
    assert said(client.start().opening) == said(client.start().opening) == [("user", "last")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scenarios": [Scenario("s", range(10**12), range(5, 8))]}, "5 in both"),
        ({"scenarios": [Scenario("s", [{"a": 1, "b": 2}], [{"b": 2, "a": 1}])]}, "in both"),
        ({"scenarios": [Scenario("s", [1, 7], range(5, 8))]}, "7 in both"),
        ({"scenarios": [Scenario("s", 100)]}, "range"),
        ({"scenarios": [Scenario("s", [object()])]}, "plain data"),
        ({"scenarios": [Scenario("s", [1], weight=-1)]}, "weight"),
        ({"scenarios": [Scenario("s", [1]), Scenario("s", [2])]}, "distinct"),
        ({"rewards": "ab"}, "list"),
        ({"max_episodes": 0}, "at least 1"),
    ],
)
def test_a_wrong_description_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        environment(Greeting, **options)


def test_requests_outside_the_protocol_are_refused(serve):
    client = serve(environment(Greeting))
    for task in [{"scenario": "hard"}, {"seed": 10}, {"seed": 3, "split": pb.SPLIT_EVAL}, {"split": 0}]:
        assert failure(client.open(**task).receive)[0] == grpc.StatusCode.NOT_FOUND
    assert failure(Stream(client).finish)[0] == grpc.StatusCode.INVALID_ARGUMENT
    assert failure(lambda: client.start().ask(task=pb.Task()))[0] == grpc.StatusCode.INVALID_ARGUMENT
    assert failure(lambda: client.start().baseline(pb.BASELINE_HEURISTIC))[0] == grpc.StatusCode.UNIMPLEMENTED


def throw(error):
    raise error


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: sys.exit(3), "SystemExit"),
        (lambda: next(iter([])), "StopIteration"),
        (lambda: throw(asyncio.CancelledError()), "CancelledError"),
        (lambda: None, "must return a troupe.Observation"),
        (lambda: Observation(rewards={"c": 1}), "`c` is not among"),
        (lambda: Observation(rewards={"a": float("inf")}), "not finite"),
        (lambda: Observation(rewards={"a": "1"}), "not a number"),
        (lambda: Observation([{"role": "robot", "content": ""}]), "role"),
        (lambda: Observation("x", form="[ab]"), "form"),
    ],
)
def test_a_fault_fails_its_own_episode_only(serve, caplog, is_async, answer, cause):
    class Faulty(Greeting):
        def step(self, reply):
            return answer() if reply.text == "bad" else Observation(done=True, rewards={"a": 1})

    class AsyncFaulty(Faulty):
        async def step(self, reply):
            return super().step(reply)

    client = serve(environment(AsyncFaulty if is_async else Faulty))
    bystander = client.start()
    code, details = failure(lambda: client.start().say("bad"))
    assert code == grpc.StatusCode.INTERNAL and cause in details.splitlines()[0]
    assert "Traceback" in details and "Traceback" in caplog.text
    assert failure(lambda: client.start().say("bad"))[0] == code and caplog.text.count(", failed.") == 1
    assert bystander.say("good").rewards == {"a": 1}


def test_a_huge_traceback_still_fits_in_a_status(serve):
    class Deep(Episode):
        def start(self, task):
            error = None
            for _ in range(40):
                try:
                    raise KeyError("é%\ud800" * 9000) from error
                except KeyError as caught:
                    error = caught
            raise ValueError("界\ud800" * 9000) from error

    code, details = failure(serve(environment(Deep)).start)
    assert code == grpc.StatusCode.INTERNAL and details.startswith("ValueError: 界")
    assert 'raise ValueError("界' in details and len(details) < 1900 and "_service.py" not in details


def test_a_blocked_episode_holds_up_no_other_and_keeps_its_thread(serve):
    count, closed = 48, queue.SimpleQueue()
    barrier = threading.Barrier(count)

    class Blocking(Episode):
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        def start(self, task):
            return Observation("go")

        def step(self, reply):
            barrier.wait(PATIENCE)
            return Observation(done=True, rewards={"a": self.database.execute("select 7").fetchone()[0]})

        def close(self):
            closed.put(self.database.close())

    client = serve(environment(Blocking))
    streams = [client.start() for _ in range(count)]
    for stream in streams:
        stream.send(reply=pb.Reply())
    assert [stream.receive().rewards["a"] for stream in streams] == [7] * count
    assert [closed.get(timeout=PATIENCE) for _ in streams] == [None] * count


def test_a_seat_is_freed_only_when_an_abandoned_call_has_returned_and_the_episode_is_closed(serve):
    events, release = queue.SimpleQueue(), threading.Event()

    class Remote(Episode):
        def __init__(self, log):
            self.log = log

        def start(self, task):
            self.log(f"start {task.item}")
            return Observation("go" if task.item != 2 else [])

        def step(self, reply):
            self.log("step")
            release.wait(PATIENCE)
            self.log("stepped")
            return Observation(done=True)

        async def close(self):
            self.log("close")

    client = serve(environment(functools.partial(Remote, events.put), max_episodes=1))
    first = client.start(0)
    first.send(reply=pb.Reply())
    assert [events.get(timeout=PATIENCE) for _ in range(2)] == ["start 0", "step"]
    first.call.cancel()
    second = client.open(2)
    second.call.initial_metadata()
    release.set()
    assert "must give messages" in failure(second.receive)[1]
    client.start(1)
    seen = [events.get(timeout=PATIENCE) for _ in range(5)]
    assert seen == ["stepped", "close", "start 2", "close", "start 1"]


def test_only_a_client_with_a_rank_hears_that_it_waits_and_the_lowest_rank_goes_first(serve):
    client = serve(environment(Greeting, max_episodes=1))
    holder = client.start(rank=9)
    assert not holder.opening.waiting
    late, gone, early = (client.start(rank=rank) for rank in (5, 1, 3))
    assert late.opening == late.receive() == pb.Observation(waiting=True)
    gone.call.cancel()
    holder.say("")
    assert next(it for it in early.call if not it.waiting).messages
    unranked = client.open()
    assert late.receive().waiting
    early.say("")
    late.call.cancel()
    assert unranked.receive().messages


def test_seats_go_to_the_lowest_rank_that_still_waits():
    async def play():
        seats = Seats(1)
        holder, late, gone, early = (seats.request(rank) for rank in (9, 5, 1, 3))
        seats.release(gone)
        assert holder.done() and not early.done()
        seats.release(holder)
        assert early.done() and not late.done()
        seats.release(early)
        assert late.done() and not seats.request(0).done()

    asyncio.run(play())


SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "exclusiveMinimum": 3, "maximum": 5},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 2},
    },
    "required": ["n", "tags"],
    "$defs": {"tag": {"enum": ["x", "y"]}},
}


def random_replies(serve, **opening):
    class Formed(Episode):
        def start(self, task):
            return Observation("pick one", **opening)

    client = serve(environment(Formed))
    replies = [client.start().baseline(seed=seed).baseline_reply for seed in [0, *range(24)]]
    assert replies[0] == replies[1]
    return client.start().opening, replies


def test_the_random_policy_follows_the_form(serve):
    opening, replies = random_replies(serve, form=troupe.Choices(["l", "r"]))
    assert opening.form.choices.choices == ["l", "r"] and {it.text for it in replies} == {"l", "r"}

    opening, replies = random_replies(serve, form=troupe.JsonSchema(SCHEMA))
    values = [json.loads(it.text) for it in replies]
    assert json.loads(opening.form.json_schema) == SCHEMA and {it["n"] for it in values} == {4, 5}
    assert all(len(it["tags"]) == 2 and set(it["tags"]) <= {"x", "y"} for it in values)

    tools = [troupe.Tool("tag", "Tags.", SCHEMA)]
    opening, replies = random_replies(serve, form=troupe.AnyToolCall(), tools=tools)
    assert opening.form.HasField("tool_call") and json.loads(opening.tools[0].parameters) == SCHEMA
    assert {json.loads(it.tool_calls[0].arguments)["n"] for it in replies} == {4, 5}

    _, replies = random_replies(serve, tools=tools)
    assert {len(it.tool_calls) for it in replies} == {0, 1}
