"""Compares `match = "math"` with the math-verify package, on pairs of an answer and a reply.

Each line of ROWS has an `answer` in LaTeX, and may have a worked `solution` and a list of a model's `replies`.
"""

import argparse
import json
import logging
import random
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from math_verify import parse, verify

LEAST_AGREEMENT = 0.98
# Every such reply is right, and math-verify refuses about a third. They are counted apart, and also in "all".
UNBOXED_SOLUTION = "solution, box removed"
FRACTION = r"\\[dt]?frac\{(\d+)\}\{(\d+)\}"
BOXED = ["\\boxed{@}", "So the result is $\\boxed{@}$.", "After 3 steps we have\n\\[\n\\boxed{@}\n\\]\nas required."]
UNBOXED = ["The answer is $@$.", "We try 7 first. That fails, so we get \\(@\\).", "Final answer: $@$"]
PLAIN = ["@", "The answer is @.", "There are 12 cases, which leaves **@**", "Adding 4 and 9 first.\n#### @"]


class Pair(NamedTuple):
    kind: str
    answer: str
    reply: str


def decimal(match: re.Match[str]) -> str:
    value = Fraction(int(match[1]), int(match[2]))
    return str(float(value)) if 10**6 % value.denominator == 0 else match[0]


def respellings(answer: str) -> list[str]:
    """Other ways to write the same value."""
    rules: list[tuple[str, Any]] = [
        (r"\\frac", r"\\dfrac"),
        (r"\\frac\{(\d)\}\{(\d)\}", r"\\frac\1\2"),
        (rf"(?<![\d ]){FRACTION}$", r"\1/\2"),
        (rf"(?<![\d ]){FRACTION}$", decimal),
        (FRACTION, lambda it: f"\\frac{{{2 * int(it[1])}}}{{{2 * int(it[2])}}}"),
        (r"^(\d+)\\sqrt\{(\d+)\}$", lambda it: f"\\sqrt{{{int(it[1]) ** 2 * int(it[2])}}}"),
        (r"\\sqrt\{(\d)\}", r"\\sqrt\1"),
        (r"\\left|\\right", ""),
        (r"^\((.*)\)$", r"\\left( \1 \\right)"),
        (r" *([+=]) *", r" \1 "),
        (r"^(\w+) ?\+ ?(\w+)$", r"\2 + \1"),
        (r"^(-?\d+), *(-?\d{1,2})$", r"\2, \1"),
        (r"\^\\circ|\^\{\\circ\}|\\\$|\\%|(?<=\d)\s*\\(text|mbox)\{[^}]*\}(\^2)?$", ""),
        (r",\\!|\{,\}", ""),
        (r"^[a-z] ?= ?", ""),
        (r"^\\text\{(.*)\}$", r"\1"),
        (r"pmatrix", "bmatrix"),
        (r"^-?\d+$", r"\g<0>.0"),
        (r"^-?\d+$", r"x = \g<0>"),
        (r"^\d+$", r"\g<0> \\text{ units}"),
        (r"^\d+$", lambda it: f"\\frac{{{3 * int(it[0])}}}{{3}}"),
        (r"^[1-9]\d{3,}$", lambda it: f"{int(it[0]):,}"),
        (r"^\d*\.\d+$", lambda it: "\\frac{{{}}}{{{}}}".format(*Fraction(it[0]).as_integer_ratio())),
    ]
    return sorted({re.sub(pattern, to, answer) for pattern, to in rules} - {answer}) or [answer]


def near_misses(answer: str, rng: random.Random) -> list[str]:
    """Small changes, nearly all of which give another value."""
    changed = {f"-{answer}".removeprefix("--"), f"\\sqrt{{{answer}}}", f"\\frac{{1}}{{{answer}}}"}
    if numbers := list(re.finditer(r"\d+", answer)):
        at = rng.choice(numbers)
        changed |= {answer[: at.start()] + str(it) + answer[at.end() :] for it in (int(at[0]) + 1, int(at[0]) * 10)}
    rules = [
        (FRACTION, r"\\frac{\2}{\1}"),
        (r"\\pi|\\sqrt", ""),
        (r"\+", "-"),
        (r"\]", ")"),
        (r"^\(([^,]*),([^,]*)\)$", r"(\2,\1)"),
    ]
    return sorted((changed | {re.sub(pattern, to, answer, count=1) for pattern, to in rules}) - {answer})


def without_boxes(text: str) -> str:
    inside = r"[^{}]*"
    for _ in range(4):
        inside = rf"(?:[^{{}}]|\{{{inside}\}})*"
    return re.sub(rf"\\boxed\{{({inside})\}}", r"\1", text)


def pairs(rows: list[dict[str, Any]], rng: random.Random) -> Iterator[Pair]:
    def boxed(expression: str) -> str:
        return rng.choice(BOXED).replace("@", expression)

    def unboxed(expression: str) -> str:
        is_plain = re.fullmatch(r"-?[\d./]+", expression)
        return rng.choice(PLAIN if is_plain else UNBOXED).replace("@", expression)

    for row in rows:
        answer, other = row["answer"], rng.choice(rows)
        right, wrong = respellings(answer), near_misses(answer, rng)
        yield Pair("as written", answer, boxed(answer))
        for spelling in rng.sample(right, min(2, len(right))):
            yield Pair("respelt", answer, boxed(spelling))
        for miss in rng.sample(wrong, 2):
            yield Pair("near miss", answer, boxed(miss))
        yield Pair("unboxed", answer, unboxed(rng.choice([answer, *right])))
        yield Pair("unboxed near miss", answer, unboxed(rng.choice(wrong)))
        yield Pair("another row's", answer, other.get("solution") or boxed(other["answer"]))
        candidates = [rng.choice(wrong), answer]
        rng.shuffle(candidates)
        hedge = rng.choice(
            ["\\boxed{{{}, {}}}", "\\boxed{{{} \\text{{ or }} {}}}", "$\\boxed{{{}}}$ or $\\boxed{{{}}}$"]
        )
        yield Pair("hedge", answer, hedge.format(*candidates))
        if "solution" in row:
            yield Pair("worked solution", answer, row["solution"])
            yield Pair(UNBOXED_SOLUTION, answer, without_boxes(row["solution"]))
        for reply in row.get("replies", []):
            yield Pair("model's reply", answer, reply)


def troupe(program: Path, made: list[Pair]) -> list[bool]:
    lines = "".join(json.dumps([pair.answer, pair.reply]) + "\n" for pair in made)
    said = subprocess.run([program], input=lines, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in said.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verdicts", type=Path, help="the built example of troupe-maths")
    parser.add_argument("rows", type=Path)
    args = parser.parse_args()
    logging.getLogger("math_verify").setLevel(logging.ERROR)

    rows = [json.loads(line) for line in args.rows.read_bytes().splitlines()]
    made = list(dict.fromkeys(pairs(rows, random.Random(1))))
    count, agreed, we_pay, they_pay = (Counter[str]() for _ in range(4))
    for pair, ours in zip(made, troupe(args.verdicts, made), strict=True):
        theirs = verify(parse(f"${pair.answer}$"), parse(pair.reply))
        for kind in [pair.kind, "all"] + ["all but those"] * (pair.kind != UNBOXED_SOLUTION):
            count[kind] += 1
            agreed[kind] += ours == theirs
            we_pay[kind] += ours
            they_pay[kind] += theirs
        if ours != theirs:
            who = "only Troupe pays" if ours else "only math-verify pays"
            print(f"{who} ({pair.kind}): {pair.answer}  <-  {' '.join(pair.reply[-120:].split())}")

    print(f"\n{'kind':22}{'pairs':>7}{'Troupe pays':>13}{'oracle pays':>13}{'agree':>7}")
    for kind in sorted(count, key=lambda kind: (kind.startswith("all"), kind == UNBOXED_SOLUTION, kind == "all", kind)):
        share = agreed[kind] / count[kind]
        print(f"{kind:22}{count[kind]:7}{we_pay[kind]:13}{they_pay[kind]:13}{agreed[kind]:7}{share:9.2%}")
    if agreed["all but those"] < LEAST_AGREEMENT * count["all but those"]:
        sys.exit(f"error: they agree on less than {LEAST_AGREEMENT:.0%}")


if __name__ == "__main__":
    main()
