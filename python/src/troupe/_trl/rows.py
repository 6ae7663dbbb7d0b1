"""Checks a dataset's rows, and keeps the two splits apart.

Rows are read a batch at a time. Only their hashes are kept, and each is read again when it is played.
"""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

from .._errors import InputError, log
from .._fingerprint import Digested, Digests
from .._identity import normal_digests
from .files import Padded, Part
from .prompts import Row as Row

_BATCH = 512


class Columns:
    """Those of all the datasets of an environment. As in `datasets`, every row has every one, if only as None."""

    def __init__(self) -> None:
        self.kinds: dict[str, set[type]] = {}

    def add(self, rows: list[Row]) -> None:
        for name in set().union(*rows) - {"prompt"}:
            self.kinds.setdefault(name, set()).update([type(row.get(name)) for row in rows])

    def fill(self, rows: list[Row]) -> list[Row]:
        names = self.kinds.keys()
        for row in rows:
            if not names <= row.keys():
                row.update(dict.fromkeys(sorted(names - row.keys(), key=str)))
        return rows

    def warn(self) -> None:
        for name in sorted(self.kinds, key=str):
            if str in self.kinds[name] and self.kinds[name] & {int, float}:
                log.warning("the column `%s` holds both text and numbers, and each is passed on as it is", name)


class Table:
    """The rows of one dataset. `check` refuses a bad one, and gives the key of a good one's prompt if it has one."""

    def __init__(
        self,
        parts: Sequence[Part],
        columns: Columns,
        make_prompt: Callable[[Row], Any] | None,
        check: Callable[[Row], bytes | None],
    ) -> None:
        self._parts, self.columns, self._make_prompt = parts, columns, make_prompt
        self._starts = [0, *accumulate(part.count for part in parts)]
        self.keys, self.digests, self.has_prompts = Digests(), Digests(), True
        """Rows with equal keys stay in one split."""
        self._widths = []
        for part, start, stop in self._spans():
            keys: list[bytes | None] = []
            rows = self._read(part, start, stop, lambda row, keys=keys: keys.append(check(row)))  # type: ignore[misc]
            self.has_prompts &= all([row.get("prompt") for row in rows])  # noqa: C419
            self.keys.extend(filter(None, keys))
            columns.add(rows)
            self.digests.extend(Digests.of(columns.fill(rows)))
            self._widths.append(len(columns.kinds))

    def __len__(self) -> int:
        return self._starts[-1]

    def row(self, index: int) -> Row:
        at = bisect_right(self._starts, index) - 1
        start = index - self._starts[at]
        return self.columns.fill(self._read(self._parts[at], start, start + 1))[0]

    def batches(self) -> Iterator[list[Row]]:
        return (self.columns.fill(self._read(*span)) for span in self._spans())

    def widen(self) -> None:
        """Hashes again the rows that were read before every column was known."""
        first = 0
        for (part, start, stop), width in zip(self._spans(), self._widths, strict=True):
            if width < len(self.columns.kinds):
                self.digests.replace(first, Digests.of(self.columns.fill(self._read(part, start, stop))))
            first += stop - start

    def key_whole_rows(self) -> None:
        self.keys = Digests()
        for rows in self.batches():
            self.keys.extend(normal_digests(rows))

    def _spans(self) -> Iterator[tuple[Part, int, int]]:
        return ((it, at, min(at + _BATCH, it.count)) for it in self._parts for at in range(0, it.count, _BATCH))

    def _read(self, part: Part, start: int, stop: int, check: Callable[[Row], None] | None = None) -> list[Row]:
        """An error names the row, or the file and line."""
        given, rows = part.read(start, stop), []
        try:
            for row in given:
                if not isinstance(row, (dict, Mapping)):
                    raise InputError(f"a row must be an object with named columns, but got {row!r:.80}")
                row = Padded(row) if type(row) is Padded else dict(row)
                if self._make_prompt:
                    row["prompt"] = self._make_prompt(row)
                if check:
                    check(row)
                rows.append(row)
        except InputError as error:
            raise InputError(f"{part.place(start + len(rows))}: {error}") from None
        return rows


class Rows(Digested):
    """Some of a table's rows."""

    def __init__(self, table: Table, indices: Iterable[int], *, is_eval: bool = False) -> None:
        self.table, self.indices, self.is_eval = table, array("I", indices), is_eval

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, at: Any) -> Any:
        return (
            list(map(self.table.row, self.indices[at])) if isinstance(at, slice) else self.table.row(self.indices[at])
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def is_apart_from(self, other: Digested) -> bool:
        """As the two splits of one environment are."""
        return isinstance(other, Rows) and self.table.columns is other.table.columns and self.is_eval != other.is_eval

    def digests(self) -> Iterator[bytes]:
        return map(self.table.digests.at, self.indices)


def prompts_mostly_differ(tables: Sequence[Table]) -> bool:
    """Whether a prompt is enough to tell which task a row is."""
    if not all(table.has_prompts for table in tables):
        return False
    return 2 * len({key for table in tables for key in table.keys}) > sum(map(len, tables))


def hold_out(table: Table, fraction: float) -> tuple[Rows, Rows]:
    """Training and held-out rows. Rows with one key stay together, and their order does not affect the choice."""
    if not 0 <= fraction < 1:
        raise InputError(f"eval_fraction is {fraction}, and must be at least 0 and below 1")
    count = len(table)
    if fraction == 0:
        return Rows(table, range(count)), Rows(table, (), is_eval=True)
    # Sorting a share at a time takes little memory, and the later ones are seldom needed.
    shares: defaultdict[int, array[int]] = defaultdict(lambda: array("I"))
    for index, first in enumerate(table.keys.first_bytes()):
        shares[first].append(index)

    def copies() -> Iterator[list[int]]:
        for first in sorted(shares):
            yield from (list(it) for _, it in groupby(sorted(shares[first], key=table.keys.at), table.keys.at))

    if len(next(copies())) == count:
        raise InputError("there is only one distinct task, so none can be held out; add rows, or pass eval_fraction=0")
    room = min(round(count * fraction), count - 1)
    if all(len(it) > room for it in copies()):
        room = min(map(len, copies()))
    held_out = bytearray(count)
    for indices in copies():
        if len(indices) <= room:
            room -= len(indices)
            for index in indices:
                held_out[index] = True
        if not room:
            break
    train = Rows(table, (at for at, is_held in enumerate(held_out) if not is_held))
    return train, Rows(table, (at for at, is_held in enumerate(held_out) if is_held), is_eval=True)


def without(train: Table, held_out: Iterable[Table]) -> Rows:
    """The rows of `train` that are not held out."""
    keys = {key for table in held_out for key in table.keys}
    kept = Rows(train, (at for at, key in enumerate(train.keys) if key not in keys))
    if not kept:
        raise InputError("every task of train_dataset is also in eval_dataset; leave that out to hold out a share")
    if len(kept) < len(train):
        log.warning(
            "left out %d of %d training rows, which are also in eval_dataset", len(train) - len(kept), len(train)
        )
    return kept
