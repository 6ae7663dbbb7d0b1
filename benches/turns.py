"""A step of an eight-turn environment, against TRL with a rollout function. Both play the same tasks on one server."""

import json
import sys
from pathlib import Path

from figures import Result, cost_row
from runs import execute, fail, serving
from sides import Timing, step_rows, time_trl, time_troupe, trl_command, warm_troupe

RUN_FILE = Path(__file__).with_name("eight-turns.toml")
TARGET = 12.0
TURNS = 8
# The two sides sample differently, so their episodes are alike only on average.
MOST_LENGTH_RATIO = 1.25
# A reply that runs on ends its episode early. Such a round is not counted, and the next seed is played instead.
SPARE_SEEDS = 8


def play_round(learner: Path, run_file: Path, address: str, seed: int) -> tuple[Timing, Timing] | str:
    """One step of each side, since TRL's takes a minute; or why the round does not count."""
    settings = {"seed": seed, "env.urls": json.dumps([f"http://{address}"])}
    warm_troupe(learner, run_file, settings)
    own = time_troupe(learner, run_file, 1, settings)
    if own.mean("turns_mean") != TURNS:
        return f"with seed {seed}, Troupe's episodes had {own.mean('turns_mean'):g} turns on average"
    flags = {"seed": seed, "address": address, "tasks": ",".join(map(str, own.tasks))}
    other = time_trl(trl_command("trl_turns.py", run_file, flags))
    if other.mean("turns_mean") != TURNS:
        return f"with seed {seed}, TRL's episodes had {other.mean('turns_mean'):g} turns on average"
    if own.mean("prompt_tokens_mean") != other.mean("prompt_tokens_mean"):
        fail("Troupe and TRL made prompts of different lengths from the same task")
    return own, other


def measure(learner: Path, rounds: int, run_file: Path = RUN_FILE) -> Result:
    played: list[tuple[Timing, Timing]] = []
    short: list[str] = []
    # Like Troupe's warming run, this brings TRL's files into memory.
    execute([sys.executable, Path(__file__).with_name("trl_turns.py"), "--help"])
    with serving(Path(__file__).with_name("turns_env.py")) as address:
        while len(played) < rounds:
            outcome = play_round(learner, run_file, address, len(played) + len(short))
            if isinstance(outcome, str):
                short.append(outcome)
            else:
                played.append(outcome)
            if len(short) > SPARE_SEEDS:
                fail(f"the episodes do not last {TURNS} turns: {'; '.join(short)}")
    ours, theirs = (list(side) for side in zip(*played, strict=True))
    turns = [[run.mean("turns_mean") for run in side] for side in (ours, theirs)]
    tokens = [[run.mean("episode_tokens") / run.mean("episodes") for run in side] for side in (ours, theirs)]
    length = cost_row("Eight turns: an episode", "tokens in all", tokens[0], tokens[1])
    if not 1 / MOST_LENGTH_RATIO <= length.ratio <= MOST_LENGTH_RATIO:
        fail(f"the episodes are too unlike to compare: Troupe's had {tokens[0]} tokens, and TRL's {tokens[1]}")
    rows = [*step_rows("Eight turns", ours, theirs, TARGET), length]
    notes = [f"A round of eight turns was not counted: {reason}." for reason in short]
    return Result([*rows, cost_row("Eight turns: an episode", "turns", turns[0], turns[1])], notes)
