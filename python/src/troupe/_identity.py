"""What a task's item says of itself: which tasks are its copies, and its right answer."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from ._fingerprint import Digests, digest

ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "label", "target", "completion")
"""Likeliest first."""
_NUMBERING = re.compile(r"(^|_)(id|idx|index|uid|uuid|seed|extra_info)$", re.IGNORECASE)


def normal(text: str) -> str:
    """The form in which text is compared."""
    return unicodedata.normalize("NFC", text).strip()


def normal_digest(item: Any) -> str:
    """Equal for items that differ at most in the form of their text."""
    return digest(_normal(item))


def normal_digests(items: list[Any]) -> Digests:
    """The `normal_digest` of each."""
    return Digests.of(list(map(_normal, items)))


def task_key(item: Any) -> str:
    """Empty for a seed or a numbered row: two numbers may stand for one task, which the learner finds out by play."""
    numbered = isinstance(item, Mapping) and any(_NUMBERING.search(str(column)) for column in item)
    return "" if numbered or isinstance(item, int) else normal_digest(item)


def expected(item: Any) -> str:
    """A row's accepted answers, if it plainly has any."""
    return " | ".join(_answers(item))


def guess(item: Any) -> str:
    """The first of them."""
    return next(iter(_answers(item)), "")


def _answers(item: Any) -> list[str]:
    if not isinstance(item, Mapping):
        return []
    # verl keeps it in `reward_model`.
    inner = item["reward_model"].get("ground_truth") if isinstance(item.get("reward_model"), Mapping) else None
    values = [*map(item.get, ANSWER_COLUMNS), inner]
    for answers in [*([it] for it in values), *(it for it in values if isinstance(it, list))]:
        if answers and all(isinstance(it, str | int | float) for it in answers):
            return list(map(str, answers))
    return []


def _normal(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {key: _normal(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_normal, item))
    return unicodedata.normalize("NFC", item) if isinstance(item, str) else item
