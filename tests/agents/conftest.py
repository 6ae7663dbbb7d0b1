import shutil
import sys
from pathlib import Path

import pytest
from dictated import dictate

from harness import ROOT, TINY_LLAMA, Folder

HERE = Path(__file__).parent
RUN = f"""
device = "cpu"
threads = 1
model.name = "{TINY_LLAMA}"
lora.rank = 4
train = {{ steps = 2, group_size = 4, groups_per_step = 2, learning_rate = 1e-3, lr_schedule = "constant" }}
sampling.max_new_tokens = 12
eval = {{ every = 2, tasks = 2 }}
env.interpreter = "{sys.executable}"
"""


class Project(Folder):
    """A user's folder, with this suite's programs and some rows."""

    def __init__(self, path):
        super().__init__(path)
        for programs in ("programs", "frameworks"):
            shutil.copytree(HERE / programs, path, dirs_exist_ok=True)
        (path / "node_modules").symlink_to(ROOT / ".venv/node/node_modules")
        (path / "rows.jsonl").write_text("".join(f'{{"question": "Row {row}"}}\n' for row in range(10)))

    def runs(self, *command):
        """Writes the run file. A command that starts with a .py file gets this Python."""
        words = [sys.executable, *command] if command[0].endswith(".py") else list(command)
        self.use(f'env.name = "agent"\nenv.options = {{ command = {words}, train = "rows.jsonl" }}')

    def use(self, env):
        (self.path / "run.toml").write_text(f"{RUN}{env}\n")

    def train(self, *settings, out="out", **options):
        flags = [f"--set={it}" for it in settings]
        return self.run("learner", "--config", "run.toml", "--out", out, *flags, **options)

    def episodes(self, out="out"):
        return [it for path in sorted((self.path / out).glob("episodes/train-*")) for it in self.lines(path)]

    def adapter(self, out):
        return (self.path / out / "adapter/adapter_model.safetensors").read_bytes()

    def serve(self, *arguments, **variables):
        """The variables that lead a client to a new server."""
        url = self.spawn("learner", "serve", *arguments, "--bind=127.0.0.1:0", "--set=threads=1", **variables).url()
        keys = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], variables.get("TROUPE_TOKEN", "unused"))
        return keys | {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        yield project


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("shared")) as project:
        dictate(project.path / "dictated")
        yield project
