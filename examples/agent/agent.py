"""Answers a shopper's question with one of two tools. It reads a task on its input, and prints its reward."""

import json
import os
import re
import sys
from typing import Any
from urllib.request import Request, urlopen

PRICES = {"apples": 3, "bread": 4, "cheese": 9, "eggs": 5, "honey": 8, "milk": 2, "rice": 6, "tea": 7}
TABLES = {"price": PRICES, "aisle": {item: 11 + place for place, item in enumerate(PRICES)}}
ITEM = {"type": "object", "properties": {"item": {"enum": list(PRICES)}}, "required": ["item"]}
TOOLS = [
    {"type": "function", "function": {"name": "price", "description": "What an item costs.", "parameters": ITEM}},
    {"type": "function", "function": {"name": "aisle", "description": "Where an item is.", "parameters": ITEM}},
]


def chat(messages: list[Any], tool_choice: str) -> Any:
    body = json.dumps({"model": "trained", "messages": messages, "tools": TOOLS, "tool_choice": tool_choice})
    headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "content-type": "application/json"}
    with urlopen(Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body.encode(), headers)) as response:
        return json.load(response)["choices"][0]["message"]


task = json.load(sys.stdin)
messages = [{"role": "system", "content": "Look it up, then tell the shopper the number."}]
messages += [{"role": "user", "content": task["question"]}]
messages += [asking := chat(messages, "required")]
found = None
for call in asking.get("tool_calls", []):
    found = TABLES[call["function"]["name"]][json.loads(call["function"]["arguments"])["item"]]
    messages += [{"role": "tool", "tool_call_id": call["id"], "content": str(found)}]
told = re.findall(r"\d+", chat(messages, "none")["content"])
print(json.dumps({"found": (found == task["answer"]) / 2, "told": (told == [str(task["answer"])]) / 2}))
