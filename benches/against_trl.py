"""Time Troupe and TRL's GRPOTrainer in turn on the same workloads, and hold the ratios against the targets.

python benches/against_trl.py --learner target/release/learner --workloads DIR --rounds 3

Prints a Markdown table, then a line of JSON. Exits with 1 if a target is missed, and with 2 if a run fails.
Needs requirements/peers.txt, Linux, and a machine that is doing nothing else.
"""

import argparse
import json
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean, median

from runs import execute, fail, machine, positive, print_table, run_learner
from shaped import SHAPES
from sides import KEEP_MEMORY

# For each workload, the least that TRL's figure may be as a multiple of Troupe's.
TARGETS = {"routing": {"step_seconds": 12.0, "peak_rss_mib": 3.0}, "gsm8k": {"step_seconds": 5.0}}
# The same with --shape.
SHAPED_TARGETS = {("routing", "qwen3.5-0.8b"): {"step_seconds": 8.0}}
LABELS = {"step_seconds": "median step, s", "peak_rss_mib": "peak RSS, MiB", "completion_tokens": "tokens a reply"}

Figures = dict[str, float]


@dataclass(frozen=True)
class Comparison:
    """One figure of one workload, with a value for each round."""

    workload: str
    figure: str
    troupe: list[float]
    trl: list[float]
    ratios: list[float]
    ratio: float
    target: float | None
    met: bool | None

    def row(self) -> list[str]:
        digits = 0 if self.figure == "peak_rss_mib" else 2
        return [
            self.workload,
            LABELS[self.figure],
            f"{median(self.troupe):.{digits}f}",
            f"{median(self.trl):.{digits}f}",
            f"{self.ratio:.2f} ({min(self.ratios):.2f} to {max(self.ratios):.2f})",
            "" if self.target is None else f"{self.target:g}: {'met' if self.met else 'MISSED'}",
        ]


def measure_troupe(learner: Path, run_file: Path, steps: int, device: str, model: str | None) -> Figures:
    # TRL runs groups with equal rewards through the model, so Troupe may not skip them.
    settings = {"train.steps": steps, "train.uniform_groups": "train", "eval.every": 0, "device": device}
    run = run_learner(learner, run_file, settings | ({"model.name": model} if model else {}))
    return {
        "step_seconds": median(run.step_seconds()),
        "peak_rss_mib": run.peak_rss_mib,
        "completion_tokens": mean(line["completion_tokens_mean"] for line in run.metrics),
    }


def measure_trl(
    peer: Path, run_file: Path, steps: int, device: str, model: str | None, tuning: Mapping[str, str]
) -> Figures:
    flags = ["--steps", str(steps), "--eval-every", "0", *(["--device", device] if device != "cpu" else [])]
    finished = execute([sys.executable, peer, run_file, *flags, *(["--model", model] if model else [])], tuning)
    result = json.loads(finished.stdout.splitlines()[-1])
    return {
        "step_seconds": result["median_step_seconds"],
        "peak_rss_mib": finished.peak_rss_mib,
        "completion_tokens": result["mean_completion_tokens"],
    }


def compare(
    learner: Path, peer: Path, run_file: Path, steps: int, rounds: int, device: str, shape: str | None = None
) -> list[Comparison]:
    # The targets are for the two workloads, on a CPU.
    targets = SHAPED_TARGETS.get((run_file.stem, shape), {}) if shape else TARGETS.get(run_file.stem, {})
    targets = targets if device == "cpu" else {}
    model = shape and execute([sys.executable, Path(__file__).with_name("reshaped.py"), shape]).stdout.strip()
    # TRL's memory takes a run of its own, so it is measured only where it has a target.
    weigh = "peak_rss_mib" in targets
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(measure_troupe(learner, run_file, steps, device, model))
        theirs.append(measure_trl(peer, run_file, steps, device, model, KEEP_MEMORY))
        if weigh:
            theirs[-1]["peak_rss_mib"] = measure_trl(peer, run_file, steps, device, model, {})["peak_rss_mib"]

    comparisons = []
    for figure in [*(targets or ["step_seconds"]), "completion_tokens"]:
        troupe, trl = [run[figure] for run in ours], [run[figure] for run in theirs]
        # Ratios are taken within a round, where a shared machine's speed has had the least time to drift.
        ratios = [other / own for own, other in zip(troupe, trl, strict=True)]
        ratio, target = median(ratios), targets.get(figure)
        met = None if target is None else ratio >= target
        comparisons.append(Comparison(run_file.stem, figure, troupe, trl, ratios, ratio, target, met))
    return comparisons


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--learner", type=Path, required=True, help="the learner binary")
    work = parser.add_mutually_exclusive_group(required=True)
    work.add_argument("--workloads", type=Path, help="a folder with routing.toml and gsm8k.toml")
    work.add_argument("--run-file", type=Path, help="another run file of the dataset environment, for five steps")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--peer", type=Path, default=Path(__file__).with_name("trl_peer.py"), help="TRL's script")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each side (default: 3)")
    parser.add_argument("--routing-steps", type=positive, default=5, help="default: 5")
    parser.add_argument("--gsm8k-steps", type=positive, help="default: the workload's")
    parser.add_argument("--shape", choices=list(SHAPES), help="a random model of these dimensions, for the workload's")
    parser.add_argument("--only", choices=list(TARGETS), help="run one workload")
    args = parser.parse_args()

    chosen = [name for name in TARGETS if args.only in (None, name)]
    run_files = [args.run_file] if args.run_file else [args.workloads / f"{name}.toml" for name in chosen]
    for path in (args.learner, args.peer, *run_files):
        if not path.is_file():
            fail(f"{path} is not a file")
    comparisons = []
    for run_file in run_files:
        steps = 5 if args.run_file else getattr(args, f"{run_file.stem}_steps")
        steps = steps or tomllib.loads(run_file.read_text())["train"]["steps"]
        comparisons += compare(args.learner, args.peer, run_file, steps, args.rounds, args.device, args.shape)

    met = all(comparison.met is not False for comparison in comparisons)
    print(f"{machine()}, on {args.device}. Medians over {args.rounds} round(s), with the range of each ratio.\n")
    print_table(["Workload", "Figure", "Troupe", "TRL", "TRL / Troupe", "Target"], (c.row() for c in comparisons))
    print(json.dumps({"machine": machine(), "comparisons": [asdict(c) for c in comparisons], "met": met}))
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
