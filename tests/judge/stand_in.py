"""A judge that speaks OpenAI's chat completions, pays for digits, and fails as it is told to."""

import json
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Answer = tuple[int, Any] | tuple[int, Any, dict[str, str]]
Request = dict[str, Any]


def case_of(request: Request) -> Any:
    return json.JSONDecoder().raw_decode(request["messages"][1]["content"])[0]


def worth(text: str) -> int:
    return min(20 * sum(map(str.isdigit, text)) + len(text) % 7, 100)


def completion(text: str, finish: str = "stop") -> Answer:
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}


def refusal(status: int, message: str, **headers: str) -> Answer:
    return status, {"error": {"message": message}}, {name.replace("_", "-"): it for name, it in headers.items()}


def verdict(request: Request) -> Answer:
    texts = {key: "".join(said[0].values()) for key, said in case_of(request)["transcripts"].items()}
    return completion(json.dumps({key: {"reason": f"<b>{it!a}", "score": worth(it)} for key, it in texts.items()}))


class StandIn(ExitStack):
    """`fault` may give another answer to a request."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self.address, self.url = address, f"http://{address}/v1"
        self.requests: list[Request] = []
        self.fault: Callable[[Request], Answer | None] = lambda _: None

    def start(self) -> None:
        judge = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                judge.requests.append(request := request | {"key": self.headers["Authorization"]})
                missing = self.path != "/v1/chat/completions"
                status, body, *headers = (404, "") if missing else judge.fault(request) or verdict(request)
                self.send_response(status)
                for name, value in (it for table in headers for it in table.items()):
                    self.send_header(name, value)
                with suppress(OSError):  # The learner has stopped waiting.
                    self.end_headers()
                    self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_: object) -> None:
                pass

        host, _, port = self.address.partition(":")
        server = self.enter_context(ThreadingHTTPServer((host, int(port)), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self.callback(server.shutdown)
