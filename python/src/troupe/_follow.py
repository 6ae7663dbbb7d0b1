"""How a server that was started for a run learns that the run is over."""

import asyncio
import os
from typing import Any
from urllib.parse import urlsplit

import grpc

from ._errors import InputError, log
from ._security import Tls, Token, is_loopback
from ._wire import message_class

_RETRY_SECONDS = 0.5
_OPTIONS = (
    # A short run could otherwise begin and end between two attempts.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),
)
_HOPELESS = (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


class Learner:
    """The learner at a URL."""

    def __init__(self, url: str, token: Token, tls: Tls) -> None:
        if "@" in url:
            # The URL is left out of the message, as it holds a secret.
            raise InputError("the learner's address cannot carry a user name or password")
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or not parts.port:
                raise ValueError(url)
        except ValueError:
            raise InputError(f"`{url}` is not a learner's address of the form http://HOST:PORT") from None
        allowed = os.environ.get("TROUPE_TOKEN_IN_CLEAR") == "1"
        if token and parts.scheme == "http" and not (allowed or is_loopback(parts.hostname)):
            raise InputError(
                f"the token would go to {parts.netloc} in clear. Use https:// or, if this network is encrypted "
                "already, set TROUPE_TOKEN_IN_CLEAR=1."
            )
        self._address, self._token = parts.netloc, token
        self._credentials = tls.client() if parts.scheme == "https" else None

    async def await_end(self) -> None:
        """Waits for the run to end, however late the learner starts and however often it restarts."""
        if self._credentials is None:
            channel = grpc.aio.insecure_channel(self._address, _OPTIONS)
        else:
            channel = grpc.aio.secure_channel(self._address, self._credentials, _OPTIONS)
        async with channel:
            end = await self._ask(channel)
        if end.error:
            log.warning("the run ended early: %s", end.error)
        else:
            log.info("the run is complete")

    async def _ask(self, channel: grpc.aio.Channel) -> Any:
        request, told = message_class("AwaitEndRequest"), False
        call = channel.unary_unary(
            "/troupe.v1.Learner/AwaitEnd", request.SerializeToString, message_class("RunEnd").FromString
        )
        while True:
            try:
                # The first attempt fails at once, so that the log can say why.
                return await call(request(), metadata=self._token.metadata(), wait_for_ready=told)
            except grpc.aio.AioRpcError as error:
                if error.code() in _HOPELESS:
                    problem = "is not a learner" if error.code() == _HOPELESS[0] else f"refused: {error.details()}"
                    raise InputError(f"the server at {self._address} {problem}") from None
                if told:
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    log.info("waiting for the learner at %s: %s", self._address, error.details())
                told = True
