"""An episode as TRL plays it: the prompt, tool calls until the model makes none, and then the reward functions."""

import contextlib
import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from .._environment import Episode, Task
from .._errors import describe, log
from .._game import Game, Move, Outcome, Record
from .._group import Ending
from .._secrets import hide_known
from .._tools import Tool
from .._turns import Message, Observation, Reply, Transcript, read_content
from .._worker import MAIN_THREAD, Worker, is_async
from .instances import Instance, Pool
from .kept import Kept
from .prompts import opening
from .rewards import Functions, MainThread
from .rows import Row
from .samples import Sample, text_of
from .tasks import EMPTY_PROMPT

# An instance's own connection may be what is broken, so one is begun again only so often in an episode.
_RESETS = 4
# Of a result in a memo, which has to fit in one message with its episode.
_LARGEST = 1 << 16


@dataclass(frozen=True)
class Setup:
    """What every episode shares."""

    rewards: Functions
    functions: Mapping[str, Callable[..., Any]]
    """The tools that belong to no environment."""
    tools: Sequence[Tool]
    pools: Mapping[str | None, Pool]
    """By the `environment` column, or under None if there is one factory."""
    own_rewards: Mapping[type, str]
    """The name of each class's `get_reward`."""
    max_rounds: int | None
    fatal_errors: tuple[type[Exception], ...]
    main_thread: MainThread
    guesses: Sequence[str]
    task_key: Callable[[Row], str]
    kept: "Kept[TrlEpisode] | None"
    """Only if the reward functions are to read a whole group's instances."""
    record: Record = field(default_factory=Record)
    """For episodes that have no environment."""
    reported: set[tuple[str, type]] = field(default_factory=set)

    def pool(self, row: Row) -> Pool | None:
        """Where the row's instance comes from."""
        return self.pools[None if None in self.pools else row["environment"]] if self.pools else None


class TrlEpisode(Episode):
    """Plays one row."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._own_thread = Worker()
        self._worker = MAIN_THREAD.get() if setup.main_thread == "all" else self._own_thread
        self._functions = dict(setup.functions)
        self._game = Game(setup.record, self._perform, fatal=setup.fatal_errors)
        self._tools = setup.tools
        self._borrowed: tuple[Pool, Instance] | None = None
        # False while the user's code runs, and so after it has raised or been interrupted.
        self._sound = False
        self._row: Row = {}
        self._addition: str | None = None
        self._turns: list[tuple[Reply, list[dict[str, Any]]]] = []
        self._rounds = self._calls = self._failures = self._resets = 0
        self._is_kept = False
        self._count_open(1)

    async def start(self, task: Task) -> Observation:
        self._row = task.item
        if pool := self._setup.pool(self._row):
            await self._open(pool)
        self._sound = True
        messages = opening(self._row, prompt_of(self._row, self._addition))
        return Observation(messages, tools=self._tools, task_key=self._setup.task_key(task.item))

    async def step(self, reply: Reply) -> Observation:
        self._turns.append((reply, []))
        if not reply.tool_calls or not self._tools or self._rounds == self._setup.max_rounds:
            return Observation(done=True, malformed=bool(reply.tool_call_error))
        self._rounds += 1
        self._sound = False
        # As in TRL: the synchronous ones in order, and then the others together.
        moves = [Move(call.name, call.arguments, is_tool=True) for call in reply.tool_calls]
        later = [it for it in moves if it.name in self._functions and is_async(self._functions[it.name])]
        results = [self._result(move, await self._run(move)) for move in moves if move not in later]
        results += map(self._result, later, await self._game.act_together(later))
        self._sound = True
        if reply.cut_off:
            return Observation(done=True)
        self._turns[-1] = (reply, results)
        return Observation([Message(role="tool", content=text_of(it["content"])) for it in results])

    async def score(self, transcript: Transcript) -> Observation:
        """The reward functions wait for the group. What needs an instance that cannot wait is scored here."""
        metrics: dict[str, float] = (
            {"tools/calls": self._calls, "tools/failures": self._failures} if self._tools else {}
        )
        if self._setup.kept is not None:
            self._is_kept = True
            token, oldest = self._setup.kept.keep(self)
            if oldest:
                await oldest.release(sound=True)
            return Ending(metrics=metrics, memo=token.encode())
        self._sound = False
        alone, logged = await self._setup.rewards.score_alone(self.sample(), self._worker)
        rewards = await self.own_reward()
        self._sound = True
        results = [_beyond_text(result) for _, answers in self._turns for result in answers]
        memo = json.dumps({"addition": self._addition, "results": results, "alone": alone})
        return Ending(rewards=rewards, metrics=logged | metrics, memo=memo.encode())

    def sample(self) -> Sample:
        """With its instance."""
        prompt = prompt_of(self._row, self._addition)
        return Sample(self._row, prompt, self._turns, bool(self._tools), self._environment())

    async def own_reward(self) -> dict[str, float | None]:
        """That of `get_reward`, if there is one."""
        name = self._setup.own_rewards.get(type(self._environment()))
        return {name: (await self._game.act(Move("get_reward"))).value} if name else {}

    async def random(self, transcript: Transcript, rng: Random) -> Any:
        """Guesses a training row's answer, if rows have one and there are no tools."""
        return rng.choice(self._setup.guesses) if self._setup.guesses and not self._tools else None

    async def close(self) -> None:
        if self._is_kept:
            self._count_open(-1)
        else:
            await self.release(sound=self._sound)

    async def release(self, *, sound: bool) -> None:
        """Lets its instance go."""
        self._count_open(0 if self._is_kept else -1)
        self._own_thread.stop()
        await self._give_back(sound=sound)

    def _count_open(self, change: int) -> None:
        if self._setup.kept is not None:
            self._setup.kept.count_open(change)

    def _environment(self) -> Any:
        return self._borrowed[1].value if self._borrowed else None

    async def _give_back(self, *, sound: bool) -> None:
        if self._borrowed:
            (pool, instance), self._borrowed = self._borrowed, None
            await pool.give_back(instance, sound=sound)

    async def _open(self, pool: Pool) -> None:
        self._tools = pool.tools
        self._game = Game(pool.record, self._perform, self._environment, fatal=self._setup.fatal_errors)
        addition = (await self._game.act(Move("reset", pool))).value
        self._addition = None if addition is None else read_content(addition)

    async def _reset(self, pool: Pool) -> Any:
        self._resets += 1
        if self._resets % _RESETS == 0:
            await self._give_back(sound=False)
        if not self._borrowed:
            instance = await pool.take()
            self._borrowed, self._worker = (pool, instance), instance.worker
            self._functions |= {name: getattr(instance.value, name) for name in pool.methods}
        routed = None not in self._setup.pools
        columns = {name: value for name, value in self._row.items() if not (routed and name == "environment")}
        return await self._worker.call(self._environment().reset, **copy.deepcopy(columns))

    async def _perform(self, move: Move) -> Any:
        if move.is_tool:
            result = await self._worker.call(self._functions[move.name], **copy.deepcopy(move.arguments))
            # Here, so that a result which cannot be spelt is the tool's error, and does not lose the episode.
            text = str(result)
            with contextlib.suppress(Exception):
                return copy.deepcopy(result) if isinstance(result, list) else text
            return text
        if move.name == "reset":
            return await self._reset(move.arguments)
        return await self._worker.call(self._environment().get_reward)

    async def _run(self, move: Move) -> Outcome | None:
        return await self._game.act(move) if move.name in self._functions else None

    def _result(self, move: Move, outcome: Outcome | None) -> dict[str, Any]:
        """The message that answers a call. A tool's exception is shown to the model, in TRL's words."""
        self._calls += 1
        self._failures += outcome is None or outcome.error is not None
        if outcome is None:
            content = str({"error": f"Tool {move.name} not found."})
        elif outcome.error is not None:
            self._report(move.name, outcome.error)
            content = str({"error": describe(outcome.error)})
        else:
            content = outcome.value
        return {"role": "tool", "name": move.name, "content": content}

    def _report(self, tool: str, error: Exception) -> None:
        if (tool, type(error)) not in self._setup.reported:
            self._setup.reported.add((tool, type(error)))
            log.warning(
                "the tool `%s` raised %s, which the model reads and is scored after, as in TRL. If that is no fault of "
                "the model's, add it to fatal_errors. This is logged once.",
                *(tool, type(error).__name__),
                exc_info=error,
            )


def prompt_of(row: Row, addition: str | None) -> Any:
    """With what `reset` gave."""
    prompt: Any = EMPTY_PROMPT if row.get("prompt") is None else row["prompt"]
    if addition is None or isinstance(prompt, str):
        return prompt if addition is None else prompt + addition
    *earlier, last = prompt
    return [*earlier, {**last, "content": read_content(last["content"]) + addition}]


def _beyond_text(result: Mapping[str, Any]) -> dict[str, Any]:
    """A transcript has the text of a result, but neither its tool nor that it was a list."""
    with contextlib.suppress(TypeError, ValueError):
        text = json.dumps(result["content"]) if type(result["content"]) is list else ""
        if 0 < len(text) <= _LARGEST and hide_known(text) == text:
            return {"name": result["name"], "content": result["content"]}
    return {"name": result["name"]}
