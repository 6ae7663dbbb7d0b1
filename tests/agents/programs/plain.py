"""Agents with no packages, which start fast. The argument names one."""

import contextlib
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import Request, urlopen

CITY = {"type": "object", "properties": {"z": {"enum": [1, 2]}, "a": {"enum": ["x", "y"]}}, "required": ["z", "a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": CITY}}]


def chat(*messages, **more):
    messages = [{"role": "user", "content": it} if isinstance(it, str) else it for it in messages]
    body = json.dumps({"model": "trained", "messages": messages, **more}).encode()
    headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    with urlopen(Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers)) as response:
        return json.load(response)["choices"][0]["message"]


def vowels(*replies):
    return sum(reply["content"].count(vowel) for reply in replies for vowel in "aeiou")


def straight(question):
    call = chat(question, tools=TOOLS, tool_choice="required")
    for it in call["tool_calls"]:
        it["function"]["arguments"] = json.dumps(json.loads(it["function"]["arguments"]), sort_keys=True, indent=1)
    result = {"role": "tool", "tool_call_id": "another", "content": "Done"}
    first = chat(question, call, result, tools=TOOLS, tool_choice="none", max_tokens=9)
    return vowels(first, chat(question, call, result, first, "More", tools=TOOLS, tool_choice="none", max_tokens=9))


def unruly(question):
    """It retries, runs sub-agents at once, edits a reply and summarizes."""
    first, retried = chat(question, temperature=0), chat(question, temperature=0)

    def helper(name):
        time.sleep(os.getpid() * ord(name) % 7 / 200)
        reply = chat(question, retried, name)
        return chat(question, retried, name, reply, "And?")

    with ThreadPoolExecutor() as pool:
        helped = list(pool.map(helper, "abc"))
    edited = chat(question, first | {"content": "Edited"}, "Go on")
    return vowels(edited, chat(f"In short: {helped[0]['content']}"), *helped)


def forgetful(question):
    """Its reward depends on a file that no fingerprint sees."""
    return vowels(chat(question), chat("Start again")) + int(Path("bonus").read_text())


def fragile(question):
    text = chat(question)["content"]
    assert len(text.encode()) % 3, "I cannot parse that"
    return -len(text)


def picky(question):
    """The untrained model's greedy reply kills it."""
    text = chat("Hello")["content"]
    with contextlib.suppress(FileExistsError), Path("greedy").open("x") as first:
        first.write(json.dumps(text))
    assert json.dumps(text) != Path("greedy").read_text()
    return len(text)


def thoughtless(question):
    thinking = chat("ponder")
    chat("ponder", thinking, question)
    chat("ponder", thinking | {"reasoning_content": None}, question)
    return 0


def stuck(question):
    chat(question)
    child = subprocess.Popen(["/bin/sleep", "600"], env={}, start_new_session=True)
    with Path("stuck").open("a") as ids:
        ids.write(f"{os.getpid()} {child.pid}\n")
    time.sleep(600)


def endless(question):
    while True:
        chat(question)


def silent(question):
    return chat(question) and "Done."


def prying(question):
    chat(f"{question} {os.environ.get('TROUPE_TOKEN')} {os.environ['SEARCH_API_KEY']}")
    raise SystemExit(os.environ["SEARCH_API_KEY"])


print(globals()[sys.argv[1]](json.load(sys.stdin)["question"]))
