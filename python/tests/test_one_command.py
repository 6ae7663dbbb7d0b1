"""`env.python` and `scorer.python`: the real binaries start a file's server, score its groups, and end it."""

import os
import signal
import sys
from pathlib import Path

import pytest

from harness import TINY_LLAMA, until

RUN = f"""
device = "cpu"
threads = 1
model.name = "{TINY_LLAMA}"
lora.rank = 4
train = {{ steps = 4, group_size = 4, groups_per_step = 2, learning_rate = 1e-2, max_staleness = 0 }}
sampling.max_new_tokens = 6
eval = {{ every = 4, tasks = 2 }}
checkpoint.every = 1
[env]
interpreter = "{sys.executable}"
"""
# It waits, or dies, in the call whose number a file holds.
RANK = """
import os, pathlib, time
import troupe
with open("pids", "a") as pids:
    print(os.getpid(), file=pids)
calls = 0
def rank(completions, **_):
    global calls
    calls += 1
    if pathlib.Path(f"wait-at-{calls}").exists():
        os.rename(f"wait-at-{calls}", "waiting")
        time.sleep(600)
    texts = [it[0]["content"] for it in completions]
    return [sum(other < it for other in texts) for it in texts]
"""
ENV = """
rows = [{"prompt": [{"role": "user", "content": f"Say {n}."}], "answer": str(n)} for n in range(20)]
env = troupe.from_trl(train_dataset=rows, reward_funcs=rank)
"""
DATASET = 'name = "dataset"\noptions.train = "rows.csv"\n[scorer]\npython = "code/mine.py"\n'
COMMANDS = [("learner",), ("env-server", "check"), ("env-server", "play")]


@pytest.fixture
def project(folder):
    def write(source=RANK + ENV, env='python = "code/mine.py"\n'):
        (folder.path / "code").mkdir(exist_ok=True)
        (folder.path / "code/mine.py").write_text(source)
        (folder.path / "run.toml").write_text(RUN + env)
        (folder.path / "rows.csv").write_text("prompt,answer\n" + "".join(f"Say {n}.,{n}\n" for n in range(20)))

    return write


def train(folder, out, *flags):
    return folder.spawn("learner", "--config", "run.toml", "--out", out, *flags)


def adapter(folder, out):
    return (folder.path / out / "adapter/adapter_model.safetensors").read_bytes()


def pids(folder):
    return [int(it) for it in (folder.path / "code/pids").read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_ranked(folder, out):
    groups = {}
    for line in (it for step in range(1, 5) for it in folder.lines(f"{out}/episodes/train-{step:06}.jsonl")):
        groups.setdefault(line["group"], []).append((line["turns"][0]["reply"], line["rewards"]["rank"]))
    assert len(groups) == 8
    for group in groups.values():
        assert [rank for _, rank in group] == [sum(other < it for other, _ in group) for it, _ in group]
    assert max(rank for group in groups.values() for _, rank in group) == 3


@pytest.mark.parametrize("kind", ["env", "scorer"])
def test_neither_the_fleet_nor_a_kill_during_scoring_changes_the_adapter(folder, project, kind):
    project(*([] if kind == "env" else [RANK + "scorer = troupe.Scorer(rank)", DATASET]))
    train(folder, "calm").exits_with(0)
    assert_ranked(folder, "calm")
    assert not is_running(pids(folder)[-1])

    def wait_in_call(number, start):
        (folder.path / "code/waiting").unlink(missing_ok=True)
        (folder.path / f"code/wait-at-{number}").touch()
        started = start()
        until((folder.path / "code/waiting").exists)
        return started

    learner = wait_in_call(6, lambda: train(folder, "rough"))
    wait_in_call(2, lambda: os.kill(pids(folder)[-1], signal.SIGKILL))
    learner.says("is started again")
    learner.child.kill()
    until(lambda: not is_running(pids(folder)[-1]))

    # Each actor holds less than a group.
    learner = train(folder, "rough", "--bind", "127.0.0.1:0")
    url = learner.url(after="INFO listening on")
    for _ in range(2):
        folder.spawn("actor", "--learner", url, "--episodes", 3, "--threads", 1)
    assert "resuming after step" in learner.exits_with(0)
    assert adapter(folder, "rough") == adapter(folder, "calm")
    assert {line["groups_failed"] for line in folder.lines("rough/metrics.jsonl")} == {0}


def test_a_scorer_that_is_down_pauses_the_run_and_an_edited_one_does_not_score_it(folder, project):
    address = folder.address()
    project(RANK + "scorer = troupe.Scorer(rank)", DATASET.replace('python = "code/mine.py"', f'urls = "{address}"'))
    (folder.path / "edited.py").write_text(RANK + "scorer = troupe.Scorer(rank, [2])")
    (folder.path / "wait-at-4").touch()

    def serve(file):
        return folder.spawn(sys.executable, "-m", "troupe", "serve", file, "--bind", address)

    learner = train(folder, "out")
    learner.says("trying again")
    first = serve("code/mine.py")
    until((folder.path / "waiting").exists)
    first.close()
    edited = serve("edited.py")
    edited.url()
    # Long enough for several attempts.
    with pytest.raises(AssertionError):
        until(lambda: learner.child.poll() is not None, seconds=4)
    edited.close()
    serve("code/mine.py")
    learner.exits_with(0)
    assert_ranked(folder, "out")


def test_a_resume_notices_a_scorer_whose_data_changed(folder, project):
    source = RANK + 'def scaled(**given): return [int(open("scale").read()) * it for it in rank(**given)]\n'
    project(source + "scorer = troupe.Scorer(scaled)", DATASET)
    (folder.path / "code/scale").write_text("1")
    train(folder, "out").exits_with(0)
    assert "resuming after step 4" in train(folder, "out", "--set", "train.steps=5").exits_with(0)
    (folder.path / "code/scale").write_text("2")
    assert "the reward `scaled` changed" in train(folder, "out", "--set", "train.steps=6").exits_with(2)


def test_check_and_play_start_the_file_even_if_it_serves_itself(folder, project):
    project(
        RANK
        + 'print("loading")\ndef right(answer, **_): return [7] * len(answer)'
        + ENV.replace("=rank", "=[rank, right]")
        + "troupe.serve(env)"
    )
    said = folder.spawn("env-server", "play", "--config", "run.toml").exits_with(0, "3\n")
    assert "mine.py: loading" in said and "Return: 7.000" in said
    said = folder.spawn("env-server", "check", "--config", "run.toml")
    said.child.wait()
    assert "they vary with the replies on 16 of 16 tasks" in said.output
    assert not any(map(is_running, pids(folder)))


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("source", "setting", "cause"),
    [
        ("import absent_package.part", "seed=0", f"{sys.executable} -m pip install absent-package"),
        ("def f(): 1 / 0\nf()", "seed=0", 'mine.py", line 1, in f'),
        ("import os; os._exit(9)", "seed=0", "it ended as it loaded (exit status: 9)"),
        ("", "seed=0", "make one with troupe.Environment"),
        ("", "env.python=absent.py", "absent.py is not a .py file that exists"),
        ("", "env.interpreter=./no/python", "apt install python3"),
        ("", "env.name=dataset", "use scorer.python"),
    ],
)
def test_a_file_that_cannot_be_served_is_an_error_that_says_why(folder, project, command, source, setting, cause):
    project(source)
    said = folder.run(*command, "--config", "run.toml", "--set", setting, code=2)
    assert cause in said and "env.python: " in said and "_attached" not in said


def test_a_python_without_the_package_is_told_how_to_get_it(folder, project):
    project()
    folder.run(sys.executable, "-m", "venv", "--without-pip", "bare")
    flags = ("--config", "run.toml", "--set", "env.interpreter=bare/bin/python")
    said = folder.run("learner", *flags, code=2, PYTHONPATH="")
    package = Path(said.partition(f"`{folder.path}/bare/bin/python -m pip install ")[2].partition("`")[0])
    assert (package / "pyproject.toml").exists()


def test_a_function_that_raises_drops_its_groups_and_shows_its_traceback_once(folder, project):
    project(RANK + "def rank(**_): raise KeyError('oops')" + ENV)
    said = train(folder, "out", "--set", "eval.every=0").exits_with(1)
    assert "10 groups in a row" in said and said.count("This is logged once") == 1 and "oops" in said


def test_a_reply_that_kills_the_server_costs_only_its_own_group(folder, project):
    source = "def rank(answer, completions, ranked=rank, **_):\n"
    source += "    if not os.path.exists('fatal'): pathlib.Path('fatal').write_text(str(completions))\n"
    source += "    if pathlib.Path('fatal').read_text() == str(completions): os._exit(1)\n"
    project(RANK + source + "    return ranked(completions)" + ENV)
    train(folder, "out", "--set", "eval.every=0", "--set", "train.steps=1").exits_with(0)
    assert [line["groups_failed"] for line in folder.lines("out/metrics.jsonl")] == [1]


def test_a_reward_cannot_take_the_name_of_the_environments(folder, project):
    project("import troupe\ndef correct(**_): return []\nscorer = troupe.Scorer(correct)", DATASET)
    assert "`correct` has the name of one" in train(folder, "out").exits_with(2)


@pytest.mark.parametrize("ending", ["pass", "os._exit(1)"])
def test_what_the_file_started_ends_with_it(folder, project, ending):
    start = 'import subprocess\nprint(subprocess.Popen(["sleep", "600"]).pid, file=open("pids", "w"), flush=True)\n'
    project(RANK + start + ending + ENV)
    folder.run("learner", "--config", "run.toml", "--dry-run", code=0 if ending == "pass" else 2)
    until(lambda: not is_running(*pids(folder)))
