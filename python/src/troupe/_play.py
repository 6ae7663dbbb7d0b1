"""One episode, from the server's side: it calls the user's class and keeps the transcript."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

from . import _identity, _random_policy
from ._environment import Environment, Episode, Task
from ._errors import log
from ._game import Game, Move, Record
from ._group import Ending
from ._secrets import hide_known
from ._tools import Tool
from ._turns import Choices, Form, Message, Observation, Reply, Transcript, encodable, read_messages
from ._wire import convert
from ._wire import messages as pb
from ._worker import Worker, is_async

# The characters of one answer's messages. It is beyond any context, and in UTF-8 within gRPC's 64 MiB.
_LONGEST_ANSWER = 8 << 20


class Play:
    """Each method answers one request. After an exception, only `close` may be called."""

    def __init__(self, environment: Environment, record: Record) -> None:
        self._environment = environment
        self._episode: Episode | None = None
        self._game = Game(record, self._perform, lambda: self._episode, shown=_shown)
        self._worker = Worker()
        self._transcript = Transcript()
        self._tools: Sequence[Tool] = ()
        self._form: Form | None = None

    async def start(self, task: Task) -> pb.Observation:
        """Makes the episode, and gives its opening."""
        opening = await self._observe("start", task)
        if opening.done or opening.rewards or not opening.messages:
            raise ValueError("`start` must give messages to reply to, and can neither give rewards nor be done")
        self._tools = opening.tools
        if opening.task_key is None:
            opening = dataclasses.replace(opening, task_key=_identity.task_key(task.item))
        if opening.expected is None:
            opening = dataclasses.replace(opening, expected=_identity.expected(task.item))
        return convert.observation(opening, self._environment.rewards)

    async def step(self, reply: Reply) -> pb.Observation:
        """Answers a reply, with the transcript's score if that ends the episode."""
        self._transcript.replies.append(reply)
        self._transcript.messages.append(Message(role="assistant", content=reply.text))
        observation = await self._observe("step", reply)
        if observation.tools:
            raise ValueError("only `start` can give tools")
        answer = convert.observation(observation, self._environment.rewards)
        self._transcript.done = answer.done
        return await self.finish(answer) if answer.done else answer

    async def baseline(self, turn: pb.BaselineTurn) -> pb.Observation:
        """Chooses a reply, and answers it."""
        method, rng = "random" if turn.policy == pb.BASELINE_RANDOM else "heuristic", Random(turn.seed)
        reply = await self._call(method, self._transcript, rng)
        if reply is None and method == "random":
            choices = self._environment.choices
            form = self._form or (Choices(choices) if choices else None)
            reply = _random_policy.choose(form, self._tools, self._transcript, rng)
        if not isinstance(reply, str | Reply):
            raise TypeError(f"`{method}` must return text or a troupe.Reply, but gave {reply!r:.80}")
        reply = Reply(reply) if isinstance(reply, str) else reply
        chosen = convert.reply(reply)
        answer = await self.step(reply)
        answer.baseline_reply.CopyFrom(chosen)
        return answer

    async def finish(self, last: pb.Observation) -> pb.Observation:
        """Adds the transcript's score to the last observation."""
        score = await self._call("score", self._transcript)
        if not isinstance(score, Mapping | Observation):
            raise TypeError(f"`score` must return rewards by name, such as {{'correct': 1}}, but gave {score!r:.80}")
        due = convert.observation(
            Observation(rewards=score) if isinstance(score, Mapping) else score, self._environment.rewards
        )
        for name, reward in due.rewards.items():
            last.rewards[name] += reward
        last.metrics.update(due.metrics)
        last.malformed |= due.malformed
        last.memo = score.memo if isinstance(score, Ending) else b""
        last.done = True
        return last

    async def close(self) -> None:
        """Closes the episode, once any call that its client abandoned has returned."""
        try:
            await self._worker.drain()
            await self._close_episode()
        finally:
            self._worker.stop()

    def _make(self) -> None:
        self._episode = self._environment.episode()

    async def _close_episode(self) -> None:
        episode, self._episode = self._episode, None
        try:
            if episode is not None and self._environment.defines("close"):
                await self._worker.call(episode.close)
        except Exception:
            log.exception("closing an episode failed")

    async def _call(self, name: str, *args: Any) -> Any:
        # The transcript grows, and the call may be made again as it was.
        return (await self._game.act(Move(name, copy.deepcopy(args)))).value

    async def _perform(self, move: Move) -> Any:
        if move.name == "start":
            await self._close_episode()
            if is_async(self._environment.episode_class.start):
                self._make()
            else:
                await self._worker.call(self._make)
        method, args = getattr(self._episode, move.name), copy.deepcopy(move.arguments)
        # The defaults do not block, so they need no thread.
        return await self._worker.call(method, *args) if self._environment.defines(move.name) else method(*args)

    async def _observe(self, method: str, argument: Task | Reply) -> Observation:
        observation = await self._call(method, argument)
        if not isinstance(observation, Observation):
            raise TypeError(f"`{method}` must return a troupe.Observation, but gave {observation!r:.80}")
        messages = read_messages(observation.messages)
        messages = messages if method == "start" else _sendable(messages)
        self._transcript.messages += messages
        self._form = observation.form
        return dataclasses.replace(observation, messages=messages)


def _sendable(messages: list[Message]) -> list[Message]:
    """What the model made the environment say must neither lose the episode nor show a secret."""
    room, sendable = _LONGEST_ANSWER, list[Message]()
    for message in messages:
        text = hide_known(message["content"])
        kept = text if len(text) <= room else f"{text[:room]}… ({len(text)} characters in all)"
        room = max(room - len(text), 0)
        sendable.append(message | {"content": encodable(kept)})
    return sendable


def _shown(value: object) -> str:
    """Metrics are left out, as they may be of time."""
    return repr((value.messages, value.rewards, value.done) if isinstance(value, Observation) else value)
