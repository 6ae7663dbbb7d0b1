"""An agent on the OpenAI Agents SDK, as a command. It speaks the Responses API."""

import json
import sys
from typing import Literal

from agents import Agent, ModelSettings, Runner, function_tool, set_tracing_disabled

# It would send each run to OpenAI.
set_tracing_disabled(True)


@function_tool
def weather(city: Literal["Oslo", "Lima"]) -> str:
    """The weather in a city."""
    return "Rain" if city == "Oslo" else "Sun"


agent = Agent(name="Guide", model="trained", tools=[weather], model_settings=ModelSettings(tool_choice="required"))
result = Runner.run_sync(agent, json.load(sys.stdin)["question"])
print(sum(map(result.final_output.count, "aeiou")))
