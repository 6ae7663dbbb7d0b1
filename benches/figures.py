"""The rows of the speed table: a ratio with its spread, held against a target."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median

from runs import Record, print_table


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    troupe: list[float]
    against: str
    other: list[float]
    ratios: list[float]
    ratio: float
    target: float | None = None
    at_most: bool = False
    """Whether the target is a ceiling."""

    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.ratio <= self.target if self.at_most else self.ratio >= self.target

    def cells(self) -> list[str]:
        spread = f" ({min(self.ratios):.2f} to {max(self.ratios):.2f})" if len(self.ratios) > 1 else ""
        verdict = "met" if self.met() else "MISSED"
        return [
            f"{self.work}, {self.unit}",
            figure(median(self.troupe)),
            self.against,
            figure(median(self.other)),
            f"{self.ratio:.2f}{spread}",
            "" if self.target is None else f"{'at most ' * self.at_most}{self.target:.3g}: {verdict}",
        ]


@dataclass
class Result:
    """What a part of the benchmark gives."""

    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Markdown, for under the table."""
    details: Record = field(default_factory=dict)
    """For the JSON alone."""


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def rate_row(
    work: str,
    unit: str,
    troupe: Sequence[float],
    against: str,
    other: Sequence[float],
    target: float | None = None,
    at_most: bool = False,
) -> Row:
    """Troupe's figure over the other, taken within each round, where a shared machine has had least time to drift."""
    ratios = [ours / theirs for ours, theirs in zip(troupe, other, strict=True)]
    return Row(work, unit, list(troupe), against, list(other), ratios, median(ratios), target, at_most)


def cost_row(work: str, unit: str, troupe: Sequence[float], trl: Sequence[float], target: float | None = None) -> Row:
    """TRL's figure over Troupe's, likewise."""
    ratios = [theirs / ours for ours, theirs in zip(troupe, trl, strict=True)]
    return Row(work, unit, list(troupe), "TRL", list(trl), ratios, median(ratios), target)


def print_rows(rows: Iterable[Row]) -> None:
    print_table(["Work", "Troupe", "Against", "Its figure", "Ratio (range)", "Target"], (row.cells() for row in rows))
