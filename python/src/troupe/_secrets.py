"""Keeps secrets out of text that leaves the process, whoever echoed them."""

import functools
import os
import re
from urllib.parse import quote

HIDDEN = "[secret]"
_SHORTEST = 8
_NAME = re.compile(
    r"(?:^|[_-])(?:\w*token|secret|password|passwd|pass|pat|(?:api)?keys?|credentials?|auth|authorization|cookie)"
    r"(?:_?\d+)?$",
    re.IGNORECASE,
)
_USER_INFO = r"(://)([^\s/?#'\"]{1,512})(?=@)"
# The first group of each is kept.
_FORMS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        _USER_INFO,
        r"([?&][\w.-]{0,40}(?:key|token|secret|password|sig|signature|credential|auth)=)[^\s&'\"]+",
        r"(\b(?:bearer|authorization\W{1,6}(?:basic|token)) )[\w.~+/=-]{8,}",
        r"((?:api[_-]?key|[_-]token|\btoken(?=['\"=])|secret|password|cookie|authorization)"
        r"['\"]?(?: ?[:=] ?|, (?=b?['\"]))(?:b?['\"])?)[^\s'\",&)]{8,}",
        r"\b(sk-|hf_|gh[pousr]_)[\w-]{20,}",
    )
]
_given: set[str] = set()


def remember(secret: str) -> None:
    """Adds one that no variable need hold."""
    _given.update([secret] if 2 * len(secret) >= _SHORTEST else [])


def is_secret_name(name: str) -> bool:
    """Whether a variable, a header or a setting of this name holds a secret."""
    return _NAME.search(name) is not None


def hide_known(text: str, *, words: bool = False) -> str:
    """Hides this process's own secrets. One that could be an ordinary word or number is hidden only with `words`."""
    known = _given.union(*(_held_by(name, value) for name, value in os.environ.items()))
    for secret in sorted(known, key=len, reverse=True):
        if words or len(secret) >= 2 * _SHORTEST or not (secret.isalpha() or secret.isdigit()):
            text = text.replace(secret, HIDDEN).replace(quote(secret, safe="", errors="replace"), HIDDEN)
    return text


def hide(text: str) -> str:
    """For errors and logs: also hides whatever has the form of a credential."""
    text = hide_known(text, words=True)
    for form in _FORMS:
        text = form.sub(rf"\1{HIDDEN}", text)
    return text


@functools.lru_cache(maxsize=4096)
def _held_by(name: str, value: str) -> tuple[str, ...]:
    found = [user_info.partition(":")[2] for _, user_info in re.findall(_USER_INFO, value)]
    # Some, such as TROUPE_TLS_KEY, name a file.
    if is_secret_name(name) and not (value.startswith("/") and os.path.lexists(value)):
        found.append(value.strip())
    return tuple(it for it in found if len(it) >= _SHORTEST)
