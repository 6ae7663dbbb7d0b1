"""A hash of the code that scores: the user's own modules, whole, and the values that its functions are bound to."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from . import _reach
from ._errors import InputError
from ._fingerprint import digest, unwrap
from ._secrets import hide
from ._source import Source

LABEL = "py2:"
"""Says how a fingerprint was made. The learner does not compare those whose labels differ."""
# A longer list is data rather than settings. It is hashed whole if it is an argument, and otherwise not entered.
_LARGEST = 256


class _Values(enum.Enum):
    """Which values count. One that is computed, such as a time or a process's id, may differ at every start."""

    NONE = enum.auto()
    """A module's source stands for its globals."""
    WRITTEN = enum.auto()
    """Those that the source spells out."""
    ALL = enum.auto()
    """The arguments of a partial, and the globals of code that has no file."""


def code_version(roots: Sequence[Callable[..., Any]], settings: object = None) -> str:
    """Equal in every process and folder, until the code of `roots`, or that which is calling, is edited."""
    survey = _Survey()
    frame = inspect.currentframe()
    while frame:
        survey.add_module("caller", frame.f_code.co_filename)
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    for index, root in enumerate(roots):
        survey.add(str(index), root)
        survey.add_given(str(index), root)
    return LABEL + digest([survey.digest(), settings])


class _Survey:
    """Gathers facts, each with the names that lead to it, so that the order of a set or a dict does not matter."""

    def __init__(self) -> None:
        self._facts: set[tuple[str, str]] = set()
        self._if_written: set[tuple[str, str]] = set()
        self._literals: set[str] = set()
        self._sources: dict[str, Source | None] = {}
        self._modules: set[str] = set()
        self._seen: dict[tuple[int, _Values], object] = {}

    def digest(self) -> str:
        return digest(sorted(self._facts | {it for it in self._if_written if it[1].lstrip("-") in self._literals}))

    def add_module(self, place: str, file: str | None) -> None:
        """Adds a file, if it is the user's, and every one of theirs that it imports."""
        pending = [(place, file)] if file else []
        while pending:
            place, file = pending.pop()
            if _reach.is_local(file) and (source := self._source(file)):
                self._facts.add((place, source.digest))
                if file not in self._modules:
                    self._modules.add(file)
                    self._literals |= source.literals
                    pending += [(f"{source.digest} {name}", it) for name, it in source.imports()]

    def add_given(self, place: str, root: Callable[..., Any]) -> None:
        """Adds the source of a function or a class that was handed over, even if it is installed."""
        target = inspect.unwrap(unwrap(root))
        kinds = () if inspect.isroutine(target) else (target if isinstance(target, type) else type(target)).__mro__
        members = [member for kind in kinds if not _reach.is_standard(kind) for member in vars(kind).values()]
        for function in [target, *members]:
            if isinstance(function, FunctionType | MethodType) and hasattr(function, "__code__"):
                self._add_function(place, function.__code__)

    def add(self, place: str, root: object) -> None:
        pending = [(place, root, _Values.WRITTEN)]
        while pending:
            place, value, values = pending.pop()
            if values is _Values.ALL and self._add_plain(place, value):
                continue
            if value is None or type(value) in (bool, str, bytes) or (type(value) in (int, float) and _fits(value)):
                self._if_written.update([(place, repr(value))] if values is _Values.WRITTEN else [])
            elif (id(value), values) not in self._seen:
                self._seen[id(value), values] = value
                parts = sorted(self._parts(place, value, values), key=lambda part: part[0])
                pending += [(_within(place, name), part, counted) for name, part, counted in parts]

    def _add_plain(self, place: str, value: object) -> bool:
        # Folders move and keys are replaced, whatever they are nested in.
        if isinstance(value, dict | list | tuple) and len(value) <= _LARGEST:
            return False
        if dataclasses.is_dataclass(value):
            return False
        try:
            if not (isinstance(value, str | PurePath) and PurePath(value).is_absolute()):
                self._facts.add((place, digest(hide(value) if isinstance(value, str) else value)))
        except (InputError, RecursionError, TypeError, ValueError):
            return False
        return True

    def _parts(self, place: str, value: Any, values: _Values) -> list[tuple[str, object, _Values]]:
        kind = type(value)
        if issubclass(kind, dict | list | tuple | set | frozenset):
            if values is not _Values.ALL:
                return [(*part, values) for part in _reach.held(value)] if len(value) <= _LARGEST else []
            ordered = issubclass(kind, list | tuple)
            return [(str(at) if ordered else name, it, values) for at, (name, it) in enumerate(_reach.held(value))]
        inner = _Values.WRITTEN if values is _Values.ALL and not dataclasses.is_dataclass(value) else values
        if issubclass(kind, functools.partial) and values is not _Values.NONE:
            return [(*part, _Values.ALL) for part in _reach.held(value)]
        parts: list[tuple[str, object, _Values]] = []
        if kind is FunctionType and _reach.is_local(file := value.__code__.co_filename):
            self.add_module(place, file)
            has_source = self._add_function(place, value.__code__)
            inner = inner if has_source else _Values.ALL
            parts += [(*part, _Values.NONE if has_source else _Values.ALL) for part in _reach.named(value)]
        elif issubclass(kind, ModuleType):
            self.add_module(place, vars(value).get("__file__"))
        elif issubclass(kind, type):
            if not _reach.is_local_class(value):
                return []
            self.add_module(place, file := _reach.file_of(value))
            inner = inner if file else _Values.ALL
        elif kind not in (FunctionType, MethodType) and not _reach.is_local_class(kind):
            # It may hold the user's functions, beside such things as the device that a model is on.
            inner = _Values.NONE
        return parts + [(*part, inner) for part in _reach.held(value)]

    def _add_function(self, place: str, code: CodeType) -> bool:
        """Says whether it has source. Otherwise its bytecode stands in."""
        if source := self._source(code.co_filename):
            self._facts.update((place, it) for it in source.function(code))
            return True
        for part in _reach.codes(code):
            constants = [
                digest(it) if isinstance(it, frozenset) else ascii(it)
                for it in part.co_consts
                if not inspect.iscode(it)
            ]
            self._facts.add((place, digest([part.co_code, part.co_names, constants])))
        return False

    def _source(self, file: str) -> Source | None:
        if file not in self._sources:
            try:
                self._sources[file] = Source(file)
            except (OSError, SyntaxError, ValueError):
                self._sources[file] = None
        return self._sources[file]


def _within(place: str, name: str) -> str:
    return f"{place}/{name}" if len(place) < 200 else digest([place, name])


def _fits(number: Any) -> bool:
    # Python refuses to spell a very long integer.
    return bool(abs(number) < 1e300)
