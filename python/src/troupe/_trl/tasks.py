"""Makes scenarios of a dataset's rows."""

from collections import defaultdict
from collections.abc import Mapping

from .._environment import Scenario
from .._errors import InputError, log
from .._identity import ANSWER_COLUMNS, expected, normal_digest
from . import rows
from .rows import Data, Row

EMPTY_PROMPT = [{"role": "user", "content": ""}]


def asked(row: Row) -> str:
    """With no environment, the model can tell tasks apart by nothing but their prompts."""
    return normal_digest([rows.prompt_key(row), expected(row)])


def scenarios(
    train_data: Data | None,
    eval_data: Data | Mapping[str, Data] | None,
    fraction: float,
    factories: list[str | None],
    encoding: str,
) -> list[Scenario]:
    """One scenario for each environment, and one for each named set of held-out rows."""
    routed = bool(factories) and None not in factories

    def check(row: Row) -> None:
        rows.check_prompt(row, has_environment=bool(factories))
        if routed and row.get("environment") not in factories:
            raise InputError(f"its `environment` is {row.get('environment')!r}, and must be one of {factories}")

    if train_data is not None:
        train = rows.read(train_data, "train_dataset", check, encoding)
    elif factories == [None]:
        log.warning(
            "with no train_dataset, nothing makes a group's episodes start alike and no task is held out. Pass rows "
            "such as [{'seed': n} for n in range(1000)], and draw from that seed in `reset`."
        )
        train, fraction = [{"prompt": EMPTY_PROMPT}], 0
    else:
        raise InputError("train_dataset is required, unless there is a single environment_factory")
    named = {} if eval_data is None else eval_data if isinstance(eval_data, Mapping) else {"": eval_data}
    held_out = {name: rows.read(data, f"eval_dataset {name}".strip(), check, encoding) for name, data in named.items()}
    every_held_out = [row for part in held_out.values() for row in part]
    rows.fill_columns(train + every_held_out)

    # An environment's tasks often share their prompts, and differ in the columns that `reset` reads.
    by_prompt = not factories or rows.prompts_mostly_differ(train + every_held_out)
    key = rows.prompt_key if by_prompt else normal_digest
    if held_out:
        train = rows.without(train, every_held_out, key)
    else:
        train, held_out[""] = rows.hold_out(train, fraction, key)

    splits: defaultdict[str, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    for split, name, part in [(0, "", train), *((1, name, part) for name, part in held_out.items())]:
        for row in part:
            splits[name or (row["environment"] if routed else "default")][split].append(row)
    return [Scenario(name, *parts) for name, parts in splits.items()]


def guesses(train: list[Row]) -> list[str]:
    for column in ANSWER_COLUMNS:
        if answers := [str(row[column]) for row in train if isinstance(row.get(column), str | int | float)]:
            return answers
    return []
