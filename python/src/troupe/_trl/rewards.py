"""Calls reward functions as TRL does, on a batch of one episode."""

import asyncio
import contextlib
import copy
import inspect
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import InputError, log
from .._fingerprint import digest, unwrap
from .._game import Game, Move, Record
from .._turns import Observation, Reply
from .._wire.convert import number
from .._worker import Worker, is_async
from . import thoughts
from .rows import Row
from .unavailable import Unavailable, UnavailableError

RewardFunction = Callable[..., Any]

# How many pairs of episodes each function is tried on, and how many tasks wait for the second of a pair.
_PAIRS = 3
_REMEMBERED_TASKS = 256


@dataclass(frozen=True)
class Sample:
    """One finished episode, in TRL's terms."""

    row: Row
    prompt: Any
    completion: Any
    tagged: Any
    """The completion for a function that names the tags of a thought."""
    replies: Sequence[Reply]
    ids: list[int] | None
    environment: object | None


class Scorer:
    """The reward functions of a run."""

    def __init__(
        self,
        functions: Sequence[RewardFunction],
        weights: Sequence[float] | None,
        names: Sequence[str],
        *,
        trainer_state: object | None,
        check_batches: bool,
    ) -> None:
        weights = [1.0] * len(functions) if weights is None else weights
        if len(weights) != len(functions) or not all(map(math.isfinite, weights)):
            raise InputError(f"reward_weights must be {len(functions)} finite numbers, one for each reward function")
        self._functions, self.weights, self._names = functions, weights, names
        self._trainer_state, self._record = trainer_state, Record()
        self._names_tags = [thoughts.names_tags(function) for function in functions]
        self._takes_replies = [_takes(function, "replies") for function in functions]
        for name in (name for name, names_tags in zip(names, self._names_tags, strict=True) if names_tags):
            log.info("`%s` names the tags of a thought, so its completions keep their thoughts", name)
        self._pairs_left = _PAIRS if check_batches else 0
        self._scored: dict[str, tuple[Sample, list[float | None]]] = {}
        self._suspects: set[str] = set()

    async def score(self, sample: Sample, worker: Worker) -> Observation:
        """The weighted rewards, with whatever the functions logged as metrics."""
        logged: defaultdict[str, list[float]] = defaultdict(list)
        values = [rewards[0] for rewards in await self._call_all([sample], worker, logged)]
        metrics = {name: statistics.fmean(figures) for name, figures in logged.items() if figures}
        rewards = {}
        for name, weight, value in zip(self._names, self.weights, values, strict=True):
            if value is not None:
                rewards[name] = weight * value
                metrics |= {} if weight == 1 else {f"{name}/unweighted": value}
        # An environment's instance has moved on by the time that a second episode ends.
        if self._pairs_left and sample.environment is None:
            await self._check_pair(sample, values, worker)
        return Observation(rewards=rewards, metrics=metrics)

    async def _call_all(
        self, batch: Sequence[Sample], worker: Worker, logged: defaultdict[str, list[float]]
    ) -> list[list[float | None]]:
        uses: list[UnavailableError] = []

        async def call(at: int) -> Any:
            async def perform(_: Move) -> tuple[Any, list[tuple[str, Any]]]:
                figures: list[tuple[str, Any]] = []
                arguments = self._arguments(batch, at, uses)
                arguments |= {"log_extra": _log_extra, "log_metric": lambda name, value: figures.append((name, value))}
                output = await worker.call(self._functions[at], **arguments)
                return output, figures

            output, figures = (await Game(self._record, perform).act(Move(self._names[at]))).value
            for name, value in figures:
                with contextlib.suppress(TypeError, ValueError, OverflowError):
                    logged[name] += filter(math.isfinite, [float(value)])
            return output

        # As in TRL: the synchronous ones in order, and then the others together.
        later = [at for at, function in enumerate(self._functions) if is_async(function)]
        outputs = {at: await call(at) for at in range(len(self._functions)) if at not in later}
        outputs |= zip(later, await asyncio.gather(*map(call, later)), strict=True)
        if uses:
            raise uses[0]
        return [_rewards(outputs[at], name, len(batch)) for at, name in enumerate(self._names)]

    def _arguments(self, batch: Sequence[Sample], at: int, uses: list[UnavailableError]) -> dict[str, Any]:
        columns = [name for name in batch[0].row if name not in ("prompt", "completion", "completion_ids")]
        arguments: dict[str, Any] = {name: [sample.row[name] for sample in batch] for name in columns}
        arguments["prompts"] = [it.prompt for it in batch]
        arguments["completions"] = [it.tagged if self._names_tags[at] else it.completion for it in batch]
        if self._takes_replies[at]:
            arguments.setdefault("replies", [it.replies for it in batch])
        # A function may change what it is given, and a sample may be scored again.
        arguments = copy.deepcopy(arguments)
        arguments["completion_ids"] = [
            Unavailable("completion_ids", uses) if it.ids is None else list(it.ids) for it in batch
        ]
        state = self._trainer_state
        arguments["trainer_state"] = Unavailable("trainer_state", uses) if state is None else state
        if batch[0].environment is not None:
            arguments["environments"] = [sample.environment for sample in batch]
        return arguments

    async def _check_pair(self, sample: Sample, values: list[float | None], worker: Worker) -> None:
        """Warns of a function that ranks or normalizes within its batch, which a batch of one makes meaningless."""
        task = digest(sample.row)
        if task not in self._scored and len(self._scored) >= _REMEMBERED_TASKS:
            self._scored.clear()
        other, others = self._scored.setdefault(task, (sample, values))
        if other.completion == sample.completion:
            return
        del self._scored[task]
        self._pairs_left -= 1
        try:
            together = await self._call_all([other, sample], worker, defaultdict(list))
        except Exception as error:
            log.warning("could not check the reward functions on a batch of two: %r", error)
            return
        for name, paired, *alone in zip(self._names, together, others, values, strict=True):
            if name not in self._suspects and not all(map(_close, paired, alone)):
                self._suspects.add(name)
                log.warning(
                    "`%s` gave two completions %s one at a time, and %s together. Troupe scores one at a time, so a "
                    "function that compares completions does not mean what it does in TRL: return each one's own "
                    "score. If the function is only noisy, pass check_batches=False.",
                    *(name, alone, paired),
                )


def name_of(function: RewardFunction) -> str:
    """The name that TRL logs a function under."""
    if not callable(function) or hasattr(function, "state_dict"):
        kind = function if isinstance(function, str) else type(function).__name__
        raise InputError(f"`{kind}` is not a reward function; to use a reward model, call it from one")
    function = unwrap(function)
    return str(getattr(function, "__name__", type(function).__name__))


def distinct(names: Iterable[str]) -> list[str]:
    """Numbers the repeats, such as two partials of one function, so that neither hides the other."""
    given: list[str] = []
    for name in names:
        candidate, copies = name, 1
        while candidate in given:
            copies += 1
            candidate = f"{name}_{copies}"
        given.append(candidate)
    return given


def _takes(function: RewardFunction, name: str) -> bool:
    try:
        parameter = inspect.signature(function).parameters.get(name)
    except ValueError:
        return False
    return parameter is not None and parameter.default is parameter.empty


def _log_extra(column: str, values: Iterable[Any]) -> None:
    log.debug("%s: %r", column, values)


def _rewards(output: Any, name: str, count: int) -> list[float | None]:
    rewards = list(output) if isinstance(output, Iterable) and not isinstance(output, str | dict) else None
    if rewards is None or len(rewards) != count:
        raise ValueError(
            f"`{name}` must return a list of {count}, a reward for each completion, but gave {output!r:.80}"
        )
    return [number(reward, f"the reward from `{name}`") for reward in rewards]


def _close(one: float | None, other: float | None) -> bool:
    return one is other if one is None or other is None else math.isclose(one, other, rel_tol=1e-3, abs_tol=1e-6)
