"""What the tests' programs start with. It imports little, so that they start fast."""

import json
import os
import socket
import sys

row = json.load(sys.stdin)


def post(body, key=os.environ["OPENAI_API_KEY"]):
    host, port = os.environ["OPENAI_BASE_URL"].split("/")[2].split(":")
    text = json.dumps(body)
    head = f"POST /v1/chat/completions HTTP/1.0\r\nauthorization: Bearer {key}\r\ncontent-length: {len(text)}"
    with socket.create_connection((host, int(port))) as stream:
        stream.sendall(f"{head}\r\n\r\n{text}".encode())
        return json.loads(stream.makefile("rb").read().partition(b"\r\n\r\n")[2])


def ask(*texts):
    """The user says the first text, and every other one after it."""
    messages = [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(texts)]
    return post({"messages": messages})["choices"][0]["message"]["content"]


def runs():
    """How often this has been called in this folder."""
    with open("runs", "a") as count:  # noqa: PTH123
        return count.write("x") and count.tell()
