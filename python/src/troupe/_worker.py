"""Runs users' code so that it cannot block the server."""

import asyncio
import functools
import inspect
import queue
import signal
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from types import FrameType
from typing import Any

from ._errors import log
from ._fingerprint import unwrap
from ._seats import NOTICE_EVERY_SECONDS, notice

_LONG_WAIT_SECONDS = 15
# How long a call whose client has left may keep others from the main thread.
_GRACE_SECONDS = 5
INTERRUPT = signal.SIGURG
"""A process that has no handler for it ignores it."""


def is_async(function: Callable[..., Any]) -> bool:
    """Whether `function` is `async`, be it a function, a partial or an object that can be called."""
    function = unwrap(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Worker:
    """Makes synchronous calls in order on one thread, since objects such as SQLite's connections must stay on one.

    Unlike an executor's, the thread does not keep the process from exiting while a call hangs.
    """

    def __init__(self, *, own_thread: bool = True) -> None:
        """Without its own thread, which starts when first needed, a worker waits for one to call `run`."""
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any], float] | None] = queue.SimpleQueue()
        self._needs_thread = own_thread
        self._shared = self._watch_waits = not own_thread
        self._running: Future[Any] | None = None
        self._abandoned: tuple[Future[Any], float] | None = None
        self.busy = False

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Gives the function's result. One that is `async` runs on the event loop instead."""
        job = functools.partial(function, *args, **kwargs)
        try:
            result = job() if is_async(function) else await self._result(job)
            return await result if inspect.isawaitable(result) else result
        except (SystemExit, KeyboardInterrupt) as error:
            raise _Escaped(error) from error

    async def drain(self) -> None:
        """Waits for any call that was abandoned while it ran."""
        if not self._needs_thread:
            await asyncio.wrap_future(self.submit(lambda: None))

    def run(self) -> None:
        """Makes the calls on this thread, until `stop`."""
        while (item := self._jobs.get()) is not None:
            self._run_one(*item)
            del item  # Or an idle thread would keep the last call's objects alive.

    def stop(self) -> None:
        """Lets the thread go, after the calls so far."""
        self._jobs.put(None)

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        """Queues a synchronous call."""
        if self._needs_thread:
            threading.Thread(target=self.run, name="troupe-episode", daemon=True).start()
            self._needs_thread = False
        future: Future[Any] = Future()
        self._jobs.put((future, job, time.monotonic()))
        return future

    def on_interrupt(self, _number: int, frame: FrameType | None) -> None:
        """Breaks into a call that nobody waits for, so that a reply which hangs it costs no other episode."""
        if self._is_stuck():
            where = "".join(traceback.format_stack(frame, limit=4))
            log.warning("a call outlasted its episode, and is interrupted to free the main thread, at\n%s", where)
            raise _Abandoned

    def _is_stuck(self) -> bool:
        future, since = self._abandoned or (None, 0.0)
        return future is not None and future is self._running and time.monotonic() - since > _GRACE_SECONDS

    async def _result(self, job: Callable[[], Any]) -> Any:
        """Time in the queue does not count against the episode's time-out, but behind a call that cannot be ended."""
        future = self.submit(job)
        result = asyncio.wrap_future(future)
        try:
            while not (await asyncio.wait([result], timeout=NOTICE_EVERY_SECONDS))[0]:
                if self._is_stuck() and self._shared:
                    signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)
                elif self._shared and not future.running():
                    await notice()
            return result.result()
        finally:
            if future.running():
                self._abandoned = future, time.monotonic()
            result.cancel()

    def _run_one(self, future: Future[Any], job: Callable[[], Any], queued: float) -> None:
        if self._watch_waits and (waited := time.monotonic() - queued) > _LONG_WAIT_SECONDS:
            self._watch_waits = False
            log.warning(
                "a call waited %.0f seconds for the main thread, where reward functions run one at a time. Start "
                'more servers or, if the code is thread-safe, pass main_thread="none".',
                waited,
            )
        self.busy = True
        try:
            if future.set_running_or_notify_cancel():
                try:
                    self._running = future
                    value = job()
                finally:
                    self._running = None
                future.set_result(value)
        except BaseException as error:
            # The others would stop the event loop, or be refused by its futures, rather than fail one episode.
            ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if ordinary else _Escaped(error))
        finally:
            self.busy = False


class _Abandoned(BaseException):
    """Passes the `except Exception` of the call that it ends."""


class _Escaped(RuntimeError):
    def __init__(self, cause: BaseException) -> None:
        super().__init__(f"the environment raised {cause!r}")
        self.__cause__ = cause


MAIN_THREAD: ContextVar[Worker] = ContextVar("main_thread")
"""The thread that called `serve`, which is the only one where signals such as alarms work."""
