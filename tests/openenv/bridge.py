"""A folder whose run file goes through the bridge."""

import json
from pathlib import Path
from typing import Any

from harness import ROOT, TINY_LLAMA, Folder, Process

RUN = f"""
device = "cpu"
threads = 1
model.name = "{TINY_LLAMA}"
lora.rank = 4
train = {{ steps = 2, group_size = 8, groups_per_step = 2 }}
sampling.max_new_tokens = 100
eval = {{ every = 0, tasks = 8 }}
env.name = "openenv"
"""


class Bridged(Folder):
    def bridge(self, *urls: str, options: str = "") -> None:
        (self.path / "run.toml").write_text(f"{RUN}\n[env.options]\nurls = {json.dumps(urls)}\n{options}\n")

    def start(self, line: str, settings: str = "") -> Process:
        """Starts one of the binaries on the run file, with `settings` of the form KEY=VALUE."""
        binary, *arguments = line.split()
        return self.spawn(binary, *arguments, "--config=run.toml", *(f"--set={it}" for it in settings.split()))

    def train(self, settings: str = "") -> list[dict[str, Any]]:
        self.start("learner --out out", settings).exits_with(0)
        return self.lines("out/metrics.jsonl")


def python(release: str) -> Path:
    return ROOT / f".venv/openenv-{release}/bin/python"
