"""Handles signals, and keeps the server out of the processes that users' code forks from it."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

STOPS = (signal.SIGTERM, signal.SIGINT)
_replaced: dict[signal.Signals, Any] = {}
_forking = threading.local()


@contextlib.contextmanager
def handling(handlers: Mapping[signal.Signals, Callable[[int, FrameType | None], None]]) -> Iterator[None]:
    """Gives each signal to its handler meanwhile. Only for the main thread."""
    _replaced.update({number: signal.signal(number, handler) for number, handler in handlers.items()})
    try:
        yield
    finally:
        _restore()


def _restore() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


def _hold() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    _restore()
    _release()


# Rewards run programs with `multiprocessing`, and end them with SIGTERM, which a child must not catch. One that
# is sent at once is held until the child has its own handlers back.
os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_in_child)
# gRPC would start its threads again in each child, which crashes some, and a reward would blame the model's program.
# It reads this when the first channel or server is made.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
