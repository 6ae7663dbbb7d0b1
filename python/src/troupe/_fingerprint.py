"""Hashes that are the same in every process, whatever its paths, addresses and hash seed."""

import abc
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
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain, islice
from json.encoder import encode_basestring_ascii
from operator import itemgetter
from typing import Any, Self

from ._errors import InputError

_SPELLED = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction, uuid.UUID)
_BYTES = 16


def digest(data: object) -> str:
    """A hash of plain data, in which the order of a mapping's keys does not matter."""
    return hashed(json.dumps(_plain(data))).hex()


def hashed(text: str) -> bytes:
    """The digest of the data that is `text` in JSON."""
    return hashlib.blake2b(text.encode(), digest_size=_BYTES).digest()


def digest_with_tasks(data: Sequence[Any]) -> str:
    """The digest of nested lists, in which a `Digested` stands for the list of its items' digests."""
    hasher = hashlib.blake2b(digest_size=_BYTES)
    for piece in _pieces(data):
        hasher.update(piece.encode())
    return hasher.hexdigest()


class Digested(Sequence[Any]):
    """Tasks that know their digests, so that none need be read."""

    @abc.abstractmethod
    def digests(self) -> Iterator[bytes]:
        """That of each item."""

    @abc.abstractmethod
    def is_apart_from(self, other: "Digested") -> bool:
        """Whether the two are known to share no item."""


class Digests:
    """Many digests, in little memory."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    @classmethod
    def of(cls, items: list[Any]) -> Self:
        """Those of `items`, found much sooner than one by one."""
        digests = cls()
        digests.extend(map(hashed, _spelt(items)))
        return digests

    def __iter__(self) -> Iterator[bytes]:
        return map(self.at, range(len(self._bytes) // _BYTES))

    def at(self, index: int) -> bytes:
        return bytes(self._bytes[index * _BYTES : (index + 1) * _BYTES])

    def first_bytes(self) -> bytearray:
        return self._bytes[::_BYTES]

    def extend(self, digests: Iterable[bytes]) -> None:
        self._bytes += digests._bytes if isinstance(digests, Digests) else b"".join(digests)

    def replace(self, first: int, digests: Self) -> None:
        self._bytes[first * _BYTES : first * _BYTES + len(digests._bytes)] = digests._bytes


def unwrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """What a `functools.partial` calls, or else `function` itself."""
    return unwrap(function.func) if isinstance(function, functools.partial) else function


def _pieces(data: Any) -> Iterator[str]:
    if isinstance(data, Digested):
        digests, gap = data.digests(), ""
        yield "["
        while some := '", "'.join(map(bytes.hex, islice(digests, 4096))):
            yield f'{gap}"{some}"'
            gap = ", "
        yield "]"
    elif isinstance(data, list) and not all(isinstance(it, str) for it in data):
        for at, item in enumerate(data):
            yield ", " if at else "["
            yield from _pieces(item)
        yield "]"
    else:
        yield json.dumps(_plain(data))


def _spelt(values: list[Any]) -> list[str]:
    """`json.dumps(_plain(it))` for each. Values of one shape are taken together, so that the loops are C's."""
    shapes: list[Any] = list(map(type, values))
    kind = shapes[0] if len(set(shapes)) == 1 else None
    is_dict = kind is not None and issubclass(kind, dict)
    shapes = list(map(tuple, values)) if is_dict else shapes
    if len(set(shapes)) > 1:
        alike = defaultdict(list)
        for shape, value in zip(shapes, values, strict=True):
            alike[shape].append(value)
        spelt = {shape: iter(_spelt(some)) for shape, some in alike.items()}
        return [next(spelt[shape]) for shape in shapes]
    if kind is str or kind is int:
        return list(map(encode_basestring_ascii if kind is str else repr, values))
    if kind is type(None):
        return ["null"] * len(values)
    if kind is list:
        items = iter(_spelt(list(chain.from_iterable(values))))
        return [f"[{', '.join(islice(items, len(it)))}]" for it in values]
    if is_dict and shapes[0] and all(type(name) is str for name in shapes[0]):
        names = sorted(shapes[0])
        form = ", ".join(f"[{encode_basestring_ascii(name).replace('%', '%%')}, %s]" for name in names)
        members = [_spelt(list(map(itemgetter(name), values))) for name in names]
        return list(map(f'{{"map": [{form}]}}'.__mod__, zip(*members, strict=True)))
    return [json.dumps(_plain(it)) for it in values]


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
