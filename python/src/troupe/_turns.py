"""What passes between the model and an episode."""

import contextlib
import json
from collections.abc import Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NotRequired, Self, TypedDict

from ._errors import InputError
from ._tools import Tool

Rewards = Mapping[str, float | None]
"""Rewards by name. One that is absent, None or NaN is missing, which is not zero."""

_ROLES = ("system", "user", "assistant", "tool")
_FIELDS = {"assistant": ("tool_calls",), "tool": ("tool_call_id", "name")}


class Message(TypedDict):
    """A chat message. Its role is "system", "user", "assistant" or "tool"."""

    role: str
    content: str
    tool_calls: NotRequired[list[dict[str, Any]]]
    """An assistant's earlier calls, as transformers spells them."""
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    """In a tool's result: the call and the tool that it is from."""
    tools: NotRequired[list[dict[str, Any]]]
    """In a prompt: definitions that the model is shown, but whose calls the episode does not take."""


@dataclass(frozen=True)
class ToolCall:
    """A call as the model wrote it, so the tool may not exist and the arguments may not suit it."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    """What the model said in one turn."""

    text: str
    """The answer: what follows the thought, if there was one. Empty if the thought was never closed."""
    cut_off: bool = False
    """The token limit ended the reply, and with it the episode."""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_error: str = ""
    """Why `text` holds a call that could not be read, in words for the model."""
    thought: str = ""
    """What the model thought first, without its tags. It is no part of the answer."""
    whole: str = ""
    """All that the model wrote, tags included. By default, `text`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "whole", self.whole or self.text)

    @classmethod
    def call(cls, name: str, /, **arguments: Any) -> Self:
        """A baseline's reply that calls one tool."""
        text = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
        return cls(text, tool_calls=[ToolCall(name, arguments)])


@dataclass(frozen=True)
class Choices:
    """The reply is one of these."""

    choices: Sequence[str]


@dataclass(frozen=True)
class Regex:
    """The whole reply matches this, in Rust's syntax: no look-around."""

    pattern: str


@dataclass(frozen=True)
class JsonSchema:
    """The reply is JSON that satisfies this."""

    schema: Mapping[str, Any]


@dataclass(frozen=True)
class AnyToolCall:
    """The reply is exactly one call of one of the episode's tools."""


Form = Choices | Regex | JsonSchema | AnyToolCall


@dataclass(frozen=True)
class Observation:
    """An episode's opening, or its answer to a reply."""

    messages: str | Sequence[Message] = ()
    """What the model reads next: the prompt at first, then only what is new. A string is a user's message.

    If the prompt ends with an assistant's message, the model continues it, and the first reply is what it adds.
    """
    _: KW_ONLY
    rewards: Rewards = field(default_factory=dict)
    """What the last reply earned."""
    done: bool = False
    tools: Sequence[Tool] = ()
    """In the opening only: what the model may call."""
    form: Form | None = None
    """What the next reply is sampled inside. A run can switch that off, so check the reply all the same."""
    malformed: bool = False
    """The last reply could not be parsed."""
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    """Figures that are logged but not trained on. An episode keeps the last value of each."""
    task_key: str | None = None
    """In the opening only: equal for two tasks exactly when they are copies. By default, a hash of a row."""
    expected: str | None = None
    """In the opening only: the right answer, for reports. By default, a row's `answer` or the like."""


@dataclass
class Transcript:
    """An episode so far."""

    messages: list[Message] = field(default_factory=list)
    """Every message from the prompt on, the model's answers included."""
    replies: list[Reply] = field(default_factory=list)
    done: bool = False
    """The episode ended itself, rather than at one of the run's limits."""


def read_messages(given: object) -> list[Message]:
    """Checks a prompt or an observation's messages. What the protocol cannot carry is refused, not dropped."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, (list, Sequence)):
        raise InputError(f"expected text or a list of messages, but got {given!r:.80}")
    return list(map(_read_message, given))


def read_tools(given: object) -> list[dict[str, Any]]:
    """Definitions of tools, which may be written as JSON."""
    tools = _objects(given)
    if tools is None or not all(_is_named(it.get("function", it)) for it in tools):
        raise InputError(f"`tools` must be a list of definitions, each with a `name`, but got {given!r:.80}")
    return tools


def read_content(content: object) -> str:
    """The text of a message, which may be a list of blocks as transformers writes them."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(block, Mapping) for block in content):
        raise InputError(f"a message's `content` must be text, but got {content!r:.80}")
    for block in content:
        if block.get("type") != "text" or not isinstance(block.get("text"), str):
            raise InputError(f"a message's `content` must be text, but has a part of the type {block.get('type')!r}")
        _refuse_others(block, "a part of a message", "type", "text")
    return "".join(block["text"] for block in content)


def encodable(text: str) -> str:
    """A model can make a tool echo half of a surrogate pair, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def _read_message(given: Any) -> Message:
    if type(given) is dict and len(given) == 2 and given.get("role") in _ROLES and type(given.get("content")) is str:
        return {"role": given["role"], "content": given["content"]}
    message: Any = {}
    if isinstance(given, Mapping):
        others = (*_FIELDS.get(str(given.get("role")), ()), "tools")
        _refuse_others(given, "a message", "role", *others, "content")
        message = {name: it for name, it in given.items() if name in others and not _is_empty(it)}
    if (
        not isinstance(given, Mapping)
        or given.get("role") not in _ROLES
        or not ("content" in given or "tool_calls" in message)
    ):
        raise InputError(f"a message needs a `role` ({', '.join(_ROLES)}) and `content`, but got {given!r:.80}")
    if "tool_calls" in message:
        message["tool_calls"] = _read_calls(message["tool_calls"])
    if "tools" in message:
        message["tools"] = read_tools(message["tools"])
    content = "" if given.get("content") is None and "tool_calls" in message else read_content(given["content"])
    read: Message = {"role": given["role"], "content": content}
    read.update({name: it for name, it in message.items() if it})  # type: ignore[typeddict-item]
    return read


def _read_calls(given: object) -> list[dict[str, Any]]:
    """Each as `{"type": "function", "function": {"name": …, "arguments": {…}}}`, with any `id`."""
    problem = f"`tool_calls` must be calls, each with a `name` and an object of `arguments`, but got {given!r:.80}"
    if (listed := _objects(given)) is None:
        raise InputError(problem)
    calls = []
    for call in ({name: it for name, it in written.items() if it is not None} for written in listed):
        if "function" not in call:
            function = {name: it for name, it in call.items() if name != "id"}
            call = {"type": "function", "function": function} | ({"id": call["id"]} if "id" in call else {})
        if not _is_named(function := call["function"]):
            raise InputError(problem)
        if not isinstance(arguments := _unspelt(function.get("arguments") or {}), Mapping):
            raise InputError(problem)
        calls.append(call | {"function": {**function, "arguments": arguments}})
    return calls


def _objects(given: object) -> list[dict[str, Any]] | None:
    """A list, which like its items may be written as text, since Arrow wants one type for a whole column."""
    items: list[Any] = (
        [_unspelt(it) for it in listed] if isinstance(listed := _unspelt(given), list | tuple) else [None]
    )
    return list(map(dict, items)) if all(isinstance(it, Mapping) for it in items) else None


def _unspelt(value: Any) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _is_named(value: object) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("name"), str)


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, Sized) and not len(value))


def _refuse_others(fields: Mapping[str, Any], what: str, *carried: str) -> None:
    # `datasets` gives every message the fields of any, as None.
    for name, value in fields.items():
        if name not in carried and not _is_empty(value):
            raise InputError(
                f"{what} has `{name}`, which would not reach the prompt; write it in the `{carried[-1]}`, or remove it"
            )
