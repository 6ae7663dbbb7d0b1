"""Who may connect: the address, the bearer token and TLS."""

import hmac
import ipaddress
import os
import socket
import ssl
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from ._errors import InputError
from ._secrets import remember

StrPath = str | os.PathLike[str]
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class Token:
    """A bearer token, or none. It is never part of a message or a repr."""

    def __init__(self, given: str | None) -> None:
        secret = (os.environ.get("TROUPE_TOKEN", "") if given is None else given).strip()
        if not all("!" <= character <= "~" for character in secret):
            raise InputError("the token must be printable ASCII, without spaces")
        self._secret = secret
        remember(secret)

    def __bool__(self) -> bool:
        return bool(self._secret)

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """What a client sends."""
        return (("authorization", f"Bearer {self._secret}"),) if self else ()

    async def require(self, context: Context) -> None:
        """Ends a call that lacks the token."""
        if not self:
            return
        header = next((value for key, value in context.invocation_metadata() or () if key == "authorization"), "")
        scheme, _, offered = str(header).partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(offered.encode(), self._secret.encode()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong; set TROUPE_TOKEN")


class Tls:
    """PEM files: this server's certificate and key, and the authority that its peers' certificates come from."""

    def __init__(self, cert: StrPath | None, key: StrPath | None, ca: StrPath | None) -> None:
        if (cert is None) != (key is None):
            raise InputError("TLS needs both a certificate and its key")
        if ca is not None and cert is None:
            raise InputError("checking clients' certificates needs a certificate and key for the server too")
        try:
            self._cert, self._key, self._ca = (None if it is None else Path(it).read_bytes() for it in (cert, key, ca))
            # gRPC would say only that it cannot bind.
            check = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            if cert is not None:
                check.load_cert_chain(cert, key, password="")
            if ca is not None:
                check.load_verify_locations(ca)
        except OSError as error:
            files = ", ".join(str(it) for it in (cert, key, ca) if it is not None)
            raise InputError(f"cannot use the TLS files {files}, which must be unencrypted PEM: {error}") from error

    def server(self) -> grpc.ServerCredentials | None:
        """With an authority, every client needs a certificate from it."""
        if self._cert is None or self._key is None:
            return None
        return grpc.ssl_server_credentials([(self._key, self._cert)], self._ca, self._ca is not None)

    def client(self) -> grpc.ChannelCredentials:
        """For dialling the learner. Without an authority, the public ones are trusted."""
        return grpc.ssl_channel_credentials(self._ca, self._key, self._cert)


def is_loopback(host: str) -> bool:
    """Whether a host is this machine, whatever a name server says."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_address(bind: str, *, may_be_open: bool) -> None:
    """Refuses an address that cannot be resolved or, unless it may be open, that other machines can reach."""
    host, _, port = bind.rpartition(":")
    try:
        if not host or not port.isdecimal() or int(port) > 65535:
            raise ValueError("it needs a host and a port")
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (ValueError, OSError) as error:
        raise InputError(f"cannot listen on {bind}: {error}; write it as 127.0.0.1:50052") from error
    if not may_be_open and not all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found):
        raise InputError(
            f"{bind} lets other machines in, with no credential. Set TROUPE_TOKEN, ask for client certificates or, "
            "if you trust this network, pass insecure=True (--insecure)."
        )
