"""`learner serve` and `learner chat`, on the model of random bytes."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from harness import ROOT, TINY_LLAMA, attempt

SETTINGS = ("sampling.max_new_tokens=100", "train.learning_rate=0.02", "env.options.eval_fraction=0.5", "eval.tasks=5")


@pytest.fixture(scope="module")
def runs(shared):
    shared.runs("plain.py", "straight")
    shared.train(*SETTINGS, out="first")
    shared.train(*SETTINGS, "lora.rank=8", 'lora.targets=["q_proj", "up_proj"]', out="second")
    return shared


def connect(variables):
    return openai.OpenAI(base_url=variables["OPENAI_BASE_URL"], api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def client(runs):
    return connect(runs.serve("first", "other=second/adapter"))


def say(client, model="trained", text="Row 1", **more):
    return client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], **more)


def test_each_model_replies_as_it_did_in_its_evaluation(runs, client):
    assert [it.id for it in client.models.list()] == ["first", "other", str(TINY_LLAMA)]
    seen = set()
    for model, run, step in [("first", "first", 2), ("other", "second", 2), ("base", "first", 0)]:
        variables = runs.serve(f"trained={run}") if model == "other" else {"OPENAI_BASE_URL": str(client.base_url)}
        program = (
            (runs.path / "plain.py").read_text().replace('"trained"', repr(model if model != "other" else "trained"))
        )
        program = program.replace("return vowels(first, ", "return (lambda *it: json.dumps(it))(first, ")
        for episode in runs.lines(f"{run}/episodes/eval-{step:06}.jsonl"):
            row = json.dumps({"question": episode["prompt"][0]["content"]})
            variables = {"OPENAI_API_KEY": "unused", "OPENAI_BASE_URL": variables["OPENAI_BASE_URL"].rstrip("/")}
            done = attempt(sys.executable, "-c", program, "straight", stdin=row, env=variables)
            replies = [it["content"] for it in json.loads(done.stdout or pytest.fail(done.stderr))]
            assert replies == [turn["reply"] for turn in episode["turns"][1:]]
            seen.add((row, *replies))
    assert len(seen) == 15


def test_adapters_of_two_shapes_reply_together_as_each_does_alone(runs, client):
    alone = connect(runs.serve("second"))
    asks = [(model, f"Row {row}") for row in range(16) for model in ("first", "other")]
    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(lambda ask: say(client, *ask, max_tokens=8).choices[0].message.content, asks))
    for (model, text), reply in zip(asks, together, strict=True):
        server = (client, "first") if model == "first" else (alone, "second")
        assert reply == say(*server, text, max_tokens=8).choices[0].message.content


def test_a_request_sets_the_sampling_and_a_prefix_is_cached(client):
    def draw(**more):
        return say(client, **more).choices[0].message.content

    assert draw() == draw() != draw(temperature=1, seed=1) == draw(temperature=1, seed=1) != draw(temperature=1)
    assert draw() == draw(frequency_penalty=1, extra_body={"top_k": 999})
    first, second = (say(client, text=f"{'A long prompt. ' * 20}{end}", max_tokens=1).usage for end in "ab")
    assert first.prompt_tokens_details.cached_tokens < 20 < 200 < second.prompt_tokens_details.cached_tokens


def test_a_reply_that_the_client_begins_follows_the_ids_that_were_sampled(client):
    messages = anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key=client.api_key).messages

    def ask(*texts):
        history = [{"role": ["user", "assistant"][place % 2], "content": text} for place, text in enumerate(texts)]
        return messages.create(model="first", max_tokens=30, messages=history)

    reply = ask("Begin").content[0].text
    whole, begun = (ask("Begin", reply, "More", *start).usage for start in ([], ["q"]))
    # Its bytes are not UTF-8, so its text would be cut into many more tokens.
    assert "\ufffd" in reply
    assert begun.input_tokens + begun.cache_read_input_tokens == whole.input_tokens + whole.cache_read_input_tokens + 1


def test_a_stream_comes_in_pieces_that_add_up(client):
    whole = say(client, "base", max_tokens=1500, temperature=1, seed=3).choices[0].message.content
    stream = say(client, "base", max_tokens=1500, temperature=1, seed=3, stream=True)
    pieces = [chunk.choices[0].delta.content for chunk in stream]
    assert "".join(filter(None, pieces)) == whole and len(list(filter(None, pieces))) > 1


def test_what_it_cannot_do_is_refused(client):
    with pytest.raises(openai.NotFoundError, match="`first`, `other`") as refused:
        say(client, "gpt-4o")
    assert refused.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        say(client, logprobs=True)
    with pytest.raises(openai.APIStatusError) as refused:
        say(client, text="x" * ((8 << 20) + 1))
    assert refused.value.status_code == 413


def test_wrong_input_is_named(runs):
    free = "--bind=127.0.0.1:0"
    for arguments, words in [
        (["absent"], "holds no LoRA adapter"),
        (["first", "first/adapter", free], "two models would be called `first`"),
        (["first", "--bind=0.0.0.0:0"], "with no credential"),
        (["first", "--set=model.name=dictated", free], "trained on"),
    ]:
        assert words in runs.run("learner", "serve", *arguments, code=2)


def test_chat_keeps_a_conversation_until_it_is_told_to_start_again(runs, client):
    shutil.copytree(runs.path / "first/adapter", runs.path / "bare")
    chat = ("chat", "bare", "--set=eval.max_new_tokens=8", "--set=threads=1")
    said = runs.spawn("learner", *chat, RUST_LOG="off").exits_with(0, "Row 1\nRow 1\n/new\nRow 1\n")
    first = say(client, max_tokens=8).choices[0].message
    messages = [{"role": "user", "content": "Row 1"}, first, {"role": "user", "content": "Row 1"}]
    second = client.chat.completions.create(model="trained", messages=messages, max_tokens=8).choices[0].message
    assert said == f"{first.content}\n{second.content}\n{first.content}\n"


def test_a_released_run_is_served(runs):
    [adapter] = (ROOT / "tests/fixtures/run-format-1").glob("**/adapter/adapter_config.json")
    assert say(connect(runs.serve(adapter.parents[1], f"--set=model.name={TINY_LLAMA}"))).usage.completion_tokens
