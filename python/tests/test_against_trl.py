"""The same replies, scripted, go through the real GRPOTrainer and through `from_trl`."""

import copy
import dataclasses
import enum
import functools
import importlib
import inspect
import json
import re
from pathlib import Path
from typing import Any, Literal, Optional

import datasets
import pytest
import transformers
import trl

from harness import ROOT, TINY_LLAMA
from support import call_text, said
from troupe import Tool, from_trl
from troupe._trl.thoughts import names_tags

pytestmark = pytest.mark.filterwarnings("ignore:You are using")

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]


class Recorder:
    """A reward function that keeps what it is given."""

    def __call__(self, **given):
        self.names = set(given)
        self.totals = [it.total for it in given.get("environments", [])[:1]]
        opaque = {"trainer_state", "log_extra", "log_metric", "environments"}
        self.first = {name: copy.deepcopy(values[0]) for name, values in given.items() if name not in opaque}
        return [None] * len(given["prompts"])


def load_tokenizer(template="qwen3"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY_LLAMA, pad_token="<|im_end|>")
    tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{template}.jinja").read_text()
    return tokenizer


def through_trl(tmp_path, tokenizer, row, texts, reward_weights=None, max_tool_calling_iterations=None, **options):
    """The rewards that are not missing, by name, and their weighted sum."""
    config = trl.GRPOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        num_generations=2,
        per_device_train_batch_size=2,
        max_completion_length=1000,
        reward_weights=reward_weights,
        max_tool_calling_iterations=max_tool_calling_iterations,
    )
    data = datasets.Dataset.from_list([row])
    trainer = trl.GRPOTrainer(str(TINY_LLAMA), args=config, train_dataset=data, processing_class=tokenizer, **options)
    script = iter(texts)

    def generate(prompt_ids, *_, **__):
        ids = tokenizer.encode(next(script) + "<|im_end|>", add_special_tokens=False)
        return [list(ids) for _ in prompt_ids], None, None

    trainer._generate_single_turn = generate
    trainer.model.train()
    trainer._generate_and_score_completions([data[0], data[0]])
    names = [name for name, values in trainer._logs["rewards"].items() if values[0] == values[0]]
    return names, trainer._metrics["train"]["reward"][0]


def group_through_trl(tmp_path, row, scripts, **options):
    """Each function's reward for each of `scripts`, which have equally many turns, as one group."""
    count, tokenizer, turns = len(scripts), load_tokenizer(), zip(*scripts, strict=True)
    config = trl.GRPOConfig(
        tmp_path, use_cpu=True, bf16=False, num_generations=count, per_device_train_batch_size=count
    )
    data = datasets.Dataset.from_list([row])
    trainer = trl.GRPOTrainer(str(TINY_LLAMA), args=config, train_dataset=data, processing_class=tokenizer, **options)

    def generate(*_, **__):
        return [tokenizer.encode(text + "<|im_end|>", add_special_tokens=False) for text in next(turns)], None, None

    trainer._generate_single_turn = generate
    trainer.model.train()
    trainer._generate_and_score_completions([data[0] for _ in scripts])
    return [{name: values[at] for name, values in trainer._logs["rewards"].items()} for at in range(count)]


def length(completions, scale, **_):
    import torch

    return torch.tensor([scale * len(str(it)) for it in completions])


async def judge(level, **_):
    import numpy

    return numpy.array(level) / 4


@pytest.mark.parametrize("prompt", ["Go.", CHAT])
def test_reward_functions_get_the_same_arguments_and_give_the_same_total(serve, tmp_path, prompt):
    row, tokenizer, text = {"prompt": prompt, "level": 3, "tests": ["a"], "completion": "c"}, load_tokenizer(), " Yes. "
    theirs, ours = Recorder(), Recorder()
    shipped = importlib.import_module("trl.rewards").get_soft_overlong_punishment(
        max_completion_len=8, soft_punish_cache=7
    )
    functions, weights = [functools.partial(length, scale=2), judge, shipped], [0.5, 2, 1, 1]
    names, total = through_trl(tmp_path, tokenizer, row, [text], weights, reward_funcs=[*functions, theirs])

    environment = from_trl(
        train_dataset=datasets.Dataset.from_list([row]),
        reward_funcs=[*functions, ours],
        reward_weights=weights,
        tokenizer=tokenizer,
        eval_fraction=0,
    )
    rewards = serve(environment).start().say(text).rewards
    assert (ours.names, ours.first) == (theirs.names, theirs.first)
    assert set(rewards) == set(names) and sum(rewards.values()) == pytest.approx(total)


def test_trls_own_rewards_get_the_thought_if_they_look_for_it_and_otherwise_never(serve, tmp_path):
    shipped, row = importlib.import_module("trl.rewards"), {"prompt": CHAT}
    client = serve(from_trl(train_dataset=[row], reward_funcs=shipped.think_format_reward, eval_fraction=0))
    replies = [
        {"text": "Yes.", "thought": "Hm.", "whole": "<think>\nHm.\n</think>\n\nYes."},
        {"text": "", "thought": "Hm.", "whole": "<think>\nHm."},
    ]
    for reply, right in zip(replies, [1, 0], strict=True):
        _, total = through_trl(
            tmp_path, load_tokenizer(), row, [reply["whole"]], reward_funcs=shipped.think_format_reward
        )
        assert client.start().say(**reply).rewards["think_format_reward"] == total == right
    assert names_tags(shipped.reasoning_accuracy_reward)
    assert not names_tags(shipped.accuracy_reward) and not names_tags(shipped.get_cosine_scaled_reward(100))


class Abacus:
    def reset(self, start, **others):
        self.total = start
        return f" You have {start}, and {sorted(others)}."

    def add(self, amount: int) -> dict:
        """Adds.

        Args:
            amount: How much.
        """
        self.total += 12 // amount
        return {"total": self.total}

    async def peek(self) -> list:
        """Looks."""
        return [{"type": "text", "text": str(self.total)}]

    def get_reward(self):
        return self.total


def shout(word: str) -> str:
    """Shouts.

    Args:
        word: What.
    """
    return word.upper()


TURNS = [
    ("Hm.", "Let me see.\n", [("peek", {}), ("add", {"amount": 2}), ("shout", {"word": "hi"})]),
    ("", "", [("add", {"amount": 0}), ("add", {"wrong": 1}), ("absent", {}), ("add", {"amount": 3})]),
]


@pytest.mark.parametrize("rounds", [None, 1])
@pytest.mark.parametrize("ending", ["Done.", '<tool_call>\n{"name": "add"'])
def test_an_environment_is_played_the_same(serve, tmp_path, rounds, ending):
    row, theirs, ours = {"prompt": CHAT, "start": 5}, Recorder(), Recorder()
    options = {"environment_factory": Abacus, "tools": [shout], "max_tool_calling_iterations": rounds}
    texts = [(it and f"<think>\n{it}\n</think>\n\n") + prose + call_text(*calls) for it, prose, calls in TURNS]
    texts.append(ending)
    names, total = through_trl(tmp_path, load_tokenizer(), row, texts, reward_funcs=[theirs], **options)

    stream = serve(from_trl(train_dataset=[row], reward_funcs=ours, eval_fraction=0, **options)).start()
    assert [tool.name for tool in stream.opening.tools] == ["shout", "add", "peek"]
    first, last = (stream.use(*calls, prose=prose, thought=thought) for thought, prose, calls in TURNS)
    assert said(first) == [("tool", "{'total': 11}"), ("tool", "HI"), ("tool", "11")]
    if not last.done:
        last = stream.say(ending, tool_call_error="" if ending == "Done." else "unfinished")
    del ours.first["completion_ids"], theirs.first["completion_ids"]
    assert (ours.names, ours.totals, ours.first) == (theirs.names, theirs.totals, theirs.first)
    assert (list(last.rewards), sum(last.rewards.values())) == (names, total)


def test_a_function_that_compares_completions_gives_what_it_does_in_trl(serve, tmp_path):
    def briefest(completions, **_):
        return [min(len(it[0]["content"]) for it in completions) / len(it[0]["content"]) for it in completions]

    row, texts = {"prompt": CHAT}, ["Yes.", "Yes, quite.", "No", "Yes."]
    theirs = group_through_trl(tmp_path, row, [[it] for it in texts], reward_funcs=briefest)
    client = serve(from_trl(train_dataset=[row], reward_funcs=briefest, eval_fraction=0))
    assert [dict(it.rewards) for it in client.scores(client.play_group(texts))] == list(map(pytest.approx, theirs))
    assert len({it["briefest"] for it in theirs}) == 3


def test_so_does_one_that_compares_environments(serve, tmp_path):
    def share(environments, **_):
        return [it.total / sum(other.total for other in environments) for it in environments]

    row, options = {"prompt": CHAT, "start": 5}, {"environment_factory": Abacus, "reward_funcs": share}
    calls = [("add", {"amount": amount}) for amount in (1, 2, 12)]
    theirs = group_through_trl(tmp_path, row, [[call_text(it), "Done."] for it in calls], **options)
    client = serve(from_trl(train_dataset=[row], eval_fraction=0, **options))
    group = client.play_group([lambda stream, call=it: stream.use(call) and stream.say("Done.") for it in calls])
    ours = [it.rewards["share"] for it in client.scores(group)]
    assert ours == pytest.approx([it["share"] for it in theirs]) == [17 / 34, 11 / 34, 6 / 34]


class Colour(enum.Enum):
    RED = "red"
    NONE = 0


def everything(
    a: str,
    b: "float | int",
    c: list[dict[str, bool]],
    d: tuple[int, str],
    e: Literal["x", "y"],
    f: Colour,
    g: Any,
    h: Optional[int] = None,  # noqa: UP045
    i: list[int] | str | None = None,
    j: list | tuple = (),
    k: dict = {},  # noqa: B006
) -> str:
    """Does it all.

    On several lines.

    Args:
        a (str): A drink (choices: ["tea", " coffee"])
        b: It runs on
            note: and on.

        c: Flags.
        d:
            A pair.
        e: A letter.
        f: A colour.
        g: Anything.
        h: Perhaps.
        i: Some.
        j: Many.
        k: A map.

    Returns:
        Words.

    Raises:
        ValueError: Never.
    """


@pytest.mark.parametrize("function", [everything, shout, Abacus().add, Abacus().peek])
def test_schemas_are_those_of_transformers_down_to_the_order_of_keys(function):
    theirs = transformers.utils.get_json_schema(function)["function"]
    theirs.pop("return")
    assert json.dumps(vars(Tool.from_function(function))) == json.dumps(theirs)


def test_the_page_on_moving_names_only_real_arguments_and_omits_none_of_grpos_own():
    import peft

    page = (ROOT / "docs/guides/from-trl.md").read_text()
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    named = set(re.findall(r"`([\w*]+)`", first_cells))
    grpo = {field.name for field in dataclasses.fields(trl.GRPOConfig)}
    trainer = set(inspect.signature(trl.GRPOTrainer.__init__).parameters) - {"self"}
    real = grpo | trainer | {field.name for field in dataclasses.fields(peft.LoraConfig)}
    real |= set(inspect.signature(transformers.BitsAndBytesConfig.__init__).parameters)
    matches = {name: {it for it in real if re.fullmatch(name.replace("*", ".*"), it)} for name in named}
    assert [name for name, found in matches.items() if not found] == []
    own = grpo - {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    assert (own | trainer) - set().union(*matches.values()) == set()
