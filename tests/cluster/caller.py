"""An agent for a pod: a command, and a function."""

import asyncio
import json
import os
import sys
from typing import Any
from urllib.request import Request, urlopen


def play(row: dict[str, Any], url: str, key: str) -> int:
    body = json.dumps({"messages": [{"role": "user", "content": row["prompt"]}]}).encode()
    with urlopen(Request(f"{url}/chat/completions", body, {"authorization": f"Bearer {key}"})) as response:
        return sum(map(json.load(response)["choices"][0]["message"]["content"].count, "aeiou"))


async def function(row: dict[str, Any], endpoint: Any) -> dict[str, int]:
    return {"function": await asyncio.to_thread(play, row, endpoint.openai_base_url, endpoint.api_key)}


if __name__ == "__main__":
    print({"command": play(json.load(sys.stdin), os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"])})
else:
    import troupe

    env = troupe.from_agent(function, train_dataset="rows.jsonl")
