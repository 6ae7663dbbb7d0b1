"""Calls reward functions as TRL does, on a batch of one group."""

import asyncio
import contextlib
import copy
import inspect
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, get_args

from .._errors import InputError, log
from .._fingerprint import unwrap
from .._game import Game, Move, OutageError, Record
from .._turns import Observation
from .._wire.convert import number
from .._worker import MAIN_THREAD, Worker, is_async
from . import thoughts
from .mentions import mentions
from .samples import Sample
from .unavailable import Unavailable, UnavailableError

RewardFunction = Callable[..., Any]
MainThread = Literal["rewards", "all", "none"]

_Logged = defaultdict[str, list[float]]
_ENVIRONMENTS = re.compile(r"\Aenvironments\Z")
_ALONE = "This group has one episode, as in an evaluation, `check` and `play`. A reward that needs more can be None."


class Functions:
    """The reward functions of a run."""

    def __init__(
        self,
        functions: Sequence[RewardFunction],
        weights: Sequence[float] | None,
        *,
        tokenizer: Any,
        main_thread: MainThread,
        trainer_state: object | None = None,
    ) -> None:
        self.weights = [1.0] * len(functions) if weights is None else weights
        if len(self.weights) != len(functions) or not all(map(math.isfinite, self.weights)):
            raise InputError(f"reward_weights must be {len(functions)} finite numbers, one for each reward function")
        if main_thread not in get_args(MainThread):
            raise InputError(f"main_thread is {main_thread!r}, and must be one of {get_args(MainThread)}")
        if tokenizer is not None and not (hasattr(tokenizer, "encode") and hasattr(tokenizer, "eos_token_id")):
            raise InputError("tokenizer must be one of transformers, such as AutoTokenizer.from_pretrained(NAME)")
        self.names = distinct(map(name_of, functions))
        self._functions = dict(zip(self.names, functions, strict=True))
        self._tokenizer, self._trainer_state, self._main_thread = tokenizer, trainer_state, main_thread
        self._record = Record()
        self._tagged = [name for name, it in self._functions.items() if thoughts.names_tags(it)]
        self.readers = [name for name, it in self._functions.items() if mentions(it, _ENVIRONMENTS, "environments")]
        """Those that read `environments`."""
        for name in self._tagged:
            log.info("`%s` names the tags of a thought, so its completions keep their thoughts", name)

    async def score_alone(self, sample: Sample, own: Worker) -> tuple[dict[str, float | None], dict[str, float]]:
        """The values and metrics of the functions that read `environments`, while the instance is the episode's."""
        logged, worker = _Logged(list), self._worker(own)
        names = self.readers if sample.environment is not None else []
        values = {name: (await self._call(name, [sample], worker, logged))[0] for name in names}
        return values, _means(logged)

    async def score(self, group: Sequence[Sample]) -> list[Observation]:
        """The weighted rewards, with whatever the functions logged as metrics."""
        logged, own = _Logged(list), Worker()

        async def call(name: str) -> list[float | None]:
            if name in group[0].alone:
                return [it.alone[name] for it in group]
            return await self._call(name, group, self._worker(own), logged)

        # As in TRL: the synchronous ones in order, and then the others together.
        later = [name for name, function in self._functions.items() if is_async(function)]
        try:
            outputs = {name: await call(name) for name in self.names if name not in later}
            outputs |= zip(later, await asyncio.gather(*map(call, later)), strict=True)
        finally:
            own.stop()
        return [self._weigh([outputs[name][at] for name in self.names], _means(logged)) for at in range(len(group))]

    def _worker(self, own: Worker) -> Worker:
        return own if self._main_thread == "none" else MAIN_THREAD.get()

    def _weigh(self, values: Sequence[float | None], metrics: dict[str, float]) -> Observation:
        rewards = {}
        for name, weight, value in zip(self.names, self.weights, values, strict=True):
            if value is not None:
                rewards[name] = weight * value
                metrics |= {} if weight == 1 else {f"{name}/unweighted": value}
        return Observation(rewards=rewards, metrics=metrics)

    async def _call(self, name: str, batch: Sequence[Sample], worker: Worker, logged: _Logged) -> list[float | None]:
        try:
            output = await self._output(name, batch, worker, logged)
        except Exception as error:
            if len(batch) > 1 or isinstance(error, OutageError):
                raise
            # TRL never gives a batch of one. A greedy evaluation there has equal completions.
            with contextlib.suppress(Exception):
                return _rewards(await self._output(name, [*batch, *batch], worker, logged), name, 2)[:1]
            error.add_note(_ALONE)
            raise
        return _rewards(output, name, len(batch))

    async def _output(self, name: str, batch: Sequence[Sample], worker: Worker, logged: _Logged) -> Any:
        uses: list[UnavailableError] = []
        # On a worker, since tokenizing a group would hold up the server.
        ids = None if self._tokenizer is None else await worker.call(lambda: [it.ids(self._tokenizer) for it in batch])

        async def perform(_: Move) -> tuple[Any, list[tuple[str, Any]]]:
            figures: list[tuple[str, Any]] = []
            arguments = self._arguments(name, batch, ids, uses)
            arguments |= {"log_extra": _log_extra, "log_metric": lambda name, value: figures.append((name, value))}
            return await worker.call(self._functions[name], **arguments), figures

        output, figures = (await Game(self._record, perform).act(Move(name))).value
        if uses:
            raise uses[0]
        for metric, value in figures:
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                logged[metric] += filter(math.isfinite, [float(value)])
        return output

    def _arguments(
        self, name: str, batch: Sequence[Sample], ids: list[list[int]] | None, uses: list[UnavailableError]
    ) -> dict[str, Any]:
        columns = [it for it in batch[0].columns if it not in ("prompt", "completion", "completion_ids")]
        arguments: dict[str, Any] = {column: [it.columns[column] for it in batch] for column in columns}
        arguments["prompts"] = [it.prompt for it in batch]
        arguments["completions"] = [it.completion(tagged=name in self._tagged) for it in batch]
        if _takes(self._functions[name], "replies"):
            arguments.setdefault("replies", [[reply for reply, _ in it.turns] for it in batch])
        if ids is not None:
            arguments["completion_ids"] = ids
        # A function may change what it is given. Each item is copied apart, since a group's are often one object.
        arguments = {key: list(map(copy.deepcopy, values)) for key, values in arguments.items()}
        arguments.setdefault("completion_ids", [Unavailable("completion_ids", uses)] * len(batch))
        state = self._trainer_state
        arguments["trainer_state"] = Unavailable("trainer_state", uses) if state is None else state
        if batch[0].environment is not None:
            absent = Unavailable("environments", uses)
            arguments["environments"] = [it.environment if name in self.readers else absent for it in batch]
        return arguments


def listed(given: RewardFunction | Sequence[RewardFunction] | None) -> list[RewardFunction]:
    """TRL takes one function, or several."""
    functions: Any = [] if given is None else given
    return list(functions) if isinstance(functions, list | tuple) else [functions]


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


def _means(logged: _Logged) -> dict[str, float]:
    return {name: statistics.fmean(figures) for name, figures in logged.items() if figures}
