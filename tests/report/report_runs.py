"""Makes runs with the real learner, and reads what they wrote."""

import json
import os
import re
import subprocess
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / os.environ.get("BIN", "target/release")
OLD_RUN = ROOT / "tests/fixtures/run-format-1"
# Only so that a hang fails instead of lasting for ever.
PATIENCE = 120

# Several scenarios, many turns, both baselines, and no model to load.
TABULAR = """
threads = 1
model.kind = "tabular"
train = { steps = 12, group_size = 4, groups_per_step = 5, learning_rate = 0.5, max_staleness = 0 }
sampling.max_turns = 4
eval = { every = 6, tasks = 8 }
env = { name = "compiler-opt", options.max_turns = 6 }
"""

# A reply is right if its first vowel is an e, as a fair share of a random model's are.
LANGUAGE = f"""
threads = 1
device = "cpu"
model.name = "{ROOT / "tests/fixtures/tiny-llama"}"
train = {{ steps = 2, group_size = 2, groups_per_step = 6, learning_rate = 1e-3 }}
sampling.max_new_tokens = 10
env = {{ name = "dataset", options = {{ train = "rows.jsonl", reply_pattern = "(?i)[aeiou]" }} }}
"""

Record = dict[str, Any]


class Process:
    def __init__(self, folder: Path, name: str, *args: str | Path, **variables: str) -> None:
        self.log = folder / f"{name}-{time.monotonic_ns()}.log"
        with self.log.open("w") as log:
            environment = {"XDG_CACHE_HOME": str(folder / "cache"), "HF_HUB_OFFLINE": "1"} | variables
            self.child = subprocess.Popen([BIN / name, *args], cwd=folder, env=environment, stdout=log, stderr=log)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.child.kill()
        self.child.wait()

    def says(self, words: str) -> str:
        """Waits for a line with these words, and gives the rest of it."""
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(f"{words}(.*)\n", self.log.read_text())):
            assert self.child.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)
        return found[1]

    def finish(self, code: int = 0) -> str:
        assert self.child.wait(PATIENCE) == code, self.log.read_text()
        return self.log.read_text()


def learner(folder: Path, *args: str | Path) -> str:
    with Process(folder, "learner", *args) as process:
        return process.finish()


def records(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_records(path: Path, lines: list[Record]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def groups(run: Path, rounds: str = "*") -> list[list[Record]]:
    found: dict[str, list[Record]] = {}
    for path in sorted(run.glob(f"episodes/{rounds}.jsonl")):
        for episode in records(path):
            found.setdefault(episode["group"], []).append(episode)
    return list(found.values())


def number(text: str) -> float:
    return float(text.replace("\N{MINUS SIGN}", "-"))
