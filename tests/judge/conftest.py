import pytest
from stand_in import StandIn

from harness import TINY_LLAMA

RUN = f"""
device = "cpu"
threads = 1
model.name = "{TINY_LLAMA}"
lora.rank = 4
train = {{ steps = 3, group_size = 4, groups_per_step = 2, learning_rate = 1e-2, max_staleness = 0 }}
sampling.max_new_tokens = 6
eval = {{ every = 2, tasks = 3 }}
checkpoint.every = 1
env = {{ name = "dataset", options.train = "rows.csv" }}
[judge]
model = "fair"
rubric = "Digits are good."
"""


@pytest.fixture
def judge(folder):
    """It is running, and the folder's run file names it."""
    with StandIn(folder.address()) as judge:
        (folder.path / "run.toml").write_text(f'{RUN}url = "{judge.url}"\n')
        (folder.path / "rows.csv").write_text("prompt,answer\n" + "".join(f"Say {n}.,{n}\n" for n in range(20)))
        judge.start()
        yield judge


@pytest.fixture
def train(folder):
    def start(*settings, out="out", **variables):
        flags = [f"--set={it}" for it in settings]
        return folder.spawn("learner", "--config", "run.toml", "--out", out, *flags, **variables)

    return start
