"""The server's life: listening, health, signals and shutdown.

gRPC runs on a thread of its own, which leaves the main thread free for code that works nowhere else.
"""

import asyncio
import contextlib
import logging
import signal
import threading
from concurrent.futures import Future
from types import FrameType

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from . import _process
from ._environment import Environment
from ._errors import InputError, log
from ._follow import Learner
from ._score_service import ScoreService
from ._security import StrPath, Tls, Token, check_address
from ._service import Service
from ._trl.scorer import Scorer
from ._wire import ENVIRONMENT_SERVICE, SCORER_SERVICE
from ._worker import INTERRUPT, Worker

DEFAULT_BIND = "127.0.0.1:50052"
# At shutdown, open episodes get this long to end, and as long again to close.
_DRAIN_SECONDS = 3
_OPTIONS = (
    ("grpc.max_receive_message_length", 64 << 20),
    # By default a second server would share the port, and silently get half of the episodes.
    ("grpc.so_reuseport", 0),
    # Actors ping every 10 seconds while the model generates, for which gRPC would hang up on them.
    ("grpc.http2.max_ping_strikes", 0),
    # The episodes of an actor that vanishes must be closed.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A fleet opens thousands of episodes at once.
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
)


def serve(
    environment: Environment | Scorer,
    bind: str = DEFAULT_BIND,
    *,
    learner: str | None = None,
    token: str | None = None,
    tls_cert: StrPath | None = None,
    tls_key: StrPath | None = None,
    tls_ca: StrPath | None = None,
    insecure: bool = False,
) -> None:
    """Serves `environment` until SIGTERM or SIGINT, or until the learner's run ends.

    Args:
        environment: From `Environment` or `from_trl`, or a `Scorer`.
        bind: Where to listen. Port 0 picks a free one, which the log names.
        learner: The URL of a learner, which may start later. Returns when its run ends.
        token: What clients must send as a bearer token. By default, the variable `TROUPE_TOKEN`.
        tls_cert: This server's certificate chain, in PEM.
        tls_key: Its key.
        tls_ca: The authority that must have signed every client's certificate, and the learner's.
        insecure: Allows an address beyond loopback with neither a token nor client certificates.

    Raises:
        InputError: An argument is wrong.
        OSError: The address is taken.
    """
    show_log()
    secret, tls = Token(token), Tls(tls_cert, tls_key, tls_ca)
    check_address(bind, may_be_open=bool(insecure or secret or tls_ca))
    server = Server(environment, bind, secret, tls, None if learner is None else Learner(learner, secret, tls))
    server.run_with_signals()


def show_log() -> None:
    """Sends the package's log to standard error, unless the program has set up logging itself."""
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)


class _Interrupted(BaseException):
    """Breaks into a call that is still holding the main thread when the server has stopped."""


class Server:
    """One run of a server."""

    def __init__(
        self, environment: Environment | Scorer, bind: str, token: Token, tls: Tls, learner: Learner | None
    ) -> None:
        if not isinstance(environment, Environment | Scorer):
            raise InputError(f"expected a troupe.Environment or a troupe.Scorer, but got {environment!r:.80}")
        self._environment, self._bind, self._token, self._tls, self._learner = environment, bind, token, tls, learner
        self.main_thread = Worker(own_thread=False)
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._ended: Future[None] = Future()
        self.url: Future[str] = Future()
        """Set once the server listens."""

    def run_with_signals(self) -> None:
        """Serves until stopped, which on the main thread a signal does."""
        if threading.current_thread() is not threading.main_thread():
            return self.run()
        with _process.handling(
            dict.fromkeys(_process.STOPS, self.on_signal) | {INTERRUPT: self.main_thread.on_interrupt}
        ):
            self.run(interrupt=True)

    def run(self, *, interrupt: bool = False) -> None:
        """Serves until stopped. `interrupt` says that this is the main thread, and `on_signal` handles SIGTERM."""
        thread = threading.Thread(target=self._run_loop, args=[interrupt], name="troupe-server", daemon=True)
        with contextlib.suppress(_Interrupted):
            thread.start()
            self.main_thread.run()
        thread.join()
        self._ended.result()

    def stop(self) -> None:
        """Begins the shutdown, from any thread."""
        with contextlib.suppress(RuntimeError):  # The loop has closed already.
            self._loop.call_soon_threadsafe(self._stopping.set)

    def on_signal(self, _number: int, _frame: FrameType | None) -> None:
        """Interrupts only when no client is left, since a bare `except` could turn that into a reward."""
        if self._ended.done() and self.main_thread.busy:
            raise _Interrupted
        self.stop()

    def _run_loop(self, interrupt: bool) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
            self._ended.set_result(None)
        except BaseException as error:
            self._ended.set_exception(error)
        self.main_thread.stop()
        if interrupt and self.main_thread.busy:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    async def _serve(self) -> None:
        it, access = self._environment, (self._token, self.main_thread)
        episodes = Service(it, *access) if isinstance(it, Environment) else None
        scoring = ScoreService(it, *access) if isinstance(it, Scorer) or it.scorer else None
        services = {ENVIRONMENT_SERVICE: episodes, SCORER_SERVICE: scoring}
        handlers = {name: service.handler() for name, service in services.items() if service}
        server = grpc.aio.server(handlers=list(handlers.values()), options=_OPTIONS)
        # It needs no token, as probes send none.
        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        for name in handlers:
            await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
        url = self._listen(server)
        await server.start()
        self._announce(url)
        try:
            await self._until_stopped()
        finally:
            await checks.enter_graceful_shutdown()
            await server.stop(_DRAIN_SECONDS)
            if episodes:
                await episodes.wait_for_episodes(_DRAIN_SECONDS)

    def _listen(self, server: grpc.aio.Server) -> str:
        bind, credentials = self._bind, self._tls.server()
        try:
            port = server.add_secure_port(bind, credentials) if credentials else server.add_insecure_port(bind)
        except RuntimeError:
            raise OSError(f"cannot listen on {bind}: it is in use, or not an address of this machine") from None
        return f"{'https' if credentials else 'http'}://{bind.rpartition(':')[0]}:{port}"

    def _announce(self, url: str) -> None:
        it = self._environment
        if isinstance(it, Environment):
            train, held_out = sum(len(s.train) for s in it.scenarios), sum(len(s.eval) for s in it.scenarios)
            log.info("%s: %d training tasks and %d held out, version %s", it.name, train, held_out, it.version)
        else:
            log.info("%s: %s, version %s", it.name, ", ".join(it.rewards), it.version)
        log.info("listening on %s", url)
        self.url.set_result(url)

    async def _until_stopped(self) -> None:
        reasons = [self._stopping.wait(), *([self._learner.await_end()] if self._learner else [])]
        done, pending = await asyncio.wait(map(asyncio.ensure_future, reasons), return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        for task in done:
            task.result()
