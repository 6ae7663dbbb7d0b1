"""Serves environments and rewards written in Python to Troupe.

Describe one with `Environment`, or with `from_trl` if it was written for TRL, and pass it to `serve`. `from_agent`
makes one of a function that calls a chat API. A `Scorer` adds rewards to any environment.
"""

from ._agent import Endpoint, from_agent
from ._environment import Environment, Episode, Scenario, Task
from ._errors import InputError
from ._server import serve
from ._tools import Tool
from ._trl import from_trl
from ._trl.scorer import Scorer
from ._turns import AnyToolCall, Choices, JsonSchema, Message, Observation, Regex, Reply, Rewards, ToolCall, Transcript

__all__ = [
    "AnyToolCall",
    "Choices",
    "Endpoint",
    "Environment",
    "Episode",
    "InputError",
    "JsonSchema",
    "Message",
    "Observation",
    "Regex",
    "Reply",
    "Rewards",
    "Scenario",
    "Scorer",
    "Task",
    "Tool",
    "ToolCall",
    "Transcript",
    "from_agent",
    "from_trl",
    "serve",
]
