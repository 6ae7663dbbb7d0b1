"""Makes scenarios of a dataset's rows."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from .._environment import Scenario
from .._errors import InputError, log
from .._identity import expected, guess, normal_digest
from . import prompts, rows, sources
from .rows import Columns, Row, Rows, Table
from .sources import Data, Reading

EMPTY_PROMPT = [{"role": "user", "content": ""}]


def asked(row: Row) -> str:
    """With no environment, the model can tell tasks apart by nothing but their prompts."""
    return normal_digest([prompts.key(prompts.opening(row, row["prompt"])).hex(), expected(row)])


def scenarios(
    train_data: Data | None,
    eval_data: Data | Mapping[str, Data] | None,
    fraction: float,
    factories: list[str | None],
    reading: Reading,
    *,
    has_tools: bool = False,
    are_prompts: bool = True,
) -> list[Scenario]:
    """One scenario for each environment, and one for each named set of held-out rows.

    Unless rows `are_prompts`, none of their columns means anything here.
    """
    routed, has_environment = bool(factories) and None not in factories, bool(factories)
    columns, make_prompt = Columns(), prompts.maker(reading)

    def check(row: Row) -> bytes | None:
        if not are_prompts:
            return None
        key = prompts.checked_key(row, has_environment=has_environment, has_tools=has_tools or has_environment)
        if routed and row.get("environment") not in factories:
            raise InputError(f"its `environment` is {row.get('environment')!r}, and must be one of {factories}")
        return key

    def read(data: Data, name: str) -> Table:
        # The subset and the revision are those of the training rows' dataset.
        own = (
            reading
            if isinstance(data, str | os.PathLike) and data == train_data
            else replace(reading, subset=None, revision=None)
        )
        if table := Table(sources.parts(data, name, own, is_eval=name != "train_dataset"), columns, make_prompt, check):
            return table
        raise InputError(f"{data if isinstance(data, str | os.PathLike) else name} has no rows")

    if eval_data is None and reading.eval_split is not None:
        eval_data = train_data
    named = {} if eval_data is None else eval_data if isinstance(eval_data, Mapping) else {"": eval_data}
    for name in ("subset", "split", "revision", "eval_split"):
        owners = named.values() if name == "eval_split" else [train_data]
        if getattr(reading, name) is not None and not any(map(sources.has_splits, owners)):
            raise InputError(f'{name} is for a dataset that is given by its name, as in train_dataset="openai/gsm8k"')
    if train_data is not None:
        train = read(train_data, "train_dataset")
    elif factories == [None]:
        log.warning(
            "with no train_dataset, nothing makes a group's episodes start alike and no task is held out. Pass rows "
            "such as [{'seed': n} for n in range(1000)], and draw from that seed in `reset`."
        )
        train, fraction = read([{"prompt": EMPTY_PROMPT}], "train_dataset"), 0
    else:
        raise InputError("train_dataset is required, unless there is a single environment_factory")
    tables = {name: read(data, f"eval_dataset {name}".strip()) for name, data in named.items()}
    columns.warn()

    every = [train, *tables.values()]
    # An environment's tasks often share their prompts, and differ in the columns that `reset` reads.
    by_prompt = are_prompts and (not factories or rows.prompts_mostly_differ(every))
    for table in every:
        table.widen()
        if not by_prompt:
            table.key_whole_rows()
    held_out = {name: Rows(table, range(len(table)), is_eval=True) for name, table in tables.items()}
    if held_out:
        trained = rows.without(train, tables.values())
    else:
        trained, held_out[""] = rows.hold_out(train, fraction)

    splits: defaultdict[str, list[Sequence[Row]]] = defaultdict(lambda: [(), ()])
    for split, name, part in [(0, "", trained), *((1, name, part) for name, part in held_out.items())]:
        for scenario, own in (_by_environment(part) if routed and not name else {name or "default": part}).items():
            if own:
                splits[scenario][split] = own
    return [Scenario(name, parts[0], parts[1]) for name, parts in splits.items()]


def _by_environment(part: Rows) -> dict[str, Rows]:
    names = [row["environment"] for batch in part.table.batches() for row in batch]
    indices = defaultdict(list)
    for index in part.indices:
        indices[names[index]].append(index)
    return {name: Rows(part.table, own, is_eval=part.is_eval) for name, own in indices.items()}


class Guesses(Sequence[str]):
    """The answer of each training row, or none if the first few have none."""

    def __init__(self, scenarios: Sequence[Scenario]) -> None:
        self._parts = [it.train for it in scenarios if any(map(guess, islice(it.train, 100)))]

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def __getitem__(self, at: Any) -> Any:
        for part in self._parts:
            if at < len(part):
                return guess(part[at])
            at -= len(part)
        raise IndexError(at)
