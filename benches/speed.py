"""Time Troupe in turn with llama.cpp, TRL and libtorch, and hold every ratio against its target.

make bench WORKLOADS=DIR ARGS="--only llama pass --rounds 3"

  llama     decode and prefill, against llama.cpp
  pass      the learner's pass, against libtorch's matrix products
  kv        the KV cache within its budget
  growth    ten times the prompt length, group size, turn count and dataset size
  turns     a step of an eight-turn environment, against TRL
  gsm8k     a step of gsm8k.toml, against TRL
  routing   a step of routing.toml, its peak memory and its start, against TRL
  learning  training time to a held-out score on routing.toml, against TRL

With --device, --peer, --routing-steps or --gsm8k-steps, the flags are against_trl.py's. It runs in place of these
parts, and then learning_curve.py.

Prints a Markdown table, then a line of JSON. Exits with 1 if a target is missed or lacks its workload, and with 2
if a run fails.
Needs Linux, and a machine that is doing nothing else.
"""

import argparse
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from subprocess import call

import against_llama
import growth
import llama_peer
import rust_benches
import time_to_score
import turns
import workloads
from figures import Result, print_rows
from runs import REPOSITORY, Record, fail, machine, positive

# The quickest to show a fault come first.
PARTS = ("llama", "pass", "kv", "growth", "turns", "gsm8k", "routing", "learning")
WORKLOADS = {"gsm8k": "gsm8k.toml", "routing": "routing.toml", "learning": "routing.toml"}
AGAINST_TRL_FLAGS = ("--device", "--peer", "--routing-steps", "--gsm8k-steps")
# Troupe and scripts/llama-cpp.sh heed the first too.
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
TARGET_FOLDER = Path(os.environ.get("CARGO_TARGET_DIR") or REPOSITORY / "target")


class Report:
    """The parts' results. Each is saved as it comes, and one that fails stops no other."""

    def __init__(self, folder: Path, rounds: int, not_run: dict[str, str]) -> None:
        self.folder, self.rounds, self.not_run = folder, rounds, not_run
        self.results: dict[str, Result] = {}
        self.minutes: dict[str, float] = {}
        self.failed: list[str] = []

    def record(self, name: str) -> Record:
        result = self.results[name]
        rows = [asdict(row) | {"met": row.met()} for row in result.rows]
        return {"rows": rows, "notes": result.notes, "details": result.details, "minutes": self.minutes.get(name)}

    def save(self, name: str, result: Result) -> None:
        self.results[name] = result
        scratch = self.folder / f"{name}.partial"
        scratch.write_text(to_json({"machine": machine(), "unix_time": time.time(), **self.record(name)}))
        scratch.replace(self.folder / f"{name}.json")

    def run(self, name: str, measure: Callable[[], Result]) -> None:
        print(f"== {name}", file=sys.stderr)
        started = time.monotonic()
        try:
            result = measure()
        except (SystemExit, Exception) as error:
            # `fail` has said why. Anything else would exit with 1, which means a miss.
            if not isinstance(error, SystemExit):
                traceback.print_exc()
            self.failed.append(name)
            return
        self.minutes[name] = round((time.monotonic() - started) / 60, 1)
        self.save(name, result)
        for row in result.rows:
            print(" | ".join(row.cells()), file=sys.stderr)

    def finish(self, complete: bool) -> int:
        rows = [row for result in self.results.values() for row in result.rows]
        met = complete and not self.failed and all(row.met() is not False for row in rows)
        print(f"{machine()}. Medians over rounds, each ratio taken within a round. Against a peer, more is better.\n")
        print_rows(rows)
        notes = [note for result in self.results.values() for note in result.notes]
        notes += [f"NOT RUN: {name}, {reason}." for name, reason in self.not_run.items()]
        notes += [f"FAILED: {name}; the error is above." for name in self.failed]
        for note in notes:
            print(note, end="\n\n")
        parts = {name: self.record(name) for name in self.results}
        whole = {"machine": machine(), "rounds": self.rounds, "parts": parts, "not_run": self.not_run}
        # As against_trl.py and learning_curve.py print them.
        whole["comparisons"] = [asdict(comparison) for comparison in workloads.comparisons(rows)]
        whole["curves"] = self.results.get("learning", Result()).details.get("troupe", [])
        line = to_json(whole | {"failed": self.failed, "met": met})
        (self.folder / "speed.json").write_text(line)
        print(line)
        return 2 if self.failed else 0 if met else 1


def to_json(record: Record) -> str:
    """A seed that never reaches its score takes an infinite time, which JSON cannot write."""
    return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shapes = list(against_llama.TOKENS)
    parser.add_argument("--only", nargs="+", choices=PARTS, metavar="PART", help="default: all")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each side (default: 3)")
    parser.add_argument("--workloads", type=Path, help="a folder with routing.toml and gsm8k.toml")
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes, help="for llama (default: all)")
    parser.add_argument("--avx2", action="store_true", help="hold Troupe and every peer to AVX2, as on Zen 3")
    parser.add_argument("--learner", type=Path, default=TARGET_FOLDER / "release/learner", help="the learner binary")
    parser.add_argument("--engine", type=Path, help="the engine's benchmark (default: cargo builds it)")
    parser.add_argument("--pass", type=Path, dest="learner_pass", metavar="PASS", help="the learner's, likewise")
    parser.add_argument(
        "--out", type=Path, default=TARGET_FOLDER / "bench", help="for the JSON (default: target/bench)"
    )
    return parser.parse_args()


def choose(args: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """The parts to run, and why the others are not. Bad input is refused here, not half an hour in."""
    not_run = {name: "which --only leaves out" for name in PARTS if args.only and name not in args.only}
    for name, file in WORKLOADS.items():
        if name not in not_run and not args.workloads:
            not_run[name] = f"whose rows need {file}: set WORKLOADS, or --workloads, to its folder"
            if args.only:
                fail(f"cannot run {name}, {not_run[name]}")
    chosen = [name for name in PARTS if name not in not_run]
    needed = [args.engine, args.learner_pass, *(args.workloads / WORKLOADS[n] for n in chosen if n in WORKLOADS)]
    needed += [args.learner] if {*chosen} - {"llama", "pass", "kv"} else []
    for path in needed:
        if path and not path.is_file():
            fail(f"{path} is not a file")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        fail(f"cannot make the folder {args.out}: {error.strerror}")
    return chosen, not_run


def run_routing(report: Report, args: argparse.Namespace, chosen: list[str]) -> None:
    """With both parts, each seed of `learning` is also a round of `routing`."""
    run_file = args.workloads / "routing.toml"
    routing = workloads.Routing(args.learner, run_file, args.rounds)

    def rounds() -> Result:
        while len(routing.theirs) < args.rounds:
            routing.round(len(routing.theirs))
        return routing.result()

    def save(so_far: Result) -> None:
        if routing.theirs:
            report.save("routing", routing.result())
        report.save("learning", so_far)

    if "learning" in chosen:
        shared = routing.round if "routing" in chosen else None
        report.run("learning", lambda: time_to_score.measure(args.learner, run_file, shared, save))
    if "routing" in chosen:
        report.run("routing", rounds)


def hand_over(words: list[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--learner", required=True)
    parser.add_argument("--workloads", type=Path, required=True)
    args, _ = parser.parse_known_args(words)
    folder = Path(__file__).parent
    learning: list[str | Path] = [
        folder / "learning_curve.py",
        "--learner",
        args.learner,
        args.workloads / "routing.toml",
    ]
    return call([sys.executable, folder / "against_trl.py", *words]) or call([sys.executable, *learning])


def main() -> int:
    if any(word.partition("=")[0] in AGAINST_TRL_FLAGS for word in sys.argv):
        return hand_over(sys.argv[1:])
    args = parse()
    chosen, not_run = choose(args)
    os.environ.update(AVX2 if args.avx2 else {})
    report = Report(args.out, args.rounds, not_run)
    engine, peer = cache(lambda: args.engine or rust_benches.build("engine")), cache(llama_peer.build)
    parts: dict[str, Callable[[], Result]] = {
        "pass": lambda: rust_benches.learner_pass(args.learner_pass or rust_benches.build("pass"), max(args.rounds, 5)),
        "kv": lambda: growth.kv_budget(engine()),
        "growth": lambda: growth.runs(args.learner),
        "turns": lambda: turns.measure(args.learner, args.rounds),
        "gsm8k": lambda: workloads.gsm8k(args.learner, args.workloads / "gsm8k.toml", args.rounds),
    }
    for shape in args.shapes if "llama" in chosen else []:
        report.run(f"llama-{shape}", lambda: against_llama.compare(shape, engine(), peer(), args.rounds))  # noqa: B023
    for name, measure in parts.items():
        if name in chosen:
            report.run(name, measure)
    if {"routing", "learning"} & {*chosen}:
        run_routing(report, args, chosen)
    return report.finish(complete=bool(args.only or args.workloads))


if __name__ == "__main__":
    sys.exit(main())
