"""An agent that is an `async` function. Its client hosts the endpoint, and decides what its death means."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from typing import Any

from ._code import code_version
from ._environment import Environment, Scenario, Task
from ._errors import InputError
from ._secrets import hide
from ._trl import tasks
from ._trl.sources import Data, Reading
from ._turns import Observation, Rewards
from ._worker import is_async

_PLAIN = "reward"
# The learner keeps the first 2,000 characters of a failure.
_LAST_WORDS = 1500


@dataclass(frozen=True)
class Endpoint:
    """How one episode's agent reaches the model. The key dies with the episode."""

    openai_base_url: str
    anthropic_base_url: str
    api_key: str = field(repr=False)


AgentFunction = Callable[[dict[str, Any], Endpoint], Awaitable[float | Rewards | None]]


class Agent(Environment):
    """What `from_agent` makes."""

    def __init__(
        self,
        function: AgentFunction,
        scenarios: Sequence[Scenario],
        rewards: Sequence[str] | None,
        crash_reward: float | None,
        max_episodes: int | None,
        version: str | None,
    ) -> None:
        self.function, self.crash_reward, self._declared = function, crash_reward, rewards
        self.name, self.choices = "agent", ()
        self.rewards = (_PLAIN,) if rewards is None else tuple(rewards)
        self.version = code_version([function], crash_reward) if version is None else version
        self._offer(scenarios, max_episodes, opaque=version is None)

    def defines(self, method: str) -> bool:
        """It has no class of episodes."""
        return False

    async def run(self, task: Task, endpoint: Endpoint) -> Observation | str:
        """What the function earned, or how it died."""
        try:
            earned = await self.function(task.item, endpoint)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (current := asyncio.current_task()) and current.cancelling():
                raise
            own = f'File "{Path(__file__).parent}'
            parts = (part for part in traceback.format_exception(error) if not part.lstrip().startswith(own))
            return f"raised an error\n{hide(''.join(parts)).rstrip()[-_LAST_WORDS:]}"
        if not self.rewards:
            return Observation(done=True)
        if not isinstance(earned, Mapping):
            earned = {self.rewards[0] if len(self.rewards) == 1 else _PLAIN: earned}
        given = {name: value for name, value in earned.items() if value is not None}
        if self._declared is not None and (unknown := [name for name in given if name not in self._declared]):
            raise InputError(f"the agent returned the reward `{unknown[0]}`, which is not among `rewards`")
        if not all(isinstance(name, str) and _is_number(value) for name, value in given.items()):
            return f"ended with no reward, as it returned {hide(repr(given.get(_PLAIN, given))):.200}"
        return Observation(rewards=given, done=True)


def _is_number(value: Any) -> bool:
    return not isinstance(value, str | bytes) and hasattr(value, "__float__") and isfinite(value)


def from_agent(
    agent: AgentFunction,
    *,
    train_dataset: Data,
    eval_dataset: Data | Mapping[str, Data] | None = None,
    eval_fraction: float = 0.2,
    subset: str | None = None,
    split: str | None = None,
    eval_split: str | None = None,
    revision: str | None = None,
    encoding: str = "utf-8",
    rewards: Sequence[str] | None = None,
    crash_reward: float | None = None,
    max_episodes: int | None = None,
    version: str | None = None,
) -> Environment:
    """An environment that runs `await agent(row, endpoint)` for each episode, and trains on the calls that it makes.

    Args:
        agent: It calls the model at `endpoint`, and returns a number or rewards by name. All episodes share one event
            loop, so it must not block.
        train_dataset: A `datasets.Dataset`, a list of dicts, a file, a glob, or a dataset's folder or name on the Hub.
        eval_dataset: Held-out rows, or several sets of them by name. Training rows that are among them are left out.
        eval_fraction: The share of `train_dataset` to hold out when there is no `eval_dataset`.
        subset: Which subset of a `train_dataset` that is given by its name.
        split: Which of its splits. By default, "train".
        eval_split: Its held-out split, or that of `eval_dataset`.
        revision: Its branch, tag or commit.
        encoding: That of a file which has no byte-order mark.
        rewards: The names of the rewards that it returns, which `env.reward_weights` needs. By default, any.
        crash_reward: What an episode earns if the model's replies make it raise. By default it ranks last.
        max_episodes: How many may run at once. The others wait.
        version: Stands for the code in the fingerprint. By default, a hash of the modules that `agent` uses.

    Raises:
        InputError: A row or an argument is wrong.
    """
    if not callable(agent) or not is_async(agent):
        raise InputError(f"expected `async def agent(row, endpoint)`, but got {agent!r:.80}")
    if crash_reward is not None and not _is_number(crash_reward):
        raise InputError(f"crash_reward is {crash_reward!r:.80}, and must be a finite number")
    if isinstance(rewards, str):
        raise InputError(f"rewards must be a list of names, such as [{rewards!r}]")
    reading = Reading(subset, split, eval_split, revision, encoding=encoding)
    scenarios = tasks.scenarios(train_dataset, eval_dataset, eval_fraction, [None], reading, are_prompts=False)
    return Agent(agent, scenarios, rewards, crash_reward, max_episodes, version)
