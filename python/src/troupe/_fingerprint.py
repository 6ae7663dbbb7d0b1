"""Hashes that are the same in every process, whatever its paths, addresses and hash seed."""

import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import hashlib
import json
import pathlib
import uuid
from collections.abc import Callable, Mapping, Set
from typing import Any

from ._errors import InputError

_SPELLED = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction, uuid.UUID)


def digest(data: object) -> str:
    """A hash of plain data, in which the order of a mapping's keys does not matter."""
    return hashlib.blake2b(json.dumps(_plain(data)).encode(), digest_size=16).hexdigest()


def unwrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """What a `functools.partial` calls, or else `function` itself."""
    return unwrap(function.func) if isinstance(function, functools.partial) else function


def _plain(data: Any) -> object:
    if isinstance(data, enum.Enum):
        return _plain(data.value)
    if data is None or isinstance(data, str | int | float):
        return data
    if isinstance(data, list | tuple):
        return [_plain(item) for item in data]
    if isinstance(data, Mapping):
        return {"map": sorted(([_plain(key), _plain(value)] for key, value in data.items()), key=lambda it: str(it[0]))}
    if isinstance(data, Set):
        return {"set": sorted(map(digest, data))}
    if isinstance(data, (*_SPELLED, pathlib.PurePath, range, bytes, complex)):
        return {"text": str(data)}
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        return _plain({field.name: getattr(data, field.name) for field in dataclasses.fields(data)})
    if hasattr(data, "tolist"):
        return _plain(data.tolist())
    raise InputError(f"a task holds a {type(data).__name__}, which cannot be fingerprinted; use plain data")
