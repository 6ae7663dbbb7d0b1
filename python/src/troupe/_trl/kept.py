"""Episodes that have ended, and keep their instances for the reward functions until their group is whole."""

import uuid
from typing import Generic, TypeVar

T = TypeVar("T")

# Far more than wait at once on a lone server. Beside others, most are never asked for.
_LEAST, _PER_OPEN_EPISODE = 64, 4


class Kept(Generic[T]):
    """By a token that travels with the episode."""

    def __init__(self) -> None:
        self._kept: dict[str, T] = {}
        self._open = self._most_open = 0

    def count_open(self, change: int) -> None:
        """Notes that an episode has begun, or closed."""
        self._open += change
        self._most_open = max(self._most_open, self._open)

    def keep(self, episode: T) -> tuple[str, T | None]:
        """Its token, and the oldest if that has to make room."""
        self._kept[token := uuid.uuid4().hex] = episode
        is_full = len(self._kept) > _LEAST + _PER_OPEN_EPISODE * self._most_open
        return token, self._kept.pop(next(iter(self._kept))) if is_full else None

    def claim(self, token: str) -> T | None:
        """None if another server played it, or it has been claimed or has made room."""
        return self._kept.pop(token, None)
