"""Reads a run directory while a learner writes it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from .._errors import InputError

FORMAT = 1


def read_json(path: Path) -> Any:
    """What the file holds, or None if there is none. A learner replaces these files whole."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None


@dataclass(frozen=True)
class Notice:
    """`wandb.json`, which a learner writes when it has rolled the directory back, and again when it ends."""

    project: str
    entity: str | None
    name: str | None
    id: str
    incarnation: str
    state: str

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / "wandb.json"
        stored = read_json(path)
        if stored is None:
            return None
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise InputError(f"{path} is not of format {FORMAT}; install the package of the learner's release")
        return cls(*(stored[field.name] for field in fields(cls)))

    def is_of_same_learner(self, other: "Notice | None") -> bool:
        return other is not None and other.incarnation == self.incarnation


@dataclass(frozen=True)
class Row:
    """A step's numbers or an evaluation's, under the names that TensorBoard has for them."""

    step: int
    evaluation: bool
    values: dict[str, float]

    @property
    def position(self) -> int:
        """Its place in the run: a step comes before its evaluation, and that before the next step."""
        return 2 * self.step + self.evaluation


def flatten(name: str, value: object) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from flatten(f"{name}/{key}", inner)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield name, value


class Log:
    """One log, from its first line."""

    def __init__(self, path: Path, *, evaluation: bool) -> None:
        self.path, self.evaluation, self.offset = path, evaluation, 0
        self.stop_reasons: dict[str, int] = {}

    def read(self) -> list[Row]:
        """The whole lines that are new. One that is damaged is passed over."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            whole = file.read().rpartition(b"\n")
        self.offset += len(whole[0]) + len(whole[1])
        rows = []
        for text in whole[0].splitlines():
            try:
                line = json.loads(text)
                step = line.pop("step")
            except (ValueError, KeyError, AttributeError, TypeError):
                continue
            line.pop("unix_time", None)
            # One that a step lacks is 0 there, or its curve would bridge that step.
            self.stop_reasons = line["stop_reasons"] = dict.fromkeys(self.stop_reasons, 0) | line["stop_reasons"]
            rows.append(Row(step, self.evaluation, dict(flatten("eval" if self.evaluation else "train", line))))
        return rows


class Logs:
    """The steps and the evaluations, in the order that they happened."""

    def __init__(self, folder: Path) -> None:
        self.steps = Log(folder / "metrics.jsonl", evaluation=False)
        self.evaluations = Log(folder / "eval.jsonl", evaluation=True)
        self.last_step = 0
        self.early: list[Row] = []

    def read(self) -> list[Row]:
        steps = self.steps.read()
        self.last_step = steps[-1].step if steps else self.last_step
        # A step and its evaluation may both have been logged between the two reads.
        evaluations = self.early + self.evaluations.read()
        self.early = [row for row in evaluations if row.step > self.last_step]
        due = [row for row in evaluations if row.step <= self.last_step]
        return sorted(steps + due, key=lambda row: row.position)
