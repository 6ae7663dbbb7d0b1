"""What a task's item says of itself: which tasks are its copies, and its right answer."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from ._fingerprint import digest

ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "label", "target", "completion")
"""Likeliest first."""
_NUMBERING = re.compile(r"(^|_)(id|idx|index|uid|uuid|seed|extra_info)$", re.IGNORECASE)


def normal(text: str) -> str:
    """The form in which text is compared."""
    return unicodedata.normalize("NFC", text).strip()


def normal_digest(item: Any) -> str:
    """Equal for items that differ at most in the form of their text."""
    return digest(_normal(item))


def task_key(item: Any) -> str:
    """Empty for a seed or a numbered row: two numbers may stand for one task, which the learner finds out by play."""
    numbered = isinstance(item, Mapping) and any(_NUMBERING.search(str(column)) for column in item)
    return "" if numbered or isinstance(item, int) else normal_digest(item)


def expected(item: Any) -> str:
    """A row's answer, if it plainly has one."""
    answers = (item.get(column) for column in ANSWER_COLUMNS) if isinstance(item, Mapping) else ()
    return next((str(it) for it in answers if isinstance(it, str | int | float)), "")


def _normal(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {key: _normal(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_normal, item))
    return unicodedata.normalize("NFC", item) if isinstance(item, str) else item
