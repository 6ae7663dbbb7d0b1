"""The instances of an `environment_factory`, which are made once and reset often."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import InputError
from .._game import Record
from .._tools import Tool
from .._worker import MAIN_THREAD, Worker


@dataclass(frozen=True)
class Instance:
    """An instance, and the thread that made it and makes all of its calls."""

    value: Any
    worker: Worker


class Pool:
    """The idle instances of one factory, and what they have in common."""

    def __init__(self, factory: Callable[[], Any], standalone: Sequence[Tool], *, on_main_thread: bool) -> None:
        if not callable(factory):
            raise InputError(
                f"environment_factory must be a class or a function that makes one, but got {factory!r:.80}"
            )
        self._factory, self._on_main_thread = factory, on_main_thread
        # A function's product can be known only by making one. It is kept, since it may hold a server's only session.
        worker = None if on_main_thread else Worker()
        probe = factory() if worker is None else worker.submit(factory).result()
        self._idle: list[tuple[Any, Worker | None]] = [(probe, worker)]
        self.record = Record()
        self.kind: type = type(probe)
        # Read from the class, so that no property is evaluated.
        methods = [name for name, _ in inspect.getmembers(self.kind, inspect.isfunction)]
        if "reset" not in methods:
            raise InputError(f"{self.kind.__name__} needs a `reset` method")
        self.has_reward = "get_reward" in methods
        self.methods = [name for name in methods if name not in ("reset", "get_reward") and not name.startswith("_")]
        self.tools = [*standalone, *(Tool.from_function(getattr(probe, name)) for name in self.methods)]

    async def take(self) -> Instance:
        """An idle instance, or a new one."""
        if self._idle:
            value, idle_worker = self._idle.pop()
            return Instance(value, idle_worker or MAIN_THREAD.get())
        worker = MAIN_THREAD.get() if self._on_main_thread else Worker()
        try:
            return Instance(await worker.call(self._factory), worker)
        except BaseException:
            self._retire(worker)
            raise

    async def give_back(self, instance: Instance, *, sound: bool) -> None:
        """One that failed or was interrupted is in an unknown state, so it is not used again."""
        if sound:
            self._idle.append((instance.value, instance.worker))
        else:
            await instance.worker.drain()
            self._retire(instance.worker)

    def _retire(self, worker: Worker) -> None:
        if not self._on_main_thread:
            worker.stop()
