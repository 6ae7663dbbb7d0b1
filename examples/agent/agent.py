"""Answers a shopper's question with one of two tools. It reads a task on its input, and prints its reward."""

import json
import sys
from typing import Any

from openai import OpenAI

PRICES = {"apples": 3, "bread": 4, "cheese": 9, "eggs": 5, "honey": 8, "milk": 2, "rice": 6, "tea": 7}
AISLES = {"apples": 11, "bread": 12, "cheese": 13, "eggs": 14, "honey": 15, "milk": 16, "rice": 17, "tea": 18}
TABLES = {"price": PRICES, "aisle": AISLES}
ITEM = {"type": "object", "properties": {"item": {"enum": list(PRICES)}}, "required": ["item"]}
TOOLS: Any = [
    {"type": "function", "function": {"name": "price", "description": "What an item costs.", "parameters": ITEM}},
    {"type": "function", "function": {"name": "aisle", "description": "Where an item is.", "parameters": ITEM}},
]

task = json.load(sys.stdin)
chat = OpenAI().chat.completions
messages: Any = [{"role": "user", "content": task["question"]}]

asking = chat.create(model="trained", messages=messages, tools=TOOLS, tool_choice="required").choices[0].message
messages.append(asking)
found = None
for call in asking.tool_calls or []:
    found = TABLES[call.function.name][json.loads(call.function.arguments)["item"]]
    messages.append({"role": "tool", "tool_call_id": call.id, "content": str(found)})

answer = chat.create(model="trained", messages=messages, tools=TOOLS, tool_choice="none").choices[0].message.content
is_found = found == task["answer"]
is_told = is_found and (answer or "").strip(" \n.$") == str(found)
print(json.dumps({"found": is_found / 2, "told": is_told / 2}))
