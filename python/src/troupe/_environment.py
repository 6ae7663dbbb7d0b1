"""An environment: its tasks, and the class that plays one."""

import abc
import copy
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from math import isfinite
from random import Random
from typing import Any, Literal

from ._code import LABEL, code_version
from ._errors import InputError
from ._fingerprint import Digested, digest, digest_with_tasks, unwrap
from ._group import Finished
from ._identity import normal_digest
from ._turns import Observation, Reply, Rewards, Transcript

Split = Literal["train", "eval"]


@dataclass(frozen=True)
class Scenario:
    """A family of tasks. Each item of `train` and `eval` is one task: a seed from a `range`, or any plain data."""

    name: str
    train: Sequence[Any]
    eval: Sequence[Any] = ()
    """Held out. An item that is also trained on is an error."""
    weight: float | None = None
    """How often to train on it, relative to the others. By default, in proportion to its tasks."""


@dataclass(frozen=True)
class Task:
    """What an episode plays. The same task must always start the same way, so draw only from `rng`."""

    scenario: str
    split: Split
    item: Any
    """The episode's own copy of one of the scenario's items."""

    def rng(self) -> Random:
        """A new generator, whose numbers depend only on the scenario's name and the item."""
        return Random(digest([self.scenario, self.item]))


class Episode(abc.ABC):
    """One play of a task. Each gets an instance of its own.

    Any method may be `async`. The others run on a thread that the episode has to itself. An exception is never
    scored. After an outage, a new instance is given the same task and replies. After any other, the model plays
    again, and the group is dropped and counted if it keeps failing.
    """

    @abc.abstractmethod
    def start(self, task: Task) -> Observation | Awaitable[Observation]:
        """Gives the prompt."""

    def step(self, reply: Reply) -> Observation | Awaitable[Observation]:
        """Answers a reply. By default the first reply ends the episode."""
        return Observation(done=True)

    def score(self, transcript: Transcript) -> Rewards | Observation | Awaitable[Rewards | Observation]:
        """Gives the rewards still due once the episode is done, or a limit has ended it.

        Return an `Observation` to give metrics too.
        """
        return {}

    def random(self, transcript: Transcript, rng: Random) -> str | Reply | Awaitable[str | Reply] | None:
        """The random policy's next reply. None leaves it to be drawn from the reply's form or the tools."""
        return None

    def heuristic(self, transcript: Transcript, rng: Random) -> str | Reply | Awaitable[str | Reply]:
        """The next reply of a sensible rule that sees only what the model sees. Optional."""
        raise NotImplementedError

    def close(self) -> Awaitable[None] | None:
        """Releases what the episode holds, however it ended, and even if `start` raised."""
        return None


class Environment:
    """What `serve` serves.

    Args:
        episode: A subclass of `Episode`, or a `functools.partial` of one that gives it its arguments.
        scenarios: The tasks, easiest scenario first.
        rewards: The name of every reward that an episode can earn.
        name: For logs. By default, the class's.
        choices: Every valid reply, if there is a fixed list of them.
        max_episodes: How many episodes may be open at once. The others wait.
        version: Stands for the code in the fingerprint. By default, a hash of the modules that the class uses.
    """

    def __init__(
        self,
        episode: Callable[[], Episode],
        *,
        scenarios: Sequence[Scenario],
        rewards: Sequence[str],
        name: str | None = None,
        choices: Sequence[str] = (),
        max_episodes: int | None = None,
        version: str | None = None,
    ) -> None:
        kind = unwrap(episode)
        if not (isinstance(kind, type) and issubclass(kind, Episode)):
            raise InputError(f"expected a subclass of troupe.Episode or a partial of one, but got {episode!r:.80}")
        if kind.__abstractmethods__:
            raise InputError(f"{kind.__name__} must define {', '.join(sorted(kind.__abstractmethods__))}")
        _check_names("rewards", rewards)
        _check_names("scenarios", [scenario.name for scenario in scenarios])
        self.episode, self.episode_class = episode, kind
        self.rewards, self.choices = tuple(rewards), tuple(choices)
        self.name = name or kind.__name__
        self.version = code_version([episode]) if version is None else version
        # Data files and services are beyond a hash's sight. Whoever gives a version answers for them.
        self._offer(scenarios, max_episodes, opaque=version is None)

    def _offer(self, scenarios: Sequence[Scenario], max_episodes: int | None, *, opaque: bool) -> None:
        if max_episodes is not None and max_episodes < 1:
            raise InputError(f"max_episodes is {max_episodes}, and must be at least 1")
        self.scenarios, self.max_episodes, self.opaque = tuple(scenarios), max_episodes, opaque
        self.scorer: Callable[[Task, Sequence[Finished]], Awaitable[list[Observation]]] | None = None
        """Gives the rewards that wait for a whole group."""
        tasks = [_checked_tasks(scenario) for scenario in scenarios]
        label = LABEL if str(self.version).startswith(LABEL) else ""
        self.fingerprint = label + digest_with_tasks([self.name, self.version, self.rewards, self.choices, tasks])

    def defines(self, method: str) -> bool:
        """Whether the episode's class overrides `method`."""
        return getattr(self.episode_class, method) is not getattr(Episode, method)

    def task(self, scenario: str, split: Split, seed: int) -> Task:
        """The task with this place in a scenario's split. Raises LookupError if there is none."""
        found = next((it for it in self.scenarios if it.name == scenario), None)
        if found is None:
            raise LookupError(f"the scenarios are {', '.join(it.name for it in self.scenarios)}, not `{scenario}`")
        items = found.train if split == "train" else found.eval
        if not 0 <= seed < len(items):
            raise LookupError(f"seed {seed} is beyond the {len(items)} tasks of the {split} split")
        return Task(scenario, split, copy.deepcopy(items[seed]))


def _check_names(what: str, names: Sequence[str]) -> None:
    listed = not isinstance(names, str) and all(isinstance(name, str) and name for name in names)
    if not listed or not names or len(set(names)) < len(names):
        raise InputError(f"the {what} must be a list of one or more distinct names, but got {names!r:.200}")


def _checked_tasks(scenario: Scenario) -> object:
    """What the fingerprint covers of a scenario, once its splits are known to share nothing."""
    train, held_out, where = scenario.train, scenario.eval, f"the scenario `{scenario.name}`"
    if any(isinstance(it, str | dict) or not hasattr(it, "__getitem__") for it in (train, held_out)):
        raise InputError(f"{where} needs lists or ranges for `train` and `eval`, such as range(1000)")
    if scenario.weight is not None and not (isfinite(scenario.weight) and scenario.weight >= 0):
        raise InputError(f"{where} has the weight {scenario.weight}, which must be 0 or more")
    # A range may be too long to walk.
    keys = [it if isinstance(it, range | Digested) else [digest(item) for item in it] for it in (train, held_out)]
    if isinstance(train, Digested) and isinstance(held_out, Digested) and train.is_apart_from(held_out):
        return [scenario.name, scenario.weight, keys]
    if isinstance(train, range):
        shared = (item for item in held_out if isinstance(item, int) and item in train)
    else:
        trained = set(map(normal_digest, train)) if len(held_out) else set()
        shared = (item for item in held_out if normal_digest(item) in trained)
    for item in shared:
        raise InputError(f"{where} has the item {item!r:.80} in both `train` and `eval`")
    return [scenario.name, scenario.weight, keys]
