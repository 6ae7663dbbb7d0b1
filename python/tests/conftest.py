import contextlib
import sys
import threading

import pytest

from harness import PATIENCE
from runs import Runs
from support import Client
from troupe._security import Tls, Token
from troupe._server import Server


@pytest.fixture
def serve():
    """Serves an environment in this process, in place of the last one, and gives a client."""

    def join(thread):
        thread.join(PATIENCE)
        assert not thread.is_alive()

    def start(environment):
        running.close()
        server = Server(environment, "127.0.0.1:0", Token(""), Tls(None, None, None), None)
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        running.callback(join, thread)
        running.callback(server.stop)
        client = Client(server.url.result(PATIENCE))
        running.callback(client.channel.close)
        return client

    with contextlib.ExitStack() as running:
        yield start


@pytest.fixture
def runs(tmp_path, serve):
    """Starts learners on one run directory."""
    with Runs(tmp_path, serve) as runs:
        yield runs


@pytest.fixture
def spawn(folder):
    """Starts a server in a process of its own."""

    def start(target, *flags, **variables):
        return folder.spawn(sys.executable, "-m", "troupe", "serve", target, "--bind=127.0.0.1:0", *flags, **variables)

    return start


@pytest.fixture
def script(tmp_path):
    """Writes a user's module."""

    def write(source, name="mine.py"):
        (tmp_path / name).write_text(f"import troupe\n{source}")
        return tmp_path / name

    return write
