"""A finished episode, in the terms of TRL's reward functions."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._turns import Reply, read_content
from . import thoughts

_CALL = re.compile(r"\n?<tool_call>.*?(?:\}|</function>)\s*</tool_call>\s*", re.DOTALL)


@dataclass(frozen=True)
class Sample:
    """What the functions are given of one episode."""

    columns: Mapping[str, Any]
    prompt: Any
    turns: Sequence[tuple[Reply, Sequence[Mapping[str, Any]]]]
    """Each reply, and the messages that answered it."""
    has_tools: bool
    environment: object | None = None
    """Its instance. Once that has gone, anything that says that it had one."""
    alone: Mapping[str, float | None] = field(default_factory=dict)
    """What the functions that read `environments` gave it alone, if its instance could not be kept."""

    def completion(self, *, tagged: bool) -> Any:
        """It is `tagged` for a function that names the tags of a thought."""
        if isinstance(self.prompt, str):
            return "".join(thoughts.tagged(reply) if tagged else reply.text for reply, _ in self.turns)
        return [it for reply, answers in self.turns for it in (self._message(reply, tagged=tagged), *answers)]

    def ids(self, tokenizer: Any) -> list[int]:
        """The completion, tokenized again."""
        ids: list[int] = []
        for reply, answers in self.turns:
            ids += tokenizer.encode(reply.whole, add_special_tokens=False)
            if not reply.cut_off and tokenizer.eos_token_id is not None:
                ids.append(tokenizer.eos_token_id)
            for answer in answers:
                ids += tokenizer.encode(text_of(answer["content"]), add_special_tokens=False)
        return ids

    def _message(self, reply: Reply, *, tagged: bool) -> dict[str, Any]:
        """A reply as transformers parses one for a trainer with tools: thoughts and calls apart from the content."""
        if tagged and not self.has_tools:
            return {"role": "assistant", "content": thoughts.tagged(reply)}
        message: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if reply.whole != reply.text:
            message["reasoning_content"] = reply.thought
        if self.has_tools and reply.tool_calls and not reply.tool_call_error:
            prose, calls = _CALL.subn("", message["content"])
            # In Llama's form, the calls are the whole reply.
            message["content"] = prose if calls else ""
            message["tool_calls"] = [
                {"type": "function", "function": {"name": it.name, "arguments": copy.deepcopy(it.arguments)}}
                for it in reply.tool_calls
            ]
        return message


def text_of(content: str | list[Any]) -> str:
    """A tool's result, as the model reads it."""
    is_blocks = content and all(isinstance(it, Mapping) and it.get("type") in ("text", "image") for it in content)
    return read_content(content) if is_blocks else str(content)
