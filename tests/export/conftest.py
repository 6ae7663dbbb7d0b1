"""Runs of the real learner on the small checkpoints."""

import json
import shutil

import pytest

from harness import ROOT, Folder

FIXTURES = ROOT / "tests/fixtures"

# The model's own, but for a greeting that a template argument switches on.
TEMPLATE = "{{ greeting }}" + (FIXTURES / "tiny-llama" / "chat_template.jinja").read_text()
RUN = """
device = "cpu"
threads = 1
model = { name = "model", chat_template = "other.jinja", template_args = { greeting = "Hello \\"there\\"" } }
lora = { rank = 4 }
train = { steps = 3, group_size = 8, groups_per_step = 1, learning_rate = 5e-3 }
sampling = { max_new_tokens = 8 }
eval = { every = 0 }
env = { name = "dataset", options = { train = "rows.jsonl", reply_pattern = "(?i)[aeiou]" } }
"""


class Runs(Folder):
    def learner(self, *args, **options):
        return self.run("learner", *args, **options)

    def add_model(self, family, name):
        shutil.copytree(FIXTURES / "families" / family, self.path / name)
        for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            shutil.copy(FIXTURES / "tiny-llama" / file, self.path / name)

    def train(self, family, *args):
        self.add_model(family, "model")
        (self.path / "run.toml").write_text(RUN)
        (self.path / "other.jinja").write_text(TEMPLATE)
        rows = (json.dumps({"prompt": f"Row {row}", "answer": "e"}) for row in range(20))
        (self.path / "rows.jsonl").write_text("\n".join(rows))
        self.learner("--config", "run.toml", "--out", "run", *args)


@pytest.fixture
def folder(tmp_path):
    with Runs(tmp_path) as folder:
        yield folder
