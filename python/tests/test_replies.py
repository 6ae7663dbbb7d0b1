"""Thoughts are no answer, and nothing that the model makes a tool give loses its episode."""

import functools
import re
import sys
import threading
from types import SimpleNamespace

import pytest

from support import environment, said
from troupe import Episode, Observation, from_trl
from troupe._trl.thoughts import names_tags

ASK = "Think in <think> tags."
FORM = re.compile(r"<think>.+</think>.+", re.DOTALL)
UNCLOSED = {"text": "", "thought": "It is 7", "whole": "<think>\nIt is 7"}


def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def contains(completions, **_):
    """Knows nothing of <think>."""
    return ["7" in text_of(it) for it in completions]


def exact(completions, **_):
    return [text_of(it) == "7" for it in completions]


def strips(completions, **_):
    return ["7" in text_of(it).split("</think>")[-1] for it in completions]


def is_formed(text):
    return bool(FORM.fullmatch(text))


def formed(completions, **_):
    return [is_formed(text_of(it)) for it in completions]


def pondered(replies, **_):
    return [len(it[0].thought) for it in replies]


@pytest.mark.parametrize("prompt", [ASK, [{"role": "user", "content": ASK}]])
def test_no_function_reads_a_thought_as_the_answer_and_those_of_its_form_still_work(serve, prompt):
    functions = [contains, exact, strips, formed, pondered]
    client = serve(from_trl(train_dataset=[{"prompt": prompt}], reward_funcs=functions, eval_fraction=0))

    def scores(last):
        return [last.rewards[it.__name__] for it in functions]

    assert scores(client.start().think("Not 8", "7")) == [1, 1, 1, 1, 5]
    assert scores(client.start().think("Not 7", "8")) == [0, 0, 0, 1, 5]
    assert scores(client.start().say(**UNCLOSED)) == [0, 0, 0, 0, 7]
    assert scores(client.start().say("", thought="It is 7", whole="It is 7")) == [0, 0, 0, 0, 7]
    assert scores(client.start().say("7")) == [1, 1, 1, 0, 0]


class Rewards:
    def __init__(self):
        self.tag = "think"

    def right(self, completions, **_):
        return exact(completions)

    def tagged(self, completions, **_):
        return [f"<{self.tag}>" in it for it in completions]

    def __call__(self, **given):
        return self.tagged(**given)


def test_the_tags_are_found_wherever_a_function_keeps_them():
    def closed_over(mark):
        return lambda completions, **_: [mark in it for it in completions]

    knowing = [Rewards().tagged, Rewards(), closed_over("</think>"), functools.partial(exact, tags=["<think>"])]
    knowing += [functools.cache(formed), lambda **given: formed(**given), lambda mark="<think>", **_: [mark]]
    assert all(map(names_tags, knowing))
    assert not any(map(names_tags, [Rewards().right, closed_over("I think so"), contains, max]))


def test_the_thought_is_beside_the_content_and_among_the_ids(serve):
    seen, tokenizer = [], SimpleNamespace(encode=lambda text, add_special_tokens: [len(text)], eos_token_id=None)
    options = {"tokenizer": tokenizer, "eval_fraction": 0, "reward_funcs": lambda **given: seen.append(given) or [0]}
    serve(from_trl(train_dataset=[{"prompt": [{"role": "user", "content": "?"}]}], **options)).start().think("Hm", "7")
    assert seen[0]["completions"] == [[{"role": "assistant", "content": "7", "reasoning_content": "Hm"}]]
    assert seen[0]["completion_ids"] == [[len("<think>\nHm\n</think>\n\n7")]]


def test_a_class_gets_the_answer_the_thought_and_the_whole(serve):
    class Echo(Episode):
        def start(self, task):
            return Observation("go")

        def step(self, reply):
            return Observation("|".join([reply.text, reply.thought, reply.whole]))

        def score(self, transcript):
            return {"a": sum("Hm" in it["content"] for it in transcript.messages if it["role"] == "assistant")}

    stream = serve(environment(Echo)).start()
    assert said(stream.think("Hm", "7")) == [("user", "7|Hm|<think>\nHm\n</think>\n\n7")]
    assert said(stream.say("7")) == [("user", "7||7")] and stream.finish().rewards == {"a": 0}


def throw(error):
    raise error


RESULTS = {
    "digits": (lambda: 10**5000, "{'error': 'Exceeds the limit"),
    "key": (lambda: throw(KeyError(10**5000)), "{'error': 'KeyError'}"),
    "surrogate": (lambda: "a\ud800", "a?"),
    "lock": (lambda: [threading.Lock()], "[<unlocked"),
    "exit": (lambda: sys.exit(1), "{'error': 'the environment raised SystemExit"),
    "huge": (lambda: "x" * (70 << 20), "xxx"),
}


@pytest.mark.parametrize("name", RESULTS)
def test_whatever_a_tool_gives_its_episode_is_scored(serve, name, monkeypatch):
    # The test's client takes 4 MiB.
    monkeypatch.setattr("troupe._play._LONGEST_ANSWER", 1 << 20)

    def run() -> object:
        """Runs."""
        return RESULTS[name][0]()

    def one(log_metric, **_):
        for value in (None, float("inf"), 10**400, 2):
            log_metric("figure\ud800", value)
        return [1]

    tokenizer = SimpleNamespace(encode=lambda text, add_special_tokens: [len(text.encode())], eos_token_id=0)
    rows = [{"prompt": [{"role": "user", "content": "?"}]}]
    stream = serve(
        from_trl(train_dataset=rows, tools=[run], reward_funcs=one, tokenizer=tokenizer, eval_fraction=0)
    ).start()
    assert said(stream.use(("run", {}), ("run", {})))[0][1].startswith(RESULTS[name][1])
    last = stream.say("")
    assert (last.rewards, last.metrics["figure?"]) == ({"one": 1}, 2)


def test_a_metric_that_overflows_is_left_out(serve):
    class Ratio(Episode):
        def start(self, task):
            return Observation("go")

        def score(self, transcript):
            return Observation(rewards={"a": 0}, metrics={"far": float("inf"), "vast": -(10**400), "near": 1})

    last = serve(environment(Ratio)).start().say("")
    assert (last.rewards, last.metrics) == ({"a": 0}, {"near": 1})
