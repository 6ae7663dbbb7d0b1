"""Whether a reward function's code asks for something, found without running it."""

import functools
import re
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from .. import _reach

# A dataset is no part of a function's code, and its prompts may say anything.
_LARGEST = 16
_DEEPEST = 12


def mentions(function: Callable[..., Any], text: re.Pattern[str], parameter: str | None = None) -> bool:
    """Whether `text` is in a function's code, or in its constants and helpers, or any uses `parameter`."""
    # An object's attribute counts once some code has named it, since one class may hold several rewards.
    pending: list[tuple[str, Any]] = [("", function)]
    names = {"", "class", "base", "func", "__wrapped__"}
    seen: dict[int, object] = {}
    for _ in range(_DEEPEST):
        level = {id(it): it for name, it in pending if name in names and id(it) not in seen}
        pending = [(name, it) for name, it in pending if name not in names]
        seen |= level
        for value in level.values():
            if type(value) is str and text.search(value):
                return True
            if type(value) is FunctionType and parameter in _names(value):
                return True
            pending += _used(value, names)
    return False


def _used(value: Any, names: set[str]) -> list[tuple[str, Any]]:
    """Adds to `names` those of a function's code."""
    kind = type(value)
    if kind is FunctionType and not _reach.is_standard(value):
        codes = list(_reach.codes(value.__code__))
        names.update(*(code.co_names for code in codes))
        constants = [("", it) for code in codes for it in code.co_consts if it is not value.__doc__]
        return [("", part) for _, part in [*constants, *_reach.named(value), *_reach.held(value)]]
    if issubclass(kind, dict | list | tuple | set | frozenset):
        return [("", it) for name, it in _reach.held(value) if name != "'prompt'"] if len(value) <= _LARGEST else []
    if kind is MethodType:
        return [("", value.__func__), *_reach.held(value.__self__)]
    if issubclass(kind, FunctionType | functools.partial | re.Pattern):
        return [("", part) for _, part in _reach.held(value)]
    return [*_reach.held(value), *([("", kind.__call__)] if callable(value) else [])]


def _names(function: FunctionType) -> set[str]:
    return {
        it for code in _reach.codes(function.__code__) for it in code.co_varnames + code.co_cellvars + code.co_names
    }
