"""What a scorer reads: the finished episodes of one task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ._turns import Message, Observation, Reply


@dataclass(frozen=True)
class Ending(Observation):
    """The score of an episode whose environment has a scorer."""

    memo: bytes = b""
    """What that scorer needs beyond the transcript. It travels with the episode, so any replica can score it."""


@dataclass(frozen=True)
class Finished:
    """One episode of a group."""

    prompt: list[Message]
    turns: Sequence[tuple[Reply, list[Message]]]
    """Each reply, and what the environment said to it."""
    rewards: Mapping[str, float]
    metrics: Mapping[str, float]
    expected: str
    memo: bytes
