"""Makes runs with the real learner, and reads what they wrote."""

import json
from pathlib import Path
from typing import Any

from harness import ROOT, TINY_LLAMA, Folder, lines

OLD_RUN = ROOT / "tests/fixtures/run-format-1"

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
model.name = "{TINY_LLAMA}"
train = {{ steps = 2, group_size = 2, groups_per_step = 6, learning_rate = 1e-3 }}
sampling.max_new_tokens = 10
env = {{ name = "dataset", options = {{ train = "rows.jsonl", reply_pattern = "(?i)[aeiou]" }} }}
"""

Record = dict[str, Any]


def learner(path: Path, *args: str | Path) -> str:
    with Folder(path) as folder:
        return folder.run("learner", *args)


def write_records(path: Path, records: list[Record]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in records))


def groups(run: Path, rounds: str = "*") -> list[list[Record]]:
    found: dict[str, list[Record]] = {}
    for path in sorted(run.glob(f"episodes/{rounds}.jsonl")):
        for episode in lines(path):
            found.setdefault(episode["group"], []).append(episode)
    return list(found.values())


def number(text: str) -> float:
    return float(text.replace("\N{MINUS SIGN}", "-"))
