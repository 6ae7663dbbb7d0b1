"""Bars, and the lines that stand in for them."""

import hashlib
import re
import signal
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

TRAIN = ("learner", "--config", "tiny.toml")
SERVE = (*TRAIN, "--bind", "127.0.0.1:0")
LISTENING = r"listening on http://127\.0\.0\.1:(\d+)\D"


@pytest.fixture
def hub(folder):
    """Serves the model under any name. The weights stop halfway, until `resume` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder.path / "model" / self.path.rpartition("/")[2]
            body = file.read_bytes() if file.exists() else b""
            self.send_response(200 if body else 404)
            self.send_header("x-repo-commit", "a" * 40)
            self.send_header(*("etag", hashlib.sha256(body).hexdigest()) if body else ("x-error-code", "EntryNotFound"))
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            body = self.do_HEAD()
            self.wfile.write(body[: len(body) // 2])
            if self.path.endswith(".safetensors"):
                server.resume.wait()
            self.wfile.write(body[len(body) // 2 :])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.resume = threading.Event()
        server.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.resume.set()
        server.shutdown()


def choke(port, allowance, resume):
    """Gives a port that leads to `port`. Answers stop after `allowance` bytes, until `resume` is set."""
    listener = socket.create_server(("127.0.0.1", 0))

    def pump(source, sink, left):
        with suppress(OSError), source:
            while data := source.recv(4096):
                left -= len(data)
                if left < 0:
                    resume.wait()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        while True:
            client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for way in [(client, server, float("inf")), (server, client, allowance)]:
                threading.Thread(target=pump, args=way, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return listener.getsockname()[1]


@pytest.mark.parametrize("columns", [120, 80, 30])
def test_the_bar_has_every_figure_at_any_width_and_leaves_no_trace(folder, columns):
    learner = folder.start(*TRAIN, "--set", "train.steps=100000", "--set", "eval.every=3", columns=columns)
    figures = r"reward \d\.\d\d \([-+]\d\.\d\d\)\s+[1-9]\d* tokens/s\s+1 actor\s+\d\w+ left"
    bar = learner.says(rf"(?m)^step (?:[7-9]|\d\d+)/100000 \[> +\]\s+{figures}")
    assert ("\n" in bar[0]) == (columns < 120)
    assert bar.string.count("tokens/s") == 1, bar.string

    learner.child.send_signal(signal.SIGINT)
    screen = learner.exits_with(75)
    assert "stopped: interrupted" in screen and "held-out reward" in screen
    assert not re.search(r"tokens/s|/100000|evaluating", screen), screen


def test_downloads_and_evaluations_have_bars(folder, hub):
    learner = folder.start(*SERVE, "--set", "model.name=owner/model", columns=100, **hub.variables)
    learner.says(r"model\.safetensors \[={7,8}> +\]  [\d.]+ KiB of [\d.]+ KiB  [\d.]+ KiB/s  \d+s left")
    hub.resume.set()
    learner.says(r"step 0/4 \[> +\]  0 actors\nevaluating 0/4 \[> +\]")

    resume = threading.Event()
    port = choke(int(learner.says(LISTENING)[1]), 60_000, resume)
    actor = folder.start("actor", "--learner", f"http://127.0.0.1:{port}", "--threads", "1", columns=100)
    actor.says(r"owner/model \[=*> +\]  [\d.]+ \w+ of [\d.]+ KiB")
    resume.set()

    screen = learner.exits_with(0)
    assert "Trained 4 steps" in screen
    assert not re.search(r"\[=*>? *\]", screen + actor.exits_with(0)), screen


def test_without_a_terminal_there_are_lines_even_when_nothing_moves(folder, hub):
    downloading = folder.start(*TRAIN, "--out", "a", "--set", "model.name=owner/model", **hub.variables)
    waiting = folder.start(*SERVE, "--out", "b", "--set", "eval.every=0", columns=200, TERM="dumb")
    evaluating = folder.start(*SERVE, "--out", "c", "--log-format", "json")

    downloading.says(r"model\.safetensors: [\d.]+ KiB of [\d.]+ KiB, [\d.]+ KiB/s, \w+ left\n")
    hub.resume.set()
    waiting.says(r"step 0/4: 0 actors, 0/2 groups played in \d+s")
    evaluating.says(r'"message":"evaluating 0/4"')
    assert "step 0/4" not in evaluating.output

    log = downloading.exits_with(0)
    steps = re.findall(r"step (\d)/4: reward .*, (\d+) tokens/s, 1 actor, \w+ left\n", log)
    assert [step for step, _ in steps] == list("1234")
    assert not re.search("[\x1b\r]", log)
    records = folder.lines("a/metrics.jsonl")
    tokens = sum(record["completion_tokens_mean"] * record["episodes"] for record in records)
    assert int(steps[-1][1]) == pytest.approx(tokens / records[-1]["wall_seconds"], abs=1)
