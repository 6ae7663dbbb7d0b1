"""Training time to a held-out score, against TRL: the median of three seeds on each side, without evaluation."""

import io
import math
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

from figures import Result, Row
from learning_curve import MAX_SAMPLER_KL, SEEDS, SEEDS_NEEDED, TARGET_REWARD, Curve, print_curves, train
from runs import fail, print_table
from sides import Timing, time_trl, trl_command

TARGET = 12.0

RunTrl = Callable[[int, Mapping[str, object]], Timing]


@dataclass(frozen=True)
class PeerCurve:
    seed: int
    reward_by_step: dict[int, float]
    seconds: float
    reached: bool
    """If not, `seconds` is how long it trained, and the time to the score is more."""

    @staticmethod
    def of(seed: int, run: Timing) -> "PeerCurve":
        rewards = {score["step"]: score["reward_mean"] for score in run.evals}
        step = min((step for step, reward in rewards.items() if reward >= TARGET_REWARD), default=None)
        return PeerCurve(seed, rewards, sum(line["seconds"] for line in run.steps[:step]), step is not None)

    def row(self, steps: list[int]) -> list[str]:
        scores = (f"{self.reward_by_step[step]:.3f}" if step in self.reward_by_step else "" for step in steps)
        return [str(self.seed), *scores, f"{'' if self.reached else '> '}{self.seconds:.0f} s"]


def peer_flags(finished: list[PeerCurve]) -> dict[str, object]:
    # The untrained model is the same for every seed.
    flags: dict[str, object] = {"stop-at-reward": TARGET_REWARD, "eval-base": "never" if finished else "after"}
    if len(finished) == len(SEEDS) - 1:
        # Once it is the slowest of the three, the last seed cannot change the median.
        flags["stop-after-seconds"] = max(curve.seconds for curve in finished)
    return flags


def summarize(ours: list[Curve], theirs: list[PeerCurve], run_file: Path) -> Result:
    own = [math.inf if curve.seconds_to_target is None else curve.seconds_to_target for curve in ours]
    other = [curve.seconds for curve in theirs]
    if 0 in own or 0 in other:
        fail(f"the untrained model already scores {TARGET_REWARD} on {run_file}, so there is no time to compare")
    ratios = [slow / fast for fast, slow in zip(own, other, strict=True)]
    work = f"routing: training to {TARGET_REWARD} held out, median of {len(SEEDS)} seeds"
    passed = float(sum(curve.passes() for curve in ours))
    learns = f"routing: seeds that reach it with sampler_kl under {MAX_SAMPLER_KL}"
    share = passed / SEEDS_NEEDED
    rows = [
        Row(work, "s", own, "TRL", other, ratios, median(other) / median(own), TARGET),
        Row(learns, "count", [passed], "those needed", [SEEDS_NEEDED], [share], share, 1),
    ]
    steps = sorted({step for curve in theirs for step in curve.reward_by_step})
    with redirect_stdout(io.StringIO()) as text:
        print_curves(ours, run_file)
        print("The same for TRL, which stops at that score, or when its seed can no longer change the median.\n")
        header = ["Seed", *(f"Step {step}" for step in steps), f"Time to {TARGET_REWARD}"]
        print_table(header, (curve.row(steps) for curve in theirs))
        print("As the run file has it, Troupe skips groups with equal rewards, which TRL cannot.", end=" ")
        print("That ratio is of the two medians, and its range is over seeds.", end=" ")
        if any(not curve.reached for curve in theirs):
            bound = any(not curve.reached and curve.seconds <= median(other) for curve in theirs)
            print(f"A time with > is counted as it stands, so {'the ratio' if bound else 'its seed'} is understated.")
    details = {"troupe": [asdict(curve) for curve in ours], "trl": [asdict(curve) for curve in theirs]}
    return Result(rows, [text.getvalue().strip()], details)


def measure(learner: Path, run_file: Path, run_trl: RunTrl | None, save: Callable[[Result], None]) -> Result:
    """`run_trl` lets another part share TRL's runs. A seed takes many minutes, so each is given to `save`."""
    ours: list[Curve] = []
    theirs: list[PeerCurve] = []
    for seed in SEEDS:
        ours.append(train(learner, run_file, seed))
        flags = peer_flags(theirs)
        run = (
            run_trl(seed, flags) if run_trl else time_trl(trl_command("trl_peer.py", run_file, flags | {"seed": seed}))
        )
        theirs.append(PeerCurve.of(seed, run))
        save(Result(details=summarize(ours, theirs, run_file).details))
    return summarize(ours, theirs, run_file)
