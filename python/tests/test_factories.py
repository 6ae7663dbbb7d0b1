"""TRL's `environment_factory` and `tools`."""

import json
import sqlite3
import threading

import grpc
import pytest

from harness import PATIENCE
from support import said
from troupe import InputError, Tool, from_trl
from troupe._wire import messages as pb

ROWS = [{"prompt": [{"role": "user", "content": "Reach"}], "target": n} for n in range(10)]


class Counter:
    def __init__(self):
        # SQLite refuses any thread but the one that connected.
        self._database = sqlite3.connect(":memory:")

    def reset(self, target, **_):
        self.total, self.target = 0, target
        return f" {target}."

    def add(self, amount: int) -> int:
        """Adds to the total.

        Args:
            amount: How much.
        """
        if amount < 0:
            raise ValueError("gone")
        (self.total,) = self._database.execute("select ? + ?", [self.total, amount]).fetchone()
        return self.total

    def get_reward(self):
        return self.total == self.target

    @property
    def not_a_tool(self):
        raise AssertionError


def trl(**options):
    return from_trl(**{"train_dataset": ROWS, "environment_factory": Counter, "eval_fraction": 0} | options)


def total(environments, **_):
    return [it.total for it in environments]


@pytest.mark.parametrize("main_thread", ["rewards", "none"])
def test_methods_are_tools_until_the_model_calls_none(serve, main_thread):
    client = serve(trl(reward_funcs=total, main_thread=main_thread))
    stream, other = client.start(5), client.start(1)
    assert said(stream.opening) == [("user", "Reach 5.")]
    assert [(it.name, it.description) for it in stream.opening.tools] == [("add", "Adds to the total.")]
    assert said(stream.use(("add", {"amount": 2}), ("add", {"amount": 3}))) == [("tool", "2"), ("tool", "5")]
    assert said(other.use(("add", {"amount": 2}))) == [("tool", "2")]
    last = stream.say("Done.")
    assert (last.done, last.rewards) == (True, {"total": 5, "Counter": 1})
    assert other.finish().rewards == {"total": 2, "Counter": 0}


def test_a_tool_that_raises_is_read_by_the_model_unless_its_error_is_fatal(serve, caplog):
    stream = serve(trl()).start()
    answer = stream.use(("add", {"amount": -1}), ("add", {"amount": -1}), ("reset", {}), ("add", {"n": 1}))
    texts = [text for _, text in said(answer)]
    assert texts[:3] == ["{'error': 'gone'}", "{'error': 'gone'}", "{'error': 'Tool reset not found.'}"]
    assert "unexpected keyword argument" in texts[3]
    assert stream.say("").metrics == {"tools/calls": 4, "tools/failures": 4}
    assert caplog.text.count("raised ValueError") == 1

    with pytest.raises(grpc.RpcError, match="ValueError: gone"):
        serve(trl(fatal_errors=[ValueError])).start().use(("add", {"amount": -1}))


def test_an_unreadable_call_or_the_last_round_ends_the_episode(serve):
    client = serve(trl(reward_funcs=total, max_tool_calling_iterations=1))
    last = client.start().say("<tool_call>{", tool_call_error="The tool call is unfinished.")
    assert (last.done, last.malformed, last.rewards["total"]) == (True, True, 0)
    assert client.start().say("x", tool_calls=[pb.ToolCall(name="add", arguments="[1]")]).malformed
    stream = client.start()
    assert not stream.use(("add", {"amount": 1})).done
    last = stream.use(("add", {"amount": 1}))
    assert (last.done, last.malformed, last.rewards["total"]) == (True, False, 1)


def test_instances_are_reused_unless_they_failed(serve):
    made = []

    class Fragile(Counter):
        def reset(self, target, **_):
            return super().reset(1 // target)

    client = serve(trl(environment_factory=lambda: made.append(1) or Fragile(), max_episodes=1))
    assert [client.start(1).say("").done for _ in range(3)] == [True] * 3 and len(made) == 1
    with pytest.raises(grpc.RpcError, match="ZeroDivisionError"):
        client.start(0)
    assert client.start(1).say("").done and len(made) == 2


def test_a_blocked_tool_holds_up_no_other_episode(serve):
    barrier = threading.Barrier(4)

    class Meeting(Counter):
        def meet(self):
            """Waits for the others."""
            return barrier.wait(PATIENCE)

    client = serve(trl(environment_factory=Meeting))
    streams = [client.start() for _ in range(4)]
    for stream in streams:
        stream.send(reply=pb.Reply(tool_calls=[pb.ToolCall(name="meet", arguments="{}")]))
    assert {stream.receive().messages[0].content for stream in streams} == set("0123")


def test_a_column_chooses_among_several_factories(serve):
    class Quiz:
        def reset(self, **columns):
            return json.dumps(sorted(columns))

        async def get_reward(self):
            return None

    rows = [{"environment": "count", "target": 0}, {"environment": "quiz"}]
    client = serve(trl(train_dataset=rows, environment_factory={"count": Counter, "quiz": Quiz}))
    quiz = client.start(scenario="quiz")
    assert said(quiz.opening) == [("user", '["target"]')] and not quiz.opening.tools
    assert quiz.say("").rewards == {}
    assert client.start(scenario="count").say("").rewards == {"Counter": 1}
    with pytest.raises(InputError, match=r"train_dataset\[1\]: its `environment` is 'quiz'"):
        trl(train_dataset=rows, environment_factory={"count": Counter})


def test_the_split_is_by_row_when_prompts_are_shared_and_otherwise_by_prompt():
    (shared,) = trl(eval_fraction=0.2).scenarios
    assert (len(shared.train), len(shared.eval)) == (8, 2)
    rows = [{"prompt": f"p{n}", "target": n} for n in range(4)]
    (distinct,) = trl(train_dataset=rows, eval_dataset=[{"prompt": "p0", "target": 9}]).scenarios
    assert distinct.train == rows[1:]


def test_without_a_dataset_reset_gives_the_prompt_and_nothing_is_held_out(serve, caplog):
    class Own(Counter):
        def reset(self, **_):
            return super().reset(3)

    client = serve(from_trl(environment_factory=Own))
    assert said(client.start().opening) == [("user", " 3.")]
    assert client.describe().scenarios[0].eval_tasks == 0 and "start alike" in caplog.text


def undocumented(x: int): ...


def unhinted(x):
    """Does."""


def undescribed(x: int):
    """Does."""


def exotic(x: set):
    """Does.

    Args:
        x: Things.
    """


@pytest.mark.parametrize(
    ("function", "cause"),
    [(undocumented, "no docstring"), (unhinted, "no type hint"), (undescribed, "Args"), (exotic, "no JSON Schema")],
)
def test_a_tool_that_cannot_be_described_is_named(function, cause):
    with pytest.raises(InputError, match=f"`{function.__name__}`.*{cause}"):
        Tool.from_function(function)
