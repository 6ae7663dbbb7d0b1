"""Errors, and how one reaches the learner's log."""

import logging
import traceback
from pathlib import Path

from ._secrets import hide


def _without_secrets(record: logging.LogRecord) -> bool:
    # A handler would format the exception itself, secrets and all.
    trace = traceback.format_exception(record.exc_info[1]) if record.exc_info else []
    record.msg = hide("\n".join([record.getMessage(), "".join(trace)]).rstrip())
    record.args, record.exc_info = (), None
    return True


log = logging.getLogger("troupe")
log.addFilter(_without_secrets)

# The learner keeps the first 2,000 characters of a failure. Percent-encoded, this is also within the 8 KiB of
# metadata that gRPC clients accept.
_PART_BYTES = 400
_TRACEBACK_BYTES = 1400
_OWN_FRAME = f'File "{Path(__file__).parent}'


class InputError(ValueError):
    """The data or settings are wrong, and retrying will not help."""


def describe(error: BaseException) -> str:
    """An exception's words, without secrets."""
    try:
        return hide(str(error))
    except Exception:  # As for a KeyError of an integer that is too long to spell.
        return type(error).__name__


def status_text(error: BaseException) -> str:
    """The error in one line, then the end of its traceback, without this package's frames."""
    headline = hide(traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0])
    parts = (hide(part) for part in traceback.format_exception(error) if not part.lstrip().startswith(_OWN_FRAME))
    # A long message is cut on its own, or it would push the frames out. Lines that only underline are left out.
    lines = (line for part in parts for line in _cut(part, slice(_PART_BYTES)).splitlines() if line.strip(" ^~"))
    trace = _cut("\n".join(lines), slice(-_TRACEBACK_BYTES, None))
    return f"{_cut(headline.splitlines()[0], slice(_PART_BYTES))}\n{trace}"


def _cut(text: str, kept: slice) -> str:
    return text.encode(errors="backslashreplace")[kept].decode(errors="ignore")
