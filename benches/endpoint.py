"""Times what an agent's endpoint adds to a call, with a model that answers at once, alone and with 500 episodes open.

The agent times its own calls, so the figure holds the endpoint, gRPC both ways, and this script in an actor's place.
The peer is the same calls to a socket that reads each and writes a fixed answer.
"""

import argparse
import http.client
import json
import os
import queue
import re
import socketserver
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

TURNS, RESULT = 32, "The tool found this and that. " * 32
ANSWER = json.dumps({"choices": [{"message": {"role": "assistant", "content": "Go on."}}]}).encode()
RUN = "env = {{ name = 'agent', timeout_seconds = 600, options = {{ command = {}, train = 'rows.jsonl' }} }}"


def converse(address: str, key: str) -> dict[str, float]:
    """The microseconds of each call after the first, on a history that grows to 32 kB."""
    connection, messages, times = http.client.HTTPConnection(address), list[Any](), {}
    for turn in range(TURNS):
        messages.append({"role": "user", "content": RESULT})
        body, began = json.dumps({"messages": messages}).encode(), time.perf_counter()
        connection.request("POST", "/v1/chat/completions", body, {"authorization": f"Bearer {key}"})
        answer = connection.getresponse().read()
        times[str(turn)] = (time.perf_counter() - began) * 1e6
        messages.append(json.loads(answer)["choices"][0]["message"])
    del times["0"]
    return times


class Bare(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        while head := b"".join(iter(lambda: self.rfile.readline().strip(), b"")):
            self.rfile.read(int(re.findall(rb"Content-Length: (\d+)", head)[0]))
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(ANSWER), ANSWER))


class Episode:
    """One whose first call has come."""

    def __init__(self, channel: Any) -> None:
        from troupe._wire import messages as pb

        self._reply, self._requests = pb.PlayRequest(reply=pb.Reply(text="Go on.")), queue.SimpleQueue[Any]()
        self._requests.put(pb.PlayRequest(task=pb.Task(scenario="default", split=pb.SPLIT_TRAIN)))
        play = channel.stream_stream(
            "/troupe.v1.Environment/Play", pb.PlayRequest.SerializeToString, pb.Observation.FromString
        )
        self._observations = play(iter(self._requests.get, None))
        next(self._observations)

    def finish(self) -> list[float]:
        while True:
            self._requests.put(self._reply)
            if (observation := next(self._observations)).done:
                self._requests.put(None)
                return list(observation.rewards.values())


def describe(times: list[float]) -> str:
    return f"median {statistics.median(times):.0f} µs, 99th percentile {statistics.quantiles(times, n=100)[-1]:.0f} µs"


def main() -> None:
    import grpc

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env-server", default="target/release/env-server")
    parser.add_argument("--open", type=int, default=500)
    arguments = parser.parse_args()
    bare = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Bare)
    threading.Thread(target=bare.serve_forever, daemon=True).start()
    agent = [sys.executable, "-S", str(Path(__file__).resolve()), "--agent"]
    peer = {"OPENAI_BASE_URL": f"http://127.0.0.1:{bare.server_address[1]}", "OPENAI_API_KEY": ""}

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text('{"row": 0}\n{"row": 1}\n')
        Path(folder, "run.toml").write_text(RUN.format(agent))
        command = [
            "prlimit",
            "--nofile=1024:",
            arguments.env_server,
            f"--config={folder}/run.toml",
            "--bind=127.0.0.1:0",
        ]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                address = next(line.split("http://")[1] for line in server.stderr or () if "listening on" in line)
                channel = grpc.insecure_channel(address.strip())
                for count in (0, arguments.open):
                    held, ours, theirs = [Episode(channel) for _ in range(count)], list[float](), list[float]()
                    for _ in range(20):
                        ours += Episode(channel).finish()
                        theirs += json.loads(subprocess.check_output(agent, env=peer)).values()
                    memory = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]
                    ratio = statistics.median(ours) / statistics.median(theirs)
                    print(f"With {count} others open: {describe(ours)}; bare: {describe(theirs)}; ratio {ratio:.1f}")
                    finished = sum(len(episode.finish()) == TURNS - 1 for episode in held)
                    print(f"  The env-server held {int(memory) >> 10} MiB, and {finished} of the others then finished")
            finally:
                server.terminate()


if __name__ == "__main__" and "--agent" in sys.argv:
    print(json.dumps(converse(os.environ["OPENAI_BASE_URL"].split("/")[2], os.environ["OPENAI_API_KEY"])))
elif __name__ == "__main__":
    main()
