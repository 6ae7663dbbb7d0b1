"""A template that shows no tools: its export must give transformers the contexts that were trained in."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import TINY_LLAMA

PLAIN = (TINY_LLAMA / "chat_template.jinja").read_text()
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + PLAIN
)
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Århus", "<b>"]}}, "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "description": "Looks up.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "rest", "description": "Waits.", "parameters": {"type": "object"}}},
]
CALLS = [{"type": "function", "function": {"name": "sky", "arguments": {"city": city}}} for city in ("Århus", "<b>")]
TALK = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "I will look.", "tool_calls": CALLS},
    {"role": "tool", "content": "Wet"},
    {"role": "tool", "content": "Dry"},
    {"role": "assistant", "content": "In one."},
]


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]], ids=["alone", "system"])
@pytest.mark.parametrize("template", [PLAIN, STRICT], ids=["plain", "strict"])
def test_transformers_shows_tools_as_training_did(folder, template, system):
    messages = system + TALK
    (folder.path / "own.jinja").write_text(template)
    (folder.path / "rows.jsonl").write_text(json.dumps({"messages": messages, "tools": TOOLS}))
    run = f'model = {{ name = "{TINY_LLAMA}", chat_template = "own.jinja" }}\nwarm_start.data = "rows.jsonl"\n'
    (folder.path / "run.toml").write_text(f'{run}device = "cpu"\ntrain.steps = 0')
    folder.learner("--config", "run.toml", "--out", "run")

    tokenizer = AutoTokenizer.from_pretrained(folder.path / "run/adapter")

    def ids(count, **more):
        return tokenizer.apply_chat_template(messages[:count], tools=TOOLS, **more)["input_ids"]

    whole = ids(len(messages))
    labels = [-100] * len(whole)
    for place in (place for place, message in enumerate(messages) if message["role"] == "assistant"):
        reply = slice(len(ids(place, add_generation_prompt=True)), len(ids(place + 1)) - 1)
        labels[reply] = whole[reply]
    model = AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype=torch.float32)
    loss = model(torch.tensor([whole]), labels=torch.tensor([labels])).loss.item()
    (step,) = json.loads((folder.path / "run/warm_start.json").read_text())["steps"]
    assert (step["loss"], step["packed_tokens"]) == (pytest.approx(loss, rel=1e-5), len(whole) - 2)
