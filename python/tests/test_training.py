"""The real learner trains the tiny model on servers written in Python."""

import shutil

import pytest
import tokenizers
from transformers import AutoTokenizer

from harness import ROOT, TINY_LLAMA, lines

EXAMPLE = ROOT / "examples/python-rewards"
RUN = f"""
device = "cpu"
threads = 1
model.name = "{TINY_LLAMA}"
lora.rank = 4
train = {{ steps = 12, group_size = 8, groups_per_step = 2, learning_rate = 2e-2 }}
sampling.max_new_tokens = 6
eval = {{ every = 12, tasks = 8, temperature = 1.0 }}
"""
# A random model's replies have few digits.
DIGITS = """
rows = [{"prompt": f"Say {n}.", "bonus": n % 2} for n in range(40)]
def digits(text): return sum(map(str.isdigit, text)) / 6
"""
# Digits are so rare that some seeds find too few in 12 steps, and which seeds depends on the CPU's rounding.
LONGER = ("--set", "train.steps=36", "--set", "eval.every=36")


@pytest.fixture
def learner(folder):
    (folder.path / "run.toml").write_text(RUN)

    def run(server, *flags, config="run.toml", binary="learner", code=0):
        return folder.run(binary, *flags, "--config", config, "--set", f"env.urls={server.url()}", code=code)

    return run


def scores(out):
    return [line["reward_mean"] for line in lines(out / "eval.jsonl")]


def test_a_class_is_learned(spawn, script, learner, tmp_path):
    source = """
class Doors(troupe.Episode):
    form = troupe.Choices(list("abcd"))
    async def start(self, task):
        self.rooms = 2
        return troupe.Observation(f"Hall {task.item}.", form=self.form)
    def step(self, reply):
        self.rooms -= 1
        return troupe.Observation("Next.", form=self.form, done=not self.rooms)
    def score(self, transcript):
        return {"right": sum(reply.text == "a" for reply in transcript.replies) / 2}
    def heuristic(self, transcript, rng):
        return "a"
scenarios = [troupe.Scenario("halls", range(100), range(100, 120))]
env = troupe.Environment(Doors, rewards=["right"], scenarios=scenarios, max_episodes=3)
"""
    output = learner(spawn(script(source)), "--out", "out")
    before, after = scores(tmp_path / "out")
    assert before < 0.6 and after > 0.9 and "heuristic" in output
    assert {line["turns_mean"] for line in lines(tmp_path / "out/metrics.jsonl")} == {2}


def test_reward_functions_are_learned_and_the_server_exits_with_the_run(spawn, script, learner, folder, tmp_path):
    source = """
def numeric(completions, log_metric, **_):
    log_metric("characters", len(completions[0]))
    return [digits(it) for it in completions]
async def never(prompts, **_): return [None] * len(prompts)
env = troupe.from_trl(train_dataset=rows, reward_funcs=[numeric, never])
"""
    address = folder.address()
    server = spawn(script(DIGITS + source), "--learner", address)
    server.says("waiting for the learner")
    learner(server, "--out", "out", "--bind", address, "--local-actors", "1", "--set", "train.max_staleness=0", *LONGER)
    assert "the run is complete" in server.exits_with(0)
    before, after = scores(tmp_path / "out")
    assert after > before + 0.3
    last = lines(tmp_path / "out/metrics.jsonl")[-1]
    assert last["rewards"].get("never") is None and last["metrics"]["characters"] > 0


def test_an_environment_factory_is_learned(spawn, script, learner, tmp_path):
    source = """
class Bell:
    def reset(self, **_): self.rung = False
    def ring(self):
        "Rings."
        self.rung = True
    def get_reward(self): return self.rung
def numeric(completions, environments, **_):
    assert isinstance(environments[0], Bell)
    return [digits(it[-1]["content"]) for it in completions]
rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
env = troupe.from_trl(train_dataset=rows, reward_funcs=numeric, environment_factory=Bell)
"""
    server = spawn(script(DIGITS + source))
    learner(server, "--out", "out", *LONGER)
    before, after = scores(tmp_path / "out")
    assert after > before + 0.3
    # The tiny model never calls a tool, but the random policy does.
    learner(server, "eval", "--policy", "random", "--out", "random")
    assert lines(tmp_path / "random/eval.jsonl")[0]["rewards"]["Bell"] > 0


@pytest.mark.parametrize("method", ["reset", "get_reward"])
def test_an_exception_drops_its_group_and_reaches_the_learners_log(spawn, script, learner, tmp_path, method):
    source = f"""
def explode(bonus): return 1 / bonus
class Flaky:
    def reset(self, bonus, **_):
        self.bonus = bonus
        if {method == "reset"}: explode(bonus)
    def get_reward(self): return explode(self.bonus)
env = troupe.from_trl(train_dataset=rows, environment_factory=Flaky)
"""
    server = spawn(script(DIGITS + source))
    output = learner(server, "--out", "out", "--set", "train.steps=3", "--set", "eval.every=0")
    for log in (output, server.says("(?s).*ZeroDivisionError")[0]):
        assert "ZeroDivisionError" in log and "in explode" in log
    dropped = [line for line in lines(tmp_path / "out/ledger.jsonl") if line["fate"] == "failed"]
    assert dropped and all("ZeroDivisionError" in line["reason"] for line in dropped)
    assert [line["reward_mean"] for line in lines(tmp_path / "out/metrics.jsonl")] == [1, 1, 1]


def test_rewards_that_are_refused_one_time_in_three_lose_no_group(spawn, script, learner, tmp_path):
    source = """
import random
def flaky():
    if random.randrange(3) == 0: raise ConnectionError("refused")
    return 1
class Remote:
    def reset(self, **_): flaky()
    def get_reward(self): return flaky()
async def judge(prompts, **_): return [flaky()] * len(prompts)
env = troupe.from_trl(train_dataset=rows, environment_factory=Remote, reward_funcs=judge)
"""
    learner(spawn(script(DIGITS + source)), "--out", "out", "--set", "train.steps=3", "--set", "eval.every=0")
    steps = lines(tmp_path / "out/metrics.jsonl")
    assert [(line["reward_mean"], line["attempts_failed"]) for line in steps] == [(2, 0)] * 3


def test_an_edited_helper_is_a_new_run_and_so_is_an_edited_data_file(spawn, script, learner, tmp_path):
    source = """
import pathlib
def points(): return %d * int(pathlib.Path(__file__).with_name("scale").read_text())
env = troupe.from_trl(train_dataset=rows, reward_funcs=lambda prompts, **_: [points()] * len(prompts))
"""
    for factor, scale in [(1, 1), (1, 1), (20, 1), (20, 3)]:
        (tmp_path / "scale").write_text(str(scale))
        learner(spawn(script(DIGITS + source % factor)), "--set", "train.steps=1", "--set", "eval.every=0")
    assert sorted(lines(path)[0]["reward_mean"] for path in tmp_path.glob("runs/*/metrics.jsonl")) == [1, 20, 60]


def test_a_prompt_that_has_been_templated_is_refused_unless_prompts_are_raw(spawn, script, learner):
    source = """
rows = [{"prompt": f"<|im_start|>user\\nSay {n}.<|im_end|>\\n<|im_start|>assistant\\nSure:"} for n in range(9)]
env = troupe.from_trl(train_dataset=rows, reward_funcs=lambda prompts, **_: [1] * len(prompts))
"""
    server, short = spawn(script(source)), ("--set", "train.steps=1", "--set", "eval.every=0")
    assert "model.raw_prompts" in learner(server, "--out", "refused", *short, code=2)
    learner(server, "--out", "raw", *short, "--set", "model.raw_prompts=true")


def test_a_base_model_trains_on_raw_prompts_with_the_tokens_that_trl_gives_it(spawn, script, learner, tmp_path):
    base = shutil.copytree(TINY_LLAMA, tmp_path / "base", ignore=shutil.ignore_patterns("chat_template.*"))
    backend = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json"))
    start = ("<|endoftext|>", backend.token_to_id("<|endoftext|>"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"{start[0]} $A", special_tokens=[start])
    backend.save(str(base / "tokenizer.json"))
    source = """
rows = [{"n": n} for n in range(5)]
def is_text(completions, **_): return [isinstance(it, str) for it in completions]
env = troupe.from_trl(train_dataset=rows, prompt_template="Q: {n}\\nA:", reward_funcs=is_text)
"""
    server = spawn(script(source))
    flags = ("--out", "out", "--set", f"model.name={base}", "--set", "train.steps=1", "--set", "eval.every=0")
    assert "model.raw_prompts" in learner(server, *flags, code=2)
    learner(server, *flags, "--set", "model.raw_prompts=true")
    [step], ids = (
        lines(tmp_path / "out/metrics.jsonl"),
        AutoTokenizer.from_pretrained(base)(text="Q: 1\nA:")["input_ids"],
    )
    assert ids[0] == start[1] and (step["prompt_tokens_mean"], step["reward_mean"]) == (len(ids), 1)


@pytest.mark.parametrize(("name", "shown"), [("sums", "What is"), ("shelf", "The order is"), ("guess", "my number")])
def test_the_examples_have_a_dry_run_and_pass_the_audit(spawn, learner, name, shown):
    server, config = spawn(EXAMPLE / f"{name}.py"), EXAMPLE / "run.toml"
    assert shown in learner(server, "--dry-run", config=config)
    audit = learner(server, "check", config=config, binary="env-server")
    assert "Faults: 0." in audit and "outscores" not in audit


def test_the_examples_heuristic_always_wins(spawn, learner, tmp_path):
    learner(spawn(EXAMPLE / "guess.py"), "eval", "--policy", "heuristic", "--out", "out", config=EXAMPLE / "run.toml")
    assert lines(tmp_path / "out/eval.jsonl")[0]["rewards"]["found"] == 1
