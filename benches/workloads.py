"""routing.toml and gsm8k.toml against TRL: a step, peak memory, and the start."""

import sys
from collections.abc import Mapping
from pathlib import Path

from against_trl import TARGETS, Comparison
from figures import Result, Row, cost_row
from residency import watch
from runs import execute, run_learner
from sides import Timing, step_rows, time_trl, time_troupe, trl_command, warm_troupe

START_TARGET = 3.0
ROUTING_STEPS, GSM8K_STEPS = 4, 2
# The second step is the first with the optimizer's state.
WEIGHED_STEPS = 2


class Routing:
    """Gathers rounds. TRL trains every group in any case, so a round can be the start of a longer run of TRL's."""

    def __init__(self, learner: Path, run_file: Path, weighings: int) -> None:
        self.learner, self.run_file, self.weighings = learner, run_file, weighings
        self.ours: list[Timing] = []
        self.theirs: list[Timing] = []
        self.peaks: tuple[list[float], list[float]] = ([], [])

    def weigh(self, seed: int) -> None:
        """In runs of their own: reading a process's mappings slows it, and TRL is timed with a greedier allocator.

        Troupe runs the whole file, evaluations and all. TRL runs only its first steps, which can but lower its peak.
        """
        settings = {"seed": seed, "train.uniform_groups": "train", "device": "cpu"}
        self.peaks[0].append(run_learner(self.learner, self.run_file, settings, watch=watch).peak_rss_mib)
        flags = {"seed": seed, "steps": WEIGHED_STEPS, "eval-every": 0}
        self.peaks[1].append(execute(trl_command("trl_peer.py", self.run_file, flags), watch=watch).peak_rss_mib)

    def round(self, seed: int, longer: Mapping[str, object] | None = None) -> Timing:
        """Gives the whole of TRL's run, whose flags are `longer` if there are any."""
        # What comes just before a timed start also brings its files into memory.
        warm_troupe(self.learner, self.run_file)
        if len(self.ours) < self.weighings:
            self.weigh(seed)
        else:
            execute([sys.executable, Path(__file__).with_name("trl_peer.py"), "--help"])
        own = time_troupe(self.learner, self.run_file, ROUTING_STEPS, {"seed": seed})
        flags = {"seed": seed, **(longer or {"steps": ROUTING_STEPS, "eval-every": 0})}
        run = time_trl(trl_command("trl_peer.py", self.run_file, flags), cached=True)
        self.ours.append(own)
        self.theirs.append(run.first(ROUTING_STEPS))
        return run

    def result(self) -> Result:
        both, targets = (self.ours, self.theirs), TARGETS["routing"]
        ended = [[run.first_step_ended() for run in side] for side in both]
        began = [[run.first_step_began() for run in side] for side in both]
        return Result(
            [
                *step_rows("routing", *both, targets["step_seconds"]),
                cost_row("routing: peak memory", "MiB", *self.peaks, targets["peak_rss_mib"]),
                cost_row("routing: launch to the end of step 1", "s", ended[0], ended[1], START_TARGET),
                cost_row("routing: launch to the start of step 1", "s", began[0], began[1], START_TARGET),
            ]
        )


def comparisons(rows: list[Row]) -> list[Comparison]:
    figures = {"a step": "step_seconds", "peak memory": "peak_rss_mib", "an episode": "completion_tokens"}
    names = {f"{name}: {label}": (name, figure) for name in TARGETS for label, figure in figures.items()}
    return [
        Comparison(*names[row.work], row.troupe, row.other, row.ratios, row.ratio, row.target, row.met())
        for row in rows
        if row.work in names
    ]


def gsm8k(learner: Path, run_file: Path, rounds: int) -> Result:
    warm_troupe(learner, run_file)
    ours, theirs = [], []
    for seed in range(rounds):
        ours.append(time_troupe(learner, run_file, GSM8K_STEPS, {"seed": seed}))
        flags = {"seed": seed, "steps": GSM8K_STEPS, "eval-every": 0}
        theirs.append(time_trl(trl_command("trl_peer.py", run_file, flags)))
    return Result(step_rows("gsm8k", ours, theirs, TARGETS["gsm8k"]["step_seconds"]))
