"""An agent on LangGraph, as a function."""

import os
from typing import Literal

import troupe
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

# If this is on, it sends each run to LangSmith.
os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"


def weather(city: Literal["Oslo", "Lima"]) -> str:
    """The weather in a city."""
    return "Rain" if city == "Oslo" else "Sun"


async def agent(row, endpoint):
    model = ChatOpenAI(model="trained", base_url=endpoint.openai_base_url, api_key=endpoint.api_key, streaming=True)

    async def speak(state):
        choice = "required" if len(state["messages"]) == 1 else "auto"
        return {"messages": [await model.bind_tools([weather], tool_choice=choice).ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(speak).add_node("tools", ToolNode([weather]))
    graph.add_edge(START, "speak").add_conditional_edges("speak", tools_condition).add_edge("tools", "speak")
    state = await graph.compile().ainvoke({"messages": [("user", row["question"])]})
    return sum(map(state["messages"][-1].content.count, "aeiou"))


env = troupe.from_agent(agent, train_dataset="rows.jsonl")
