"""An episode's calls of the user's code, made again until no outage has touched them.

A call that failed may have been half done, so the episode is begun again and its calls are repeated. An outage is
the model's only if a tool's call meets it every time, while another call of that tool works on the same task.
"""

import asyncio
import math
import pickle
import random
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._errors import describe, log
from ._outage import is_outage, is_time_out
from ._seats import NOTICE_EVERY_SECONDS, notice

# How long a call is tried while it gets no further. Pauses double from the first to the longest.
PATIENCE_SECONDS = 60.0
FIRST_PAUSE, LONGEST_PAUSE = 0.01, 4.0
_LEAST_ATTEMPTS, _MOST_ATTEMPTS = 7, 400
# If one call in three is refused at random, the chance of a wrong verdict is below one in a million.
_SUSPECT_AFTER, _CONTROLS = 3, 7
# Enough for a call that is slow to fail, such as a program that loops, if no control has failed.
_FEWEST_CONTROLS = 2
# A long episode on a flaky service would never get through from its start.
_REBUILDS = 32
_chance = random.Random()


class OutageError(RuntimeError):
    """An outage outlasted the wait for it."""


class DivergedError(OutageError):
    """An episode went differently when it was begun again, so the model must play it anew."""


@dataclass(frozen=True)
class Move:
    """A call, as data, so that it can be made on any instance."""

    name: str
    arguments: Any = None
    is_tool: bool = False
    """The model chose it, and may be shown its exception."""


@dataclass(frozen=True)
class Outcome:
    """What came of a move."""

    value: Any = None
    error: Exception | None = None
    outage: bool = False


@dataclass
class Record:
    """What the episodes of one environment learn for each other, by the name of the move."""

    worked: defaultdict[str, deque[list[Move]]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=16)))
    """Recent calls of each tool, each with those that led to it."""
    given_up: dict[str, float] = field(default_factory=dict)
    logged: set[tuple[str, type]] = field(default_factory=set)
    diverges: bool = False


class Game:
    """Makes one episode's moves.

    Args:
        record: Shared with the other episodes.
        perform: Makes a move. If there is a `state`, the first move must begin the episode afresh.
        state: Gives the object that the moves change. Without one, a move is simply made again.
        shown: What must be equal in two values of a move for the episode to be the same.
        fatal: Exceptions that are never the model's.
    """

    def __init__(
        self,
        record: Record,
        perform: Callable[[Move], Awaitable[Any]],
        state: Callable[[], object] | None = None,
        *,
        shown: Callable[[Any], object] = str,
        fatal: tuple[type[Exception], ...] = (),
    ) -> None:
        self._record, self._perform, self._state, self._shown, self._fatal = record, perform, state, shown, fatal
        self._history: list[tuple[Move, object]] = []
        # How much of the history the object has been through.
        self._at = 0
        self._rebuilds = 0

    async def act(self, move: Move) -> Outcome:
        """The outcome that the move has when nothing is down. Only a tool's can have an error."""
        wait, trial = _Wait(self._record, move.name), _Trial(is_open=move.is_tool)
        while True:
            place = self._at
            replaying = place < len(self._history)
            current, expected = self._history[place] if replaying else (move, None)
            before = self._mark()
            outcome = await self._try(current)
            if replaying and self._view(outcome) == expected:
                self._at += 1
                await notice()
                continue
            if outcome.error is None or not outcome.outage:
                if replaying:
                    self._record.diverges = True
                    raise DivergedError(f"after an outage, `{current.name}` gave another result than it had before")
                wait.end()
                return self._keep(move, outcome)
            if not replaying and trial.convicts():
                return self._keep(move, outcome)
            if not self._is_unharmed(before, outcome.error):
                self._at, self._rebuilds = 0, self._rebuilds + 1
            if not replaying and trial.wants_control():
                trial.is_open = not isinstance(outcome.error, self._fatal) and await self._fails_at_once(move)
                if trial.is_open and (others := self._others(move)):
                    trial.controls.append(await self._works(_chance.choice(others)))
                    if trial.controls[-1]:
                        await wait.begin_again()
            await wait.pause(place, outcome.error)

    async def act_together(self, moves: Sequence[Move]) -> list[Outcome]:
        """Makes the moves at once, and one by one if that meets an outage."""
        if self._state is None:
            return await asyncio.gather(*map(self.act, moves))
        if len(moves) > 1:
            outcomes = await asyncio.gather(*map(self._try, moves))
            if not any(it.outage for it in outcomes):
                return list(map(self._keep, moves, outcomes))
            self._at = 0
        return [await self.act(move) for move in moves]

    async def _try(self, move: Move) -> Outcome:
        try:
            return Outcome(await self._perform(move))
        except OutageError:
            raise
        except Exception as error:
            # A tool that lacks a package would fail every episode alike, and be scored for it.
            outage = is_outage(error) or (move.is_tool and isinstance(error, ImportError))
            if not outage and (not move.is_tool or isinstance(error, self._fatal)):
                raise
            return Outcome(error=error, outage=outage)

    def _view(self, outcome: Outcome) -> object:
        if outcome.error is None:
            return self._shown(outcome.value)
        return type(outcome.error), None if outcome.outage else describe(outcome.error)

    def _keep(self, move: Move, outcome: Outcome) -> Outcome:
        if move.is_tool and outcome.error is None:
            self._record.worked[move.name].append(self._leading_to(move))
        if self._state is not None:
            self._history.append((move, self._view(outcome)))
            self._at += 1
        return outcome

    def _leading_to(self, move: Move) -> list[Move]:
        return [*(earlier for earlier, _ in self._history[1:]), move]

    async def _fails_at_once(self, move: Move) -> bool:
        """Replays can keep step with a service that refuses every third call. A call made twice running cannot."""
        if self._state is None:
            return True
        self._at = 0
        await notice()
        return (await self._try(move)).outage

    def _others(self, move: Move) -> list[list[Move]]:
        own = self._leading_to(move)
        return [moves for moves in self._record.worked[move.name] if moves != own]

    async def _works(self, moves: list[Move]) -> bool:
        """Whether the last of another episode's moves works on this task too."""
        for control in [*(opening for opening, _ in self._history[:1]), *moves]:
            await notice()
            outcome = await self._try(control)
            if outcome.outage and not control.is_tool:
                break
        return outcome.error is None

    def _mark(self) -> dict[str, object] | None:
        """The object's attributes, once beginning again has proved to be of no use."""
        if self._state is None or not self._at or not (self._record.diverges or self._rebuilds >= _REBUILDS):
            return None
        attributes = getattr(self._state(), "__dict__", None)
        return None if attributes is None else {name: _frozen(value) for name, value in attributes.items()}

    def _is_unharmed(self, before: object, error: Exception) -> bool:
        if before is None or (is_time_out(error) and self._rebuilds < _REBUILDS):
            return False
        return before == self._mark()


def _frozen(value: object) -> object:
    try:
        return pickle.dumps(value)
    except Exception:
        return id(value)


@dataclass
class _Trial:
    """The case against one call of a tool."""

    is_open: bool
    failures: int = 0
    controls: list[bool] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)

    def wants_control(self) -> bool:
        """Notes a failure. The gaps are uneven, or a service that refuses every other call would pass for the model."""
        self.failures += 1
        return self.is_open and self.failures >= _SUSPECT_AFTER and self.failures % 3 != 1

    def convicts(self) -> bool:
        is_slow = all(self.controls) and time.monotonic() - self.began >= PATIENCE_SECONDS
        return self.is_open and sum(self.controls) >= (_FEWEST_CONTROLS if is_slow else _CONTROLS)


class _Wait:
    """The pauses between one move's attempts."""

    def __init__(self, record: Record, name: str) -> None:
        self._record, self._name = record, name
        self._attempts = self._streak = 0
        self._place: int | None = None
        self._since = 0.0

    async def pause(self, place: int, error: Exception) -> None:
        """Raises OutageError when it is no use. `place` is that of the failed call in the episode."""
        record, now = self._record, time.monotonic()
        if (self._name, type(error)) not in record.logged:
            record.logged.add((self._name, type(error)))
            log.warning("`%s` met an outage, and is played again. This is logged once.", self._name, exc_info=error)
        if place != self._place:
            self._place, self._streak, self._since = place, 0, now
        self._attempts, self._streak = self._attempts + 1, self._streak + 1
        # Once one episode has waited in vain the next do not, so that the run stops soon and says why.
        is_down = now - self._since >= PATIENCE_SECONDS
        is_down |= now - record.given_up.get(self._name, -math.inf) < PATIENCE_SECONDS
        if (is_down and self._streak >= _LEAST_ATTEMPTS) or self._attempts >= _MOST_ATTEMPTS:
            record.given_up[self._name] = now
            cause = f"{type(error).__name__}: {describe(error)}"
            raise OutageError(f"`{self._name}` failed {self._attempts} times with {cause}") from error
        await _sleep(min(FIRST_PAUSE * 2 ** (self._streak - 1), LONGEST_PAUSE) * _chance.uniform(0.5, 1))

    async def begin_again(self) -> None:
        """The service works. The pause lets a brief outage pass that a cache hides from other calls."""
        self._place = None
        await _sleep(LONGEST_PAUSE / 8)

    def end(self) -> None:
        if self._attempts:
            self._record.given_up.pop(self._name, None)


async def _sleep(seconds: float) -> None:
    while seconds > 0:
        await notice()
        await asyncio.sleep(min(seconds, NOTICE_EVERY_SECONDS))
        seconds -= NOTICE_EVERY_SECONDS
