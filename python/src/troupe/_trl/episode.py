"""An episode as TRL plays it: the prompt, tool calls until the model makes none, and then the reward functions."""

import contextlib
import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, Literal

from .._environment import Episode, Task
from .._errors import describe, log
from .._game import Game, Move, Outcome, Record
from .._tools import Tool
from .._turns import Message, Observation, Reply, Transcript, read_content, read_messages
from .._worker import MAIN_THREAD, Worker, is_async
from . import thoughts
from .instances import Instance, Pool
from .prompts import opening
from .rewards import Sample, Scorer
from .rows import Row
from .tasks import EMPTY_PROMPT

MainThread = Literal["rewards", "all", "none"]

_CALL = re.compile(r"\n?<tool_call>.*?(?:\}|</function>)\s*</tool_call>\s*", re.DOTALL)
# An instance's own connection may be what is broken, so one is begun again only so often in an episode.
_RESETS = 4


@dataclass(frozen=True)
class Setup:
    """What every episode shares."""

    scorer: Scorer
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
    tokenizer: Any
    guesses: Sequence[str]
    task_key: Callable[[Row], str]
    record: Record = field(default_factory=Record)
    """For episodes that have no environment."""
    reported: set[tuple[str, type]] = field(default_factory=set)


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
        self._prompt: Any = None
        self._completion: list[dict[str, Any]] = []
        self._rounds = self._calls = self._failures = self._resets = 0

    async def start(self, task: Task) -> Observation:
        self._row = task.item
        self._prompt = EMPTY_PROMPT if self._row.get("prompt") is None else self._row["prompt"]
        if pools := self._setup.pools:
            await self._open(pools[None if None in pools else self._row["environment"]])
        self._sound = True
        messages = opening(self._row, self._prompt)
        return Observation(messages, tools=self._tools, task_key=self._setup.task_key(task.item))

    async def step(self, reply: Reply) -> Observation:
        self._completion.append(_parsed(reply, has_tools=bool(self._tools)))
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
        self._completion += results
        return Observation([Message(role="tool", content=_tool_text(it["content"])) for it in results])

    async def score(self, transcript: Transcript) -> Observation:
        setup, self._sound = self._setup, False
        worker = self._worker if setup.main_thread == "none" else MAIN_THREAD.get()
        environment = self._environment()
        ids = None if setup.tokenizer is None else await worker.call(self._tokenize, transcript)
        sample = Sample(
            self._row, self._prompt, *self._completions(transcript.replies), transcript.replies, ids, environment
        )
        score = await setup.scorer.score(sample, worker)
        rewards, metrics = dict(score.rewards), dict(score.metrics)
        if environment is not None and (name := setup.own_rewards.get(type(environment))):
            rewards[name] = (await self._game.act(Move("get_reward"))).value
        if self._tools:
            metrics |= {"tools/calls": self._calls, "tools/failures": self._failures}
        self._sound = True
        return replace(score, rewards=rewards, metrics=metrics)

    async def random(self, transcript: Transcript, rng: Random) -> Any:
        """Guesses a training row's answer, if rows have one and there are no tools."""
        return rng.choice(self._setup.guesses) if self._setup.guesses and not self._tools else None

    async def close(self) -> None:
        self._own_thread.stop()
        await self._give_back(sound=self._sound)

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
        if addition is None:
            return
        if isinstance(self._prompt, str):
            self._prompt += read_content(addition)
        else:
            *earlier, last = self._prompt
            self._prompt = [*earlier, {**last, "content": read_content(last["content"]) + read_content(addition)}]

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

    def _completions(self, replies: Sequence[Reply]) -> tuple[Any, Any]:
        """For a function that does not name the tags of a thought, and for one that does."""
        if isinstance(self._prompt, str):
            return "".join(reply.text for reply in replies), "".join(map(thoughts.tagged, replies))
        # With tools, TRL itself moves thoughts out of the content.
        tagged = [{"role": "assistant", "content": thoughts.tagged(reply)} for reply in replies]
        return self._completion, self._completion if self._tools else tagged

    def _report(self, tool: str, error: Exception) -> None:
        if (tool, type(error)) not in self._setup.reported:
            self._setup.reported.add((tool, type(error)))
            log.warning(
                "the tool `%s` raised %s, which the model reads and is scored after, as in TRL. If that is no fault of "
                "the model's, add it to fatal_errors. This is logged once.",
                *(tool, type(error).__name__),
                exc_info=error,
            )

    def _tokenize(self, transcript: Transcript) -> list[int]:
        tokenizer, replies = self._setup.tokenizer, iter(transcript.replies)
        ids: list[int] = []
        for message in transcript.messages[len(read_messages(self._prompt)) :]:
            reply = next(replies) if message["role"] == "assistant" else None
            ids += tokenizer.encode(reply.whole if reply else message["content"], add_special_tokens=False)
            if reply and not reply.cut_off and tokenizer.eos_token_id is not None:
                ids.append(tokenizer.eos_token_id)
        return ids


def _parsed(reply: Reply, *, has_tools: bool) -> dict[str, Any]:
    """A reply as transformers parses one for a trainer with tools: thoughts and calls apart from the content."""
    message: dict[str, Any] = {"role": "assistant", "content": reply.text}
    if reply.whole != reply.text:
        message["reasoning_content"] = reply.thought
    if has_tools and reply.tool_calls and not reply.tool_call_error:
        prose, tagged = _CALL.subn("", message["content"])
        # In Llama's form, the calls are the whole reply.
        message["content"] = prose if tagged else ""
        message["tool_calls"] = [
            {"type": "function", "function": {"name": it.name, "arguments": copy.deepcopy(it.arguments)}}
            for it in reply.tool_calls
        ]
    return message


def _tool_text(content: str | list[Any]) -> str:
    is_blocks = content and all(isinstance(it, Mapping) and it.get("type") in ("text", "image") for it in content)
    return read_content(content) if is_blocks else str(content)
