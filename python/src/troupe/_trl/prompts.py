"""A row's prompt: how it is made, what of it reaches the model, and which rows share it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence, Sized
from json.encoder import encode_basestring_ascii
from typing import Any

from .._errors import InputError
from .._fingerprint import hashed
from .._identity import normal
from .._turns import Message, read_messages, read_tools
from . import literal
from .files import Padded
from .sources import Reading

Row = dict[str, Any]

_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
_SPECIAL_COLUMNS = frozenset((*_MEDIA_COLUMNS, "chat_template_kwargs", "tools"))
_BRACES = re.compile(r"\{\{|\}\}|\{(\w[^{}]*)\}")


def maker(reading: Reading) -> Callable[[Row], Any] | None:
    """What gives a row its `prompt`, unless it has its own."""
    template, field = reading.prompt_template, reading.prompt_field
    if template is None:
        return None if field == "prompt" else lambda row: literal.messages(_field(row, field))
    if field != "prompt":
        raise InputError("prompt_template takes the place of prompt_field, so pass only one of them")
    try:
        messages = read_messages(template)
    except InputError as error:
        raise InputError(f"prompt_template: {error}") from None
    named = {found[1] for it in messages for found in _BRACES.finditer(it["content"]) if found[1]}
    if not named:
        raise InputError(
            'prompt_template names no field, so every prompt would be the same; write one as in "{question}"'
        )
    if "answer" in named:
        raise InputError("prompt_template: {answer} would give the answer away; to show those words, write {{answer}}")
    if isinstance(template, str):
        return lambda row: _fill(template, row)
    return lambda row: [{**it, "content": _fill(it["content"], row)} for it in messages]


def opening(row: Row, prompt: Any) -> list[Message]:
    """What the model reads of `prompt`, which is the row's with whatever an environment added."""
    messages = read_messages(prompt)
    if type(row) is Padded and sum(map(len, messages)) > 2 * len(messages):
        messages = read_messages(_unpadded(prompt))
    if messages and _has_tools(row):
        messages[0]["tools"] = read_tools(_unpadded(row["tools"]) if type(row) is Padded else row["tools"])
    return messages


def checked_key(row: Row, *, has_environment: bool, has_tools: bool) -> bytes | None:
    """The row's key, if it has a prompt. An environment's `reset` may supply that, or the rest of it."""
    prompt = row.get("prompt")
    if not _SPECIAL_COLUMNS.isdisjoint(row):
        _check_columns(row, has_tools=has_tools)
    elif type(prompt) is str and prompt.strip():
        return key([{"role": "user", "content": prompt}])
    if prompt is None and has_environment:
        return None
    if "prompt" not in row:
        columns = ", ".join(map(repr, row)) or "none"
        raise InputError(
            f"it has no `prompt`; its columns are {columns}, which prompt_field or prompt_template can name"
        )
    messages = [] if prompt is None else opening(row, prompt)
    for message in messages:
        if has_environment or message["content"].strip():
            break
    else:
        raise InputError("its prompt is empty")
    if "tool_calls" in messages[-1]:
        raise InputError("its prompt ends with a tool call that has no result")
    return key(messages)


def key(messages: Sequence[Message]) -> bytes:
    """Equal for prompts that differ at most in Unicode's form, and in the space around their messages."""
    spelt = []
    for it in messages:
        others = "" if len(it) == 2 else f", {json.dumps({**it, 'content': ''})}"
        spelt.append(f'["{it["role"]}", {encode_basestring_ascii(normal(it["content"]))}{others}]')
    return hashed(f"[{', '.join(spelt)}]")


def _has_tools(row: Row) -> bool:
    """A list of names is the task's own data. Schemas are often stored as JSON."""
    return "tools" in row and "{" in str(row["tools"])


def _check_columns(row: Row, *, has_tools: bool) -> None:
    """Refuses what transformers would put in the prompt, and the protocol cannot carry."""
    given = {name: it for name, it in row.items() if it is not None and not (isinstance(it, Sized) and not len(it))}
    for name in filter(given.__contains__, _MEDIA_COLUMNS):
        raise InputError(f"it has `{name}`, and only text can be trained on; remove the column, or rename it")
    arguments = given.get("chat_template_kwargs", {})
    if not isinstance(arguments, Mapping) or any(value is not None for value in arguments.values()):
        raise InputError(
            "its `chat_template_kwargs` would not reach the prompt; remove the column, and set model.template_args"
        )
    if has_tools and _has_tools(row):
        raise InputError(
            "its `tools` would not reach the prompt, which shows those of tools= and of the environment. If only "
            "rewards read the column, rename it"
        )


def _unpadded(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _unpadded(it) for name, it in value.items() if it is not None}
    return list(map(_unpadded, value)) if isinstance(value, list) else value


def _fill(template: str, row: Row) -> str:
    """Text goes in as it is, None as nothing, and anything else as JSON. A doubled brace stands for one."""

    def piece(found: re.Match[str]) -> str:
        value = found[0][0] if found[1] is None else _field(row, found[1])
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, Mapping | list | tuple | bool):
            return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
        return str(value)

    return _BRACES.sub(piece, template)


def _field(value: Any, path: str) -> Any:
    """A dot leads into a dict or a list, unless a name has it."""
    if isinstance(value := literal.read(value), list | tuple):
        value = {str(at): it for at, it in enumerate(value)}
    if not isinstance(value, Mapping):
        raise InputError(f"`{path}` would be inside {value!r:.80}")
    name = path
    while name not in value and "." in name:
        name = name.rpartition(".")[0]
    if name not in value:
        raise InputError(f"it has no field `{path}`; the fields are {', '.join(map(repr, value)) or 'none':.400}")
    return value[name] if name == path else _field(value[name], path[len(name) + 1 :])
