"""Which exceptions say that something the code depends on is down, whichever library raised them."""

import re
from collections.abc import Iterator

from ._errors import describe

_TIME_OUT = re.compile(r"(?i)time ?out|timed[ -]out|deadline|\b(408|504)\b")
# Classes are known by name, so that no client library is imported.
_CLASS = re.compile(
    r"Connect(ion|or|Error)|Disconnect|Time[oO]ut|DeadlineExceeded|RateLimit|Throttl|TooManyRequests|Overload"
    r"|ResourceExhausted|ServiceUnavailable|NetworkError|ProxyError|SSL|^gaierror|^(Remote)?ProtocolError"
    r"|IncompleteRead|ChunkedEncoding|ClientPayload|MemoryError"
)
_WORDS = re.compile(
    r"(?i)connection (was )?(refused|reset|error|aborted|closed|failed|lost)|(not|n't|failed to|unable to) connect to"
    r"|(network|host|server|service) (is )?unreachable|no route to host|broken pipe|name resolution|service not known"
    r"|timed[ -]out|(read|connect|connection|request|gateway) time-?out|deadline[ _]exceeded|rate[ _-]?limit"
    r"|too many (requests|open files)|throttl|quota exceeded|overloaded|try again later|max retries|bad gateway"
    r"|(service|server|temporarily) (is )?unavailable|internal server error|(server|service|back ?end|database) is"
    r" (down|locked)|(status|code|http|error)\W{1,4}(40[1238]|429|5\d\d)\b|^\W*(429|50[234])\b|invalid api key"
    r"|out of memory|no space left|start new thread"
)
# Their text is of the program's values, such as an argument that the model made up.
_OF_VALUES = (TypeError, LookupError, NameError, AttributeError, SyntaxError, ArithmeticError)
_HTTP_CODES = {401, 402, 403, 408, 429, *range(500, 600)}
_GRPC_CODES = {"UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "UNAUTHENTICATED"}


def is_outage(error: BaseException) -> bool:
    """Whether `error`, or any that led to it, is of a connection, a time-out, a rate limit or the machine."""
    return any(map(_is_outage, _chain(error)))


def is_time_out(error: BaseException) -> bool:
    """Whether the request may have been carried out all the same."""
    return any(_TIME_OUT.search(f"{type(it).__name__} {describe(it)}") for it in _chain(error))


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        if id(it := pending.pop()) not in seen:
            seen.add(id(it))
            yield it
            pending += [cause for cause in (it.__cause__, it.__context__) if cause is not None]
            pending += it.exceptions if isinstance(it, BaseExceptionGroup) else ()


def _is_outage(error: BaseException) -> bool:
    if not isinstance(error, Exception):
        return False
    classes = [kind.__name__ for kind in type(error).__mro__]
    if any(map(_CLASS.search, classes)):
        return True
    if "RpcError" in classes and callable(code := getattr(error, "code", None)):
        return getattr(code(), "name", None) in _GRPC_CODES
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status", "code"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return status in _HTTP_CODES
    return not isinstance(error, _OF_VALUES) and _WORDS.search(describe(error)[:2000]) is not None
