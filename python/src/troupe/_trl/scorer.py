"""Reward functions on top of an environment that is not their own."""

from collections.abc import Sequence
from typing import Any

from .._code import code_version
from .._errors import InputError
from .._fingerprint import digest
from .._group import Finished
from .._turns import Observation
from .rewards import Functions, MainThread, RewardFunction, listed
from .samples import Sample


class Scorer:
    """Adds rewards to the episodes of any environment. A run file names it under `[scorer]`.

    Each function is called as in TRL, on one group. Beside `prompts` and `completions`, it gets a list each of
    `rewards` and `metrics`, which are the environment's by name, of `answer`, and of `scenario`.

    Args:
        reward_funcs: Each returns a reward for each completion.
        reward_weights: One for each function.
        tokenizer: One from transformers, to make `completion_ids` from the text.
        main_thread: "none" lets synchronous functions score several groups at once, on other threads.
        version: Stands for the code in the fingerprint. By default, a hash of the modules that the functions use.

    Raises:
        InputError: An argument is wrong.
    """

    name = "scorer"

    def __init__(
        self,
        reward_funcs: RewardFunction | Sequence[RewardFunction],
        reward_weights: Sequence[float] | None = None,
        *,
        tokenizer: Any = None,
        main_thread: MainThread = "rewards",
        version: str | None = None,
    ) -> None:
        if not (functions := listed(reward_funcs)):
            raise InputError("nothing gives a reward; pass one or more functions")
        self._functions = Functions(functions, reward_weights, tokenizer=tokenizer, main_thread=main_thread)
        self.rewards = tuple(self._functions.names)
        self.opaque = version is None
        self.version = code_version(functions) if version is None else version
        self.fingerprint = digest([self.version, self.rewards, [float(it) for it in self._functions.weights]])

    async def score(self, scenario: str, group: Sequence[Finished]) -> list[Observation]:
        """The rewards and metrics of each episode."""

        def sample(it: Finished) -> Sample:
            columns = {"rewards": it.rewards, "metrics": it.metrics, "answer": it.expected or None}
            has_tools = any(reply.tool_calls for reply, _ in it.turns)
            return Sample(columns | {"scenario": scenario}, it.prompt, it.turns, has_tools)

        return await self._functions.score(list(map(sample, group)))
