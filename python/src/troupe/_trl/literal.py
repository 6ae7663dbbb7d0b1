"""Lists and objects that are written as text: in JSON, or as pandas and numpy print them to a table."""

import ast
import functools
import json
import re
from typing import Any

# A string, or the end of one of numpy's arrays, which may hold one.
_PARTS = re.compile(r"""('[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*"|,\s*dtype=(?:'[^']*'|\w+)\))""", re.DOTALL)
_DECODER = json.JSONDecoder(strict=False)
_WORDS = {"None": "null", "nan": "null", "True": "true", "False": "false", "np.True_": "true", "np.False_": "false"}


def read(value: Any) -> Any:
    """The list or dict that `value` spells, such as `["a"]`, `['a', 'b']` or `['a' 'b']`. Or else `value` itself."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    # Most cells need only other quotes.
    for as_json in (str if '"' in value or "\\" in value else _requoted, _as_json):
        try:
            return _DECODER.decode(as_json(value))
        except (ValueError, SyntaxError, RecursionError):
            continue
    return value


def messages(value: Any) -> Any:
    """The list of messages that `value` spells, or else `value` itself."""
    items = read(value)
    return items if isinstance(items, list) and items and isinstance(items[0], dict) and "role" in items[0] else value


def _requoted(printed: str) -> str:
    return printed.replace("'", '"')


def _as_json(printed: str) -> str:
    parts = _PARTS.split(printed.strip())
    parts[::2], parts[1::2] = map(_between, parts[::2]), map(_string, parts[1::2])
    return "".join(parts)


def _string(quoted: str) -> str:
    if quoted.startswith(","):
        return ""
    return json.dumps(ast.literal_eval(quoted)) if "\\" in quoted or '"' in quoted else f'"{quoted[1:-1]}"'


@functools.lru_cache(maxsize=1024)
def _between(text: str) -> str:
    """What is between two strings, which `S` stands for."""
    text = re.sub(r"(?:array|np\.\w+)\(|\)", "", text)
    text = re.sub(r"[A-Za-z][\w.]*", lambda word: _WORDS.get(word[0], word[0]), text)
    # numpy leaves out the zero of `1.0`, and puts only space between items.
    text = re.sub(r"(?<=\d)\.(?!\d)", ".0", text)
    return re.sub(r"(?<=[\w\]}])\s+(?=[\w\[{-])", ",", f"S{text}S")[1:-1]
