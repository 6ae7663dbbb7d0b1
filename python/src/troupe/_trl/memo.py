"""Carries plain data from an episode's end to the scoring of its group, which may happen on another server."""

import contextlib
import io
import pickle
from typing import Any, NoReturn

from .._secrets import hide_known

# Of one value. An episode has to fit in one message.
_LARGEST = 1 << 18


class _Writer(pickle.Pickler):
    def reducer_override(self, value: object) -> NoReturn:
        """Python calls this for all but numbers, text and the built-in containers."""
        raise pickle.PicklingError(type(value).__name__)


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        """A memo has been through other processes, and must not name code to run."""
        raise pickle.UnpicklingError(f"a memo names {module}.{name}")


def write(value: object) -> bytes:
    """Raises an exception unless `value` is plain."""
    _Writer(buffer := io.BytesIO(), protocol=5).dump(value)
    return buffer.getvalue()


def read(memo: bytes) -> Any:
    """What was written."""
    return _Reader(io.BytesIO(memo)).load()


def can_carry(value: object) -> bool:
    """Whether `value` is plain, small and no secret."""
    with contextlib.suppress(Exception):
        text = write(value).decode(errors="replace")
        return len(text) <= _LARGEST and hide_known(text) == text
    return False
