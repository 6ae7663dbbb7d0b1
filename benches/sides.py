"""Times the steps of Troupe and of TRL in the same terms."""

import json
import os
import sys
import time
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median

from figures import Row, cost_row
from runs import Record, cores, execute, run_learner

# glibc returns large tensors to the kernel and faults them in again, which slows TRL. These settings stop that, at a
# cost in memory. So TRL is timed with them and weighed without them: its best on both counts.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(8 << 30), "MALLOC_TOP_PAD_": str(256 << 20)}
# A timed run finds its model cached, and waits for no hub.
CACHED = {"HF_HUB_OFFLINE": "1"}
# TRL runs groups with equal rewards through the model, so Troupe may not skip them.
LIKE_TRL = {"train.uniform_groups": "train", "eval.every": 0, "device": "cpu"}


@dataclass(frozen=True)
class Timing:
    launched: float
    steps: list[Record]
    """Each has `seconds`, `cpu_seconds`, `episodes`, `completion_tokens_mean`, and the `unix_time` of its end."""
    evals: list[Record] = field(default_factory=list)
    tasks: list[int] = field(default_factory=list)
    """The seed of each that Troupe played."""

    def first(self, steps: int) -> "Timing":
        return Timing(self.launched, self.steps[:steps])

    def step_seconds(self) -> float:
        return float(median(step["seconds"] for step in self.steps))

    def first_step_ended(self) -> float:
        return float(self.steps[0]["unix_time"] - self.launched)

    def first_step_began(self) -> float:
        return float(self.first_step_ended() - self.steps[0]["seconds"])

    def mean(self, name: str) -> float:
        return float(mean(step[name] for step in self.steps))

    def per_token(self, name: str) -> float:
        """For each token that the policy wrote."""
        return self.mean(name) / float(mean(step["episodes"] * step["completion_tokens_mean"] for step in self.steps))


class CpuClock:
    """A child's CPU time by the time of day, from a counter that costs it nothing to have read."""

    def __init__(self) -> None:
        self.readings: list[tuple[float, float]] = []

    def watch(self, pid: int) -> float:
        while True:
            state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            self.readings.append((time.time(), (int(fields[10]) + int(fields[11])) / os.sysconf("SC_CLK_TCK")))
            if state == "Z":
                return 0
            time.sleep(0.05)

    def at(self, when: float) -> float:
        index = min(max(bisect(self.readings, (when, 0.0)), 1), len(self.readings) - 1)
        (before, least), (after, most) = self.readings[index - 1 : index + 1]
        return least + (most - least) * (when - before) / (after - before)


def warm_troupe(learner: Path, run_file: Path, settings: Mapping[str, object] | None = None) -> None:
    """The least run that downloads the model, and caches its int8 copy."""
    least = {"train.steps": 1, "train.groups_per_step": 1, "train.group_size": 2, "sampling.max_new_tokens": 1}
    run_learner(learner, run_file, {**LIKE_TRL, **least, **(settings or {})})


def time_troupe(learner: Path, run_file: Path, steps: int, settings: Mapping[str, object]) -> Timing:
    clock = CpuClock()
    run = run_learner(learner, run_file, {**LIKE_TRL, "train.steps": steps, **settings}, CACHED, clock.watch)
    timed = []
    for line, seconds in zip(run.metrics, run.step_seconds(), strict=True):
        used = clock.at(line["unix_time"]) - clock.at(line["unix_time"] - seconds)
        timed.append(line | {"seconds": seconds, "cpu_seconds": used})
    return Timing(run.launched, timed, tasks=[group["task"]["seed"] for group in run.ledger])


def trl_command(script: str, run_file: Path, flags: Mapping[str, object]) -> list[str | Path]:
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    return [sys.executable, Path(__file__).with_name(script), run_file, *words]


def time_trl(command: Sequence[str | Path], cached: bool = False) -> Timing:
    finished = execute(command, KEEP_MEMORY | (CACHED if cached else {}))
    result = json.loads(finished.stdout.splitlines()[-1])
    return Timing(finished.launched, result["steps"], result["evals"])


def step_rows(name: str, ours: list[Timing], theirs: list[Timing], target: float) -> list[Row]:
    """A step's time, and what a trained token costs. A core that is paid for may also stand idle, so that is apart."""
    both = (ours, theirs)
    steps = [[run.step_seconds() for run in side] for side in both]
    used = [[run.per_token("cpu_seconds") for run in side] for side in both]
    held = [[run.per_token("seconds") * cores() for run in side] for side in both]
    written = [[run.mean("completion_tokens_mean") for run in side] for side in both]
    return [
        cost_row(f"{name}: a step", "s", steps[0], steps[1], target),
        cost_row(f"{name}: a trained token", "core-seconds used", used[0], used[1]),
        cost_row(f"{name}: a trained token", "cores x seconds", held[0], held[1]),
        cost_row(f"{name}: an episode", "tokens written", written[0], written[1]),
    ]
