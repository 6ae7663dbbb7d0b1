"""Between the package's types and the protocol's. What an environment gives is checked here."""

import dataclasses
import json
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from .._environment import Environment, Task
from .._turns import (
    AnyToolCall,
    Choices,
    Form,
    JsonSchema,
    Message,
    Observation,
    Regex,
    Reply,
    ToolCall,
    encodable,
    read_messages,
)
from . import messages as pb

_LONGEST_EXPECTED = 4000


def description(environment: Environment) -> pb.Description:
    """The answer to Describe."""
    return pb.Description(
        name=environment.name,
        scenarios=[
            pb.Scenario(name=it.name, train_tasks=len(it.train), eval_tasks=len(it.eval), weight=it.weight)
            for it in environment.scenarios
        ],
        reward_names=environment.rewards,
        fingerprint=environment.fingerprint,
        baselines=[pb.BASELINE_RANDOM, *([pb.BASELINE_HEURISTIC] if environment.defines("heuristic") else [])],
        choices=environment.choices,
        opaque=environment.opaque,
        has_scorer=environment.scorer is not None,
    )


def read_task(environment: Environment, task: pb.Task) -> Task:
    """Raises LookupError if the environment has no such task."""
    if task.split not in (pb.SPLIT_TRAIN, pb.SPLIT_EVAL):
        raise LookupError("the task names no split")
    return environment.task(task.scenario, "train" if task.split == pb.SPLIT_TRAIN else "eval", task.seed)


def read_message(message: pb.Message) -> Message:
    """With its other fields, such as `tool_calls`."""
    read: Message = {"role": message.role, "content": message.content}
    read.update(json.loads(message.fields or "{}"))
    return read


def read_reply(reply: pb.Reply) -> Reply:
    """Arguments that Python cannot read are the model's fault, like any other call that cannot be parsed."""
    said = Reply(reply.text, reply.cut_off, thought=reply.thought, whole=reply.whole)
    try:
        calls = [ToolCall(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
    except (ValueError, RecursionError):
        calls = None
    if calls is None or not all(isinstance(call.arguments, dict) for call in calls):
        return dataclasses.replace(said, tool_call_error="The tool call's arguments must be a JSON object.")
    return dataclasses.replace(said, tool_calls=calls, tool_call_error=reply.tool_call_error)


def reply(chosen: Reply) -> pb.Reply:
    """A baseline's reply."""
    calls = [pb.ToolCall(name=call.name, arguments=json.dumps(call.arguments)) for call in chosen.tool_calls]
    return pb.Reply(
        text=chosen.text,
        cut_off=chosen.cut_off,
        tool_calls=calls,
        tool_call_error=chosen.tool_call_error,
        thought=chosen.thought,
        whole="" if chosen.whole == chosen.text else chosen.whole,
    )


def observation(given: Observation, declared: Sequence[str]) -> pb.Observation:
    """Leaves out the rewards and metrics that are missing."""
    if unknown := [name for name in given.rewards if name not in declared]:
        raise ValueError(f"the reward `{unknown[0]}` is not among the environment's: {', '.join(declared)}")
    return pb.Observation(
        messages=list(map(_message, read_messages(given.messages))),
        rewards=_present(given.rewards, "reward"),
        done=bool(given.done),
        tools=[
            pb.Tool(name=it.name, description=it.description, parameters=json.dumps(it.parameters))
            for it in given.tools
        ],
        form=None if given.form is None else _form(given.form),
        malformed=bool(given.malformed),
        # Nothing is trained on a metric, so one that overflows must not lose the episode.
        metrics=_present({name: it for name, it in given.metrics.items() if not _overflows(it)}, "metric"),
        task_key=encodable(given.task_key or ""),
        expected=encodable("" if given.expected is None else str(given.expected))[:_LONGEST_EXPECTED],
    )


def number(value: Any, what: str) -> float | None:
    """A finite float, or None for None and NaN. Booleans and NumPy's and PyTorch's scalars are numbers too."""
    if value is None:
        return None
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"{what} is {value!r:.80}, which is not a number or None")
    if math.isinf(result := float(value)):
        raise ValueError(f"{what} is {result}, which is not finite")
    return None if math.isnan(result) else result


def _message(message: Message) -> pb.Message:
    others = {name: it for name, it in message.items() if name not in ("role", "content")}
    fields = json.dumps(others, ensure_ascii=False, allow_nan=False, default=str) if others else ""
    return pb.Message(role=message["role"], content=encodable(message["content"]), fields=encodable(fields))


def _present(values: Mapping[str, float | None], kind: str) -> dict[str, float]:
    numbers = {name: number(value, f"the {kind} `{name}`") for name, value in values.items()}
    return {encodable(name): value for name, value in numbers.items() if value is not None}


def _overflows(value: Any) -> bool:
    return hasattr(value, "__float__") and bool(abs(value) > sys.float_info.max)


def _form(form: Form) -> pb.ReplyForm:
    match form:
        case Choices(choices):
            return pb.ReplyForm(choices=pb.Choices(choices=choices))
        case Regex(pattern):
            return pb.ReplyForm(regex=pattern)
        case JsonSchema(schema):
            return pb.ReplyForm(json_schema=json.dumps(schema))
        case AnyToolCall():
            return pb.ReplyForm(tool_call=pb.AnyToolCall())
    raise TypeError(f"the form is {form!r:.80}, which is not a Choices, Regex, JsonSchema or AnyToolCall")
