import json

import pytest

from harness import TINY_LLAMA, Folder

RUN = f"""
device = "cpu"
threads = 1
model.name = "{TINY_LLAMA}"
lora.rank = 4
train = {{ steps = 2, group_size = 4, groups_per_step = 2, learning_rate = 1e-3 }}
sampling.max_new_tokens = 8
eval = {{ every = 2, tasks = 8 }}
"""
DATASET = """env = { name = "dataset", options = { train = "rows.jsonl", reply_pattern = '(?i)[aeiou]' } }"""


class Project(Folder):
    """A user's folder. In its environment, a reply is right if its first vowel is an e."""

    def __init__(self, path):
        super().__init__(path)
        self.write("rows.jsonl", [{"prompt": f"Row {row}", "answer": "e"} for row in range(40)])
        self.use(DATASET)

    def use(self, env):
        (self.path / "run.toml").write_text(f"{RUN}{env}\n")

    def write(self, name, rows):
        (self.path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def start(self, *settings, out="out", **variables):
        return self.spawn(
            "learner", "--config=run.toml", f"--out={out}", *(f"--set={it}" for it in settings), **variables
        )

    def train(self, *settings, code=0, **more):
        return self.start(*settings, **more).exits_with(code)

    def json(self, name):
        return json.loads((self.path / name).read_text())

    def adapter(self, out):
        return (self.path / out / "adapter/adapter_model.safetensors").read_bytes()


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        yield project
