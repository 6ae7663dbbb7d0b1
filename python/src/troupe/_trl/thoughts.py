"""What a reward function is shown of a reply that has a thought.

TRL leaves the thought in the text, where a function that looks for the answer finds it. So a function gets the answer
alone, unless its code names the tags, and so means to check or to remove them itself.
"""

import functools
import re
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from .. import _reach
from .._turns import Reply

_TAG = re.compile(r"</?think|think>|\Athink\Z")
# A dataset is no part of a function's code, and its prompts often ask for the tags.
_LARGEST = 16
_DEEPEST = 12


def names_tags(function: Callable[..., Any]) -> bool:
    """Whether `<think>` is in a function's code, or in the constants and helpers that it uses."""
    # An object's attribute counts once some code has named it, since one class may hold several rewards.
    pending: list[tuple[str, Any]] = [("", function)]
    names = {"", "class", "base", "func", "__wrapped__"}
    seen: dict[int, object] = {}
    for _ in range(_DEEPEST):
        level = {id(it): it for name, it in pending if name in names and id(it) not in seen}
        pending = [(name, it) for name, it in pending if name not in names]
        seen |= level
        for value in level.values():
            if type(value) is str and _TAG.search(value):
                return True
            pending += _used(value, names)
    return False


def tagged(reply: Reply) -> str:
    """All that the model wrote, but for the words of a thought that it never closed, which hold no answer."""
    is_open = reply.thought and "</think>" not in reply.whole
    return reply.whole.rpartition(reply.thought)[0] if is_open else reply.whole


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
