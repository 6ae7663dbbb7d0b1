"""The rows of a CSV or TSV file, whose columns are typed as `datasets` would, but with no value lost."""

import codecs
import csv
import io
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from .._errors import InputError
from . import literal

# A column has the first of these that fits all of its cells, so neither `007` nor a long integer is a float.
_TYPES: list[tuple[re.Pattern[str], Callable[[str], Any]]] = [
    (re.compile(r"\s*-?(0|[1-9][0-9]{0,17})\s*"), int),
    (re.compile(r"\s*-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?\s*"), float),
    (re.compile(r"\s*(true|false)\s*", re.IGNORECASE), lambda text: text.strip().lower() == "true"),
]
# pandas printed such a cell from a list or a dict. JSON is left as text, and so is `[1, 2]`.
_PRINTED = re.compile(r"""\s*[\[{][\s\[{]*(array\(\[|np\.str_\()?'""")
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:""")
_MOST_TITLES = 50


class Csv:
    """`content` is in UTF-8, and its lines end in a line feed. `name` is for errors."""

    def __init__(self, name: str, content: bytes) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), min(len(content), 2**31 - 1)))
        self._name, self._content, self._starts = name, content, array("Q")
        top, self._separator = _header(content)
        records = self._records(top)
        _, header = next(records, (0, []))
        self._header = [cell.strip() for cell in header]
        while self._header and not self._header[-1]:
            self._header.pop()
        # pandas gives its index no name.
        self._names = [cell or f"Unnamed: {at}" for at, cell in enumerate(self._header)]
        if len(set(self._names)) < len(self._names):
            raise InputError(f"{self._line(top)}: two columns have one name; they are {self._names!r:.200}")
        fitting, printed = [_TYPES] * len(self._names), set[int]()
        while batch := list(islice(self._rows(records), 1024)):
            starts, rows = zip(*batch, strict=True)
            self._starts.extend(starts)
            for at, cells in enumerate(zip(*rows, strict=True)):
                fitting[at] = [it for it in fitting[at] if all(map(it[0].fullmatch, filter(None, cells)))]
                printed |= {at} if any(map(_PRINTED.match, cells)) else set()
        self._readers = [
            _prompt if name == "prompt" else types[0][1] if types else literal.read if at in printed else str
            for at, (name, types) in enumerate(zip(self._names, fitting, strict=True))
        ]

    def __len__(self) -> int:
        return len(self._starts)

    def read(self, start: int, stop: int) -> dict[str, list[Any]]:
        """The columns of some rows. An empty cell is None."""
        rows = [cells for _, cells in islice(self._rows(self._records(self._starts[start])), stop - start)]
        columns = zip(self._names, self._readers, zip(*rows, strict=True), strict=True)
        return {name: [read(cell) if cell else None for cell in cells] for name, read, cells in columns}

    def place(self, row: int) -> str:
        return self._line(self._starts[row])

    def _line(self, offset: int) -> str:
        line = self._content.count(b"\n", 0, offset) + 1
        return f"{self._name}:{line}"

    def _records(self, start: int) -> Iterator[tuple[int, list[str]]]:
        """From the offset `start` on, each with its own. Blank ones are left out."""
        stream = io.BytesIO(self._content)
        stream.seek(start)
        try:
            for cells in csv.reader(
                map(bytes.decode, stream), delimiter=self._separator, skipinitialspace=True, strict=True
            ):
                if any(map(str.strip, cells)):
                    yield start, cells
                start = stream.tell()
        except csv.Error as error:
            raise InputError(f"{self._line(start)}: a quote is not closed at the end of its cell ({error})") from None

    def _rows(self, records: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, Sequence[str]]]:
        width, header = len(self._header), set(self._header)
        for start, cells in records:
            if len(cells) != width:
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    problem = f"this row has {len(cells)} cells but the header has {width}"
                    raise InputError(f"{self._line(start)}: {problem}; quote a cell that holds {self._separator!r}")
                del cells[width:]
            # Joining exports repeats their header.
            again = [it.strip("\ufeff ") for it in cells] if cells[-1].strip() in header else []
            if set(again) != header:
                yield start, cells
            elif again != self._header:
                raise InputError(f"{self._line(start)}: the header comes again in another order; give each part a file")


def _header(content: bytes) -> tuple[int, str]:
    """Its offset and separator. It is the first line that has words, unless that is only a title above `prompt`."""
    stream, found = io.BytesIO(content), []
    stream.seek(len(codecs.BOM_UTF8) if content.startswith(codecs.BOM_UTF8) else 0)
    for line in map(bytes.decode, islice(stream, _MOST_TITLES + 1)):
        separator = max(",;\t|", key=line.count)
        if re.search(r"\w", line) and not line.startswith("sep="):
            cells = [it for cell in line.split(separator) if (it := cell.strip('" \n'))]
            found.append((cells, stream.tell() - len(line.encode()), separator))
    first, top, usual = found[0] if found else ([], len(content), ",")
    for cells, offset, separator in found:
        # In a row of the first line's shape, `prompt` is just a word.
        if "prompt" in cells and (offset == top or separator != usual or len(cells) > len(first)):
            return offset, separator
    return top, usual


def _prompt(text: str) -> Any:
    """Messages, if it spells them. A list that is never closed is left for the check to refuse, not taken as text."""
    messages = literal.messages(text)
    return [text] if messages is text and _OPENS_MESSAGES.match(text) else messages
