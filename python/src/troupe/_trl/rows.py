"""Reads and checks a dataset's rows, and keeps the two splits apart."""

import codecs
import io
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from .._errors import InputError, log
from .._fingerprint import digest
from .._identity import normal
from .._turns import read_messages

Row = dict[str, Any]
Data = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
"""A `datasets.Dataset`, a list of dicts, or the path of a JSONL file."""

_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read(data: Data, name: str, check: Callable[[Row], None], encoding: str) -> list[Row]:
    """Every row, once `check` has passed it. An error names the row, or the file and line."""
    rows = []
    for place, row in _lines(Path(data), encoding) if isinstance(data, str | os.PathLike) else _items(data, name):
        try:
            if not isinstance(row, Mapping):
                raise InputError(f"a row must be an object with named columns, but got {row!r:.80}")
            rows.append(dict(row))
            check(rows[-1])
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    if not rows:
        raise InputError(f"{data if isinstance(data, str | os.PathLike) else name} has no rows")
    return rows


def check_prompt(row: Row, *, has_environment: bool) -> None:
    """An environment's `reset` may supply the prompt, or the rest of it."""
    _check_columns(row)
    if has_environment and row.get("prompt") is None:
        return
    if "prompt" not in row:
        raise InputError(f"it has no `prompt`; its columns are {', '.join(map(repr, row)) or 'none'}")
    messages = [] if row["prompt"] is None else read_messages(row["prompt"])
    if not messages or not (has_environment or any(message["content"].strip() for message in messages)):
        raise InputError("its prompt is empty")


def fill_columns(rows: list[Row]) -> None:
    """Gives every row every column, as `datasets` does, with None where it had none."""
    columns = {column for row in rows for column in row} - {"prompt"}
    for column in sorted(columns, key=str):
        kinds = {type(row.get(column)) for row in rows}
        if str in kinds and kinds & {int, float}:
            log.warning("the column `%s` holds both text and numbers, and each is passed on as it is", column)
    for row in rows:
        row.update(dict.fromkeys(sorted(columns - row.keys(), key=str)))


def prompt_key(row: Row) -> str:
    """Equal for prompts that differ at most in Unicode's form, and in the space around their messages."""
    return digest([[message["role"], normal(message["content"])] for message in read_messages(row["prompt"])])


def prompts_mostly_differ(rows: list[Row]) -> bool:
    """Whether a prompt is enough to tell which task a row is."""
    return all(row.get("prompt") for row in rows) and 2 * len({prompt_key(row) for row in rows}) > len(rows)


def hold_out(rows: list[Row], fraction: float, key: Callable[[Row], str]) -> tuple[list[Row], list[Row]]:
    """Training and held-out rows. Rows with one key stay together, and their order does not affect the choice."""
    if not 0 <= fraction < 1:
        raise InputError(f"eval_fraction is {fraction}, and must be at least 0 and below 1")
    if fraction == 0:
        return rows, []
    keys = [key(row) for row in rows]
    copies = Counter(keys)
    if len(copies) < 2:
        raise InputError("there is only one distinct task, so none can be held out; add rows, or pass eval_fraction=0")
    room = max(min(round(len(rows) * fraction), len(rows) - 1), min(copies.values()))
    held_out = set()
    for candidate in sorted(copies):
        if copies[candidate] <= room:
            room -= copies[candidate]
            held_out.add(candidate)
    keyed = list(zip(keys, rows, strict=True))
    return [row for it, row in keyed if it not in held_out], [row for it, row in keyed if it in held_out]


def without(train: list[Row], held_out: list[Row], key: Callable[[Row], str]) -> list[Row]:
    """The rows of `train` that are not held out."""
    keys = {key(row) for row in held_out}
    kept = [row for row in train if key(row) not in keys]
    if not kept:
        raise InputError("every task of train_dataset is also in eval_dataset; leave that out to hold out a share")
    if len(kept) < len(train):
        log.warning(
            "left out %d of %d training rows, which are also in eval_dataset", len(train) - len(kept), len(train)
        )
    return kept


def _check_columns(row: Row) -> None:
    """Refuses what transformers would put in the prompt, and the protocol cannot carry."""
    given = {name: it for name, it in row.items() if it is not None and not (isinstance(it, Sized) and not len(it))}
    for name in filter(given.__contains__, _MEDIA_COLUMNS):
        raise InputError(f"it has `{name}`, and only text can be trained on; remove the column, or rename it")
    arguments = given.get("chat_template_kwargs", {})
    if not isinstance(arguments, Mapping) or any(value is not None for value in arguments.values()):
        raise InputError(
            "its `chat_template_kwargs` would not reach the prompt; remove the column, and set model.template_args"
        )
    # A list of names is the task's own data. Schemas are often stored as JSON.
    if "{" in str(given.get("tools", "")):
        raise InputError(
            "its `tools` would not reach the prompt; pass functions as tools=, or give each task's from a "
            "troupe.Episode. If only rewards read the column, rename it"
        )


def _items(data: Iterable[Any], name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(data, Mapping):
        raise InputError(f"{name} must be a list of rows or one split, but has the keys {list(data)!r:.200}")
    if not isinstance(data, Sized):
        raise InputError(f"{name} has no length, and tasks are chosen by index; pass list(dataset.take(N))")
    return ((f"{name}[{index}]", row) for index, row in enumerate(data))


def _lines(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    remedy = 'save the file as UTF-8, or name its encoding, as in encoding="cp1252" or encoding="utf-16-le"'
    try:
        content = path.read_bytes()
        encoding = next((name for mark, name in _MARKS.items() if content.startswith(mark)), encoding)
        text = content.decode(encoding)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise InputError(f"encoding is {encoding!r}, which is not one that Python knows") from None
    except UnicodeDecodeError as error:
        before = io.StringIO(error.object[: error.start].decode(encoding, "replace"), newline=None).read()
        line = before.count("\n") + 1
        raise InputError(f"{path}:{line}: this is not {encoding} text; {remedy}") from None
    # Unlike `splitlines`, this does not break at the Unicode separators that a JSON string may hold.
    for number, raw in enumerate(io.StringIO(text, newline=None), 1):
        if "\0" in raw:
            raise InputError(f"{path}:{number}: this has a NUL, which text does not; {remedy}")
        # Any line may have a byte-order mark, since joining files leaves them between.
        if stripped := raw.lstrip("\ufeff").strip():
            yield f"{path}:{number}", _parse(stripped, f"{path}:{number}")


def _parse(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        hint = "write one JSON object a line, or load other formats with `datasets`"
        raise InputError(f"{place}: this is not JSONL ({cause}); {hint}") from None
