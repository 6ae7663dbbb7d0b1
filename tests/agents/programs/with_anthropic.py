"""What the `anthropic` package expects of a server, on the dictated model. It prints 1 if all of it holds."""

from typing import Literal

import anthropic
import pydantic
import pytest

TEXT = "It is café weather. STOP here."
client = anthropic.Anthropic(max_retries=0, _strict_response_validation=True)


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


TOOLS = [{"name": name, "input_schema": Place.model_json_schema()} for name in ("weather", "time")]


def asking(text, *later, **more):
    return {"model": "trained", "max_tokens": 1024, "messages": [{"role": "user", "content": text}, *later], **more}


def streamed(**request):
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


def read(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


for create in (client.messages.create, streamed):
    plain = create(**asking("Hello", system="Be brief."))
    assert (plain.content[0].text, plain.stop_reason, plain.usage.output_tokens) == (TEXT, "end_turn", 5)
    stopped = create(**asking("Hello", stop_sequences=["STOP"]))
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (TEXT[:20], "stop_sequence", "STOP")
    assert create(**asking("ramble", max_tokens=2)).stop_reason == "max_tokens"
    assert create(**asking("Hello", {"role": "assistant", "content": "It is "})).content[0].text == TEXT[6:]
    assert [it.text for it in create(**asking("ponder")).content] == ["Yes, indeed."]
    thought, answer = create(**asking("ponder", thinking={"type": "enabled", "budget_tokens": 1024})).content
    assert (thought.thinking, answer.text) == ("Hm, well.", "Yes, indeed.")

    first = create(**asking("The weather?", tools=TOOLS))
    assert first.stop_reason == "tool_use" and [it.input["city"] for it in first.content[1:]] == ["Oslo", "Lima"]
    results = [{"type": "tool_result", "tool_use_id": it.id, "content": "Sun"} for it in first.content[1:]]
    later = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = create(**asking("The weather?", *later, tools=TOOLS))
    # Rendered from its text, the reply would take over a hundred tokens.
    assert second.content[0].text == TEXT and 0 < read(second.usage) - read(first.usage) < 55
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(create(**asking("The weather?", tools=TOOLS, tool_choice=one)).content) == 2
    assert create(**asking("Hello", tools=TOOLS, tool_choice={"type": "any"})).content[0].type == "tool_use"
    assert (
        create(**asking("Hello", tools=TOOLS, tool_choice={"type": "tool", "name": "time"})).content[0].name == "time"
    )

assert client.messages.parse(**asking("Hello"), output_format=Place).parsed_output
assert list(client.models.list())
with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refused:
    streamed(**asking("long " * 3000))
assert refused.value.body["type"] == "error" and refused.value.body["error"]["type"] == "invalid_request_error"
with pytest.raises(anthropic.AuthenticationError) as refused:
    client.with_options(api_key="wrong").messages.create(**asking("Hello"))
assert refused.value.body["error"]["type"] == "authentication_error"
print(1)
