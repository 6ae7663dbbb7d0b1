"""The rows of one file or object, which stay where they are until some are asked for."""

import codecs
import contextlib
import gzip
import importlib
import io
import json
import re
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

from .._errors import InputError
from .tables import Csv

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_REMEDY = 'save the file as UTF-8, or name its encoding, as in encoding="cp1252" or encoding="utf-16-le"'


class Padded(dict[str, Any]):
    """A row from Arrow, which gives each object in a list the members of all of them, as None."""


@dataclass(frozen=True)
class Part:
    """Some of a dataset's rows."""

    count: int
    read: Callable[[int, int], Sequence[Any]]
    """Those from one index to before another."""
    place: Callable[[int], str]
    """Where an error says that one is."""


def library(name: str, purpose: str) -> Any:
    """A module that only some data needs."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"reading {purpose} needs the `datasets` package; run: pip install datasets") from None


def of_list(rows: list[Any], name: str) -> Part:
    return Part(len(rows), lambda start, stop: rows[start:stop], lambda at: f"{name}[{at}]")


def of_dataset(dataset: Any, place: Callable[[int], str]) -> Part:
    """A `datasets.Dataset`."""
    return Part(len(dataset), lambda start, stop: _rows(dataset[start:stop], Padded), place)


def of_file(path: Path, encoding: str) -> Part:
    """Its extension gives its format, and JSONL is the default."""
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind == ".parquet":
        return _parquet(path)
    content = _content(path, encoding)
    if kind in (".csv", ".tsv", ".tab"):
        table = Csv(str(path), content)
        return Part(len(table), lambda start, stop: _rows(table.read(start, stop), dict), table.place)
    return _json(path, content) or _lines(path, content)


def _rows(columns: Mapping[str, list[Any]], kind: Callable[[Any], dict[str, Any]]) -> list[dict[str, Any]]:
    return list(map(kind, map(zip, repeat(list(columns)), zip(*columns.values(), strict=True))))


def _content(path: Path, encoding: str) -> bytes:
    """In UTF-8, with plain line ends."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        encoding = next((name for mark, name in _MARKS.items() if content.startswith(mark)), encoding)
        if codecs.lookup(encoding).name != "utf-8":
            content = content.decode(encoding).encode()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    except LookupError:
        raise InputError(f"encoding is {encoding!r}, which is not one that Python knows") from None
    except UnicodeDecodeError as error:
        before = io.StringIO(error.object[: error.start].decode(encoding, "replace"), newline=None).read()
        line = before.count("\n") + 1
        raise InputError(f"{path}:{line}: this is not {encoding} text; {_REMEDY}") from None
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    # A line at a time, since as text a file may take four times the memory.
    for number, raw in enumerate(() if content.isascii() else io.BytesIO(content), 1):
        try:
            raw.decode()
        except UnicodeDecodeError:
            raise InputError(f"{path}:{number}: this is not {encoding} text; {_REMEDY}") from None
    if (at := content.find(b"\0")) >= 0:
        raise InputError(f"{path}:{_line(content, at)}: this has a NUL, which text does not; {_REMEDY}")
    return content


def _line(content: bytes, at: int) -> int:
    return content.count(b"\n", 0, at) + 1


def _json(path: Path, content: bytes) -> Part | None:
    """A file that is one array of rows, or one object that holds one."""
    if re.match(rb"(\xef\xbb\xbf)?\s*\[\s*[{\]]", content) or (path.suffix == ".json" and not _is_lines(content)):
        with contextlib.suppress(ValueError, RecursionError):
            whole = json.loads(content)
            members = whole.values() if isinstance(whole, dict) and "prompt" not in whole else [whole]
            arrays = [it for it in members if isinstance(it, list) and all(isinstance(row, dict) for row in it[:1])]
            return of_list(arrays[0], str(path)) if len(arrays) == 1 else None
    return None


def _is_lines(content: bytes) -> bool:
    return bool(re.match(rb"\s*\{.*\}\s*\n\s*\{", content))


def _lines(path: Path, content: bytes) -> Part:
    starts, end = array("Q"), 0
    for raw in io.BytesIO(content):
        if raw[0] == 123 or _bare(raw.decode()):
            starts.append(end)
        end += len(raw)
    starts.append(end)

    def place(at: int) -> str:
        return f"{path}:{_line(content, starts[at])}"

    def read(start: int, stop: int) -> list[Any]:
        rows: list[Any] = []
        try:
            # Unlike `splitlines`, this does not break at the Unicode separators that a JSON string may hold.
            rows.extend(
                map(json.loads, filter(None, map(_bare, content[starts[start] : starts[stop]].decode().split("\n"))))
            )
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            hint = "write one JSON object a line, or give the file the extension of its format"
            raise InputError(f"{place(start + len(rows))}: this is not JSONL ({cause}); {hint}") from None
        return rows

    return Part(len(starts) - 1, read, place)


def _bare(line: str) -> str:
    """Any line may have a byte-order mark, since joining files leaves them between."""
    return line.lstrip("\ufeff").strip()


@contextlib.contextmanager
def blaming(name: object) -> Iterator[None]:
    """`datasets` and pyarrow have many kinds of error for a bad file or name."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot read {name}: {error.__cause__ or error!s:.1000}") from None


def _parquet(path: Path) -> Part:
    datasets, arrow, parquet = (library(name, "Parquet") for name in ("datasets", "pyarrow", "pyarrow.parquet"))
    # `load_dataset` would take twice the memory, and copy the file to its cache.
    with blaming(path), parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        table = arrow.Table.from_batches(file.iter_batches(4096, use_threads=False), file.schema_arrow)
        return of_dataset(datasets.Dataset(table, fingerprint="unused"), lambda at: f"{path}: row {at + 1}")
