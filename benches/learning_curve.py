"""Train a run file with three seeds, and check that it learns while the sampler stays close to the learner.

python benches/learning_curve.py --learner target/release/learner RUN.toml

Prints a Markdown table, then a line of JSON. Exits with 1 if the target is missed, and with 2 if a run fails.
"""

import argparse
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean

from runs import fail, machine, print_table, run_learner

SEEDS = (0, 1, 2)
SEEDS_NEEDED = 2
TARGET_REWARD = 0.65
MAX_SAMPLER_KL = 0.01


@dataclass(frozen=True)
class Curve:
    seed: int
    reward_by_step: dict[int, float]
    seconds_to_target: float | None
    """Training time, without evaluation, up to the first score of `TARGET_REWARD`."""
    sampler_kl_mean: float
    sampler_kl_max: float

    def passes(self) -> bool:
        return self.seconds_to_target is not None and self.sampler_kl_mean < MAX_SAMPLER_KL

    def row(self, steps: list[int]) -> list[str]:
        return [
            str(self.seed),
            *(f"{self.reward_by_step[step]:.3f}" for step in steps),
            "never" if self.seconds_to_target is None else f"{self.seconds_to_target:.0f} s",
            f"{self.sampler_kl_mean:.4f}",
            f"{self.sampler_kl_max:.4f}",
        ]


def train(learner: Path, run_file: Path, seed: int) -> Curve:
    run = run_learner(learner, run_file, {"seed": seed})
    rewards = {line["step"]: line["reward_mean"] for line in run.evals}
    # A step that skips every group may have no figure.
    kl = [line["sampler_kl"] for line in run.metrics if line["sampler_kl"] is not None]
    if not rewards:
        fail(f"{run_file} evaluates nothing: set eval.every")
    if not kl:
        fail(f"no step of seed {seed} reported a sampler_kl")
    clock = {0: 0.0} | {line["step"]: line["wall_seconds"] for line in run.metrics}
    seconds = min((clock[step] for step, reward in rewards.items() if reward >= TARGET_REWARD), default=None)
    return Curve(seed, rewards, seconds, mean(kl), max(kl))


def enough_pass(curves: list[Curve]) -> bool:
    return sum(curve.passes() for curve in curves) >= SEEDS_NEEDED


def print_curves(curves: list[Curve], run_file: Path) -> None:
    passed = sum(curve.passes() for curve in curves)
    met = enough_pass(curves)
    steps = sorted(curves[0].reward_by_step)
    print(f"{machine()}. Held-out reward_mean on {run_file.name}.\n")
    print_table(
        ["Seed", *(f"Step {step}" for step in steps), f"Time to {TARGET_REWARD}", "Mean sampler_kl", "Largest"],
        (curve.row(steps) for curve in curves),
    )
    print(
        f"{passed} of {len(SEEDS)} seeds reached {TARGET_REWARD} with a mean sampler_kl under {MAX_SAMPLER_KL}. "
        f"Target of {SEEDS_NEEDED}: {'met' if met else 'MISSED'}.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("--learner", type=Path, required=True, help="the learner binary")
    args = parser.parse_args()

    curves = [train(args.learner, args.run_file, seed) for seed in SEEDS]
    met = enough_pass(curves)
    print_curves(curves, args.run_file)
    print(json.dumps({"machine": machine(), "curves": [asdict(curve) for curve in curves], "met": met}))
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
