"""What the `openai` package expects of a server, on the dictated model. It prints 1 if all of it holds."""

from typing import Literal

import openai
import pydantic
import pytest

TEXT = "It is café weather. STOP here."
client = openai.OpenAI(max_retries=0, _strict_response_validation=True)


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


def asking(text, **more):
    return {"model": "trained", "messages": [{"role": "user", "content": text}], **more}


SCHEMA = Place.model_json_schema()
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "time")]
FLAT_TOOLS = [{"type": "function", "strict": False, **tool["function"]} for tool in TOOLS]


def streamed_chat(**request):
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def check_chat(create):
    plain = create(**asking("Hello"))
    assert (plain.choices[0].message.content, plain.choices[0].finish_reason) == (TEXT, "stop")
    assert plain.usage.completion_tokens == 5 and plain.usage.total_tokens == plain.usage.prompt_tokens + 5
    assert create(**asking("Hello", stop=["STOP"])).choices[0].message.content == "It is café weather. "
    assert [it.message.content for it in create(**asking("Hello", n=2)).choices] == [TEXT] * 2
    cut = create(**asking("ramble", max_completion_tokens=3)).choices[0]
    assert (cut.message.content, cut.finish_reason) == ("on and " * 3, "length")
    thought = create(**asking("ponder"))
    assert (thought.choices[0].message.reasoning_content, thought.choices[0].message.content) == (
        "Hm, well.",
        "Yes, indeed.",
    )
    assert thought.usage.completion_tokens_details.reasoning_tokens == 4


def check_chat_tools(create):
    request = asking("The weather?", tools=TOOLS)
    first = create(**request)
    message = first.choices[0].message
    assert (message.content, first.choices[0].finish_reason) == ("I will look.", "tool_calls")
    assert [Place.model_validate_json(it.function.arguments).city for it in message.tool_calls] == ["Oslo", "Lima"]
    results = [{"role": "tool", "tool_call_id": it.id, "content": "Sun"} for it in message.tool_calls]
    second = create(**request | {"messages": [*request["messages"], message, *results]})
    # Rendered from its text, the reply would take over a hundred tokens.
    assert second.choices[0].message.content == TEXT and 0 < second.usage.prompt_tokens - first.usage.total_tokens < 50
    assert len(create(**request, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert create(**request, tool_choice="none").choices[0].message.tool_calls is None
    assert create(**asking("Hello", tools=TOOLS, tool_choice="required")).choices[0].message.tool_calls
    [named] = (
        create(**request, tool_choice={"type": "function", "function": {"name": "time"}}).choices[0].message.tool_calls
    )
    assert named.function.name == "time" and Place.model_validate_json(named.function.arguments)


def streamed_response(**request):
    with client.responses.stream(**request) as stream:
        events = list(stream)
    assert [it.sequence_number for it in events] == list(range(len(events)))
    whole = events[-1].response
    assert "".join(it.delta for it in events if it.type == "response.output_text.delta") == whole.output_text
    return whole


def check_responses(create):
    thought = create(model="trained", input="ponder", instructions="Be brief.")
    assert (thought.output[0].content[0].text, thought.output_text) == ("Hm, well.", "Yes, indeed.")
    cut = create(model="trained", input="ramble", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )
    question = [{"role": "user", "content": [{"type": "input_text", "text": "The weather?"}]}]
    first = create(model="trained", input=question, tools=FLAT_TOOLS)
    assert [it.type for it in first.output] == ["message", "function_call", "function_call"]
    results = [{"type": "function_call_output", "call_id": it.call_id, "output": "Sun"} for it in first.output[1:]]
    for history in ({"input": question + first.output + results}, {"input": results, "previous_response_id": first.id}):
        second = create(model="trained", tools=FLAT_TOOLS, **history)
        assert second.output_text == TEXT and 0 < second.usage.input_tokens - first.usage.total_tokens < 50
    *_, named = create(
        model="trained", input="Hello", tools=FLAT_TOOLS, tool_choice={"type": "function", "name": "time"}
    ).output
    assert named.name == "time"


for create in (client.chat.completions.create, streamed_chat):
    check_chat(create)
    check_chat_tools(create)
for create in (client.responses.create, streamed_response):
    check_responses(create)
assert client.chat.completions.parse(**asking("Hello"), response_format=Place).choices[0].message.parsed
assert client.responses.parse(model="trained", input="Hello", text_format=Place).output_parsed
assert client.models.retrieve(client.models.list().data[-1].id)

for stream in (False, True):
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(**asking("long " * 3000, stream=stream))
    assert refused.value.code == "context_length_exceeded"
with pytest.raises(openai.BadRequestError, match="reply form"):
    client.chat.completions.create(
        **asking("Hi", response_format={"type": "json_schema", "json_schema": {"schema": {"type": 1}}})
    )
with pytest.raises(openai.NotFoundError):
    client.embeddings.create(model="trained", input="Hello")
with pytest.raises(openai.AuthenticationError) as refused:
    client.with_options(api_key="wrong").responses.create(model="trained", input="Hello")
assert refused.value.code == "invalid_api_key"
print(1)
