"""The limit on open episodes, and telling a client that its episode is waiting."""

import asyncio
import heapq
import itertools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

NOTICE_EVERY_SECONDS = 1.0
NOTIFY: ContextVar[Callable[[], Awaitable[None]] | None] = ContextVar("notify", default=None)
"""How `notice` reaches the client of the episode that the current task plays."""


async def notice() -> None:
    """Says that the episode is waiting its turn, so that its client does not time out."""
    if notify := NOTIFY.get():
        await notify()


class Seats:
    """Admits at most `count` episodes at once: the lowest rank first, and then the first to ask."""

    def __init__(self, count: int | None) -> None:
        self._free = float("inf") if count is None else count
        self._queue: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    def request(self, rank: int) -> asyncio.Future[None]:
        """A ticket, which is done once it has a seat. Every ticket must be given to `release`."""
        ticket = asyncio.get_running_loop().create_future()
        heapq.heappush(self._queue, (rank, next(self._arrivals), ticket))
        self._admit()
        return ticket

    def release(self, ticket: asyncio.Future[None]) -> None:
        """Gives up a seat, or a place in the queue."""
        if not ticket.cancel() and not ticket.cancelled():
            self._free += 1
            self._admit()

    def _admit(self) -> None:
        while self._free and self._queue:
            *_, ticket = heapq.heappop(self._queue)
            if not ticket.cancelled():
                self._free -= 1
                ticket.set_result(None)
