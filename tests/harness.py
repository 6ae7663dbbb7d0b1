"""How every Python suite starts, watches and stops processes. pyproject.toml loads it into pytest as a plugin."""

import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any, TypeVar

import pytest

ROOT = Path(__file__).resolve().parents[1]
BIN = ROOT / os.environ.get("BIN", "target/release")
TINY_LLAMA = ROOT / "tests/fixtures/tiny-llama"
# Only so that a hang fails instead of lasting for ever.
PATIENCE = 240
# All that a process inherits, so that no token, proxy or setting of the caller's changes a test.
INHERITED = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ}

T = TypeVar("T")


def until(probe: Callable[[], T | None], what: str = "", *, seconds: float = PATIENCE, pause: float = 0.01) -> T:
    """What `probe` gives, once that is true."""
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, f"waited in vain: {what}"
        time.sleep(pause)
    return found


def lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def attempt(*command: object, stdin: str = "", **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs a tool, such as helm, with the caller's variables."""
    options.setdefault("timeout", 900)
    return subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True, **options)


def output(*command: object, **options: Any) -> str:
    """The standard output of a tool that must succeed."""
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


class Process(ExitStack):
    """A child with both of its streams in `log`. Leaving it kills the child."""

    def __init__(self, command: list[Any], log: IO[bytes], **options: Any) -> None:
        super().__init__()
        self.log = Path(log.name)
        options = {"stdin": subprocess.PIPE, "stdout": log, "stderr": subprocess.STDOUT, **options}
        self.child: subprocess.Popen[bytes] = self.enter_context(subprocess.Popen(list(map(str, command)), **options))
        self.callback(self.child.kill)

    @property
    def output(self) -> str:
        return self.log.read_bytes().decode(errors="replace")

    def says(self, pattern: str) -> re.Match[str]:
        """Waits for output that matches, and fails at once if the child ends without it."""
        deadline = time.monotonic() + PATIENCE

        def match() -> re.Match[str] | None:
            over = self.child.poll() is not None or time.monotonic() > deadline
            found = re.search(pattern, self.output)
            assert found or not over, f"it never said {pattern}:\n{self.output}"
            return found

        return until(match, seconds=float("inf"))

    def url(self, after: str = "listening on") -> str:
        return self.says(rf"{after} (\S+)\s")[1]

    def exits_with(self, code: int, typed: str = "") -> str:
        """Types, closes the child's input and waits for its end. Gives its output."""
        self.child.communicate(typed.encode(), timeout=PATIENCE)
        assert self.child.returncode == code, self.output
        return self.output


class Folder(ExitStack):
    """Where processes run, with a cache of its own and no Hub. Leaving it kills them."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.variables = INHERITED | {"XDG_CACHE_HOME": str(path / "cache"), "HF_HUB_OFFLINE": "1"}

    def spawn(self, program: str | Path, *args: object, via: Callable[..., Process] = Process, **extra: str) -> Process:
        """`program` is the name of one of Troupe's binaries, or a whole path. `extra` are variables."""
        assert (BIN / program).exists(), f"there is no {BIN / program}; run the suite by its make target, or set BIN"
        (self.path / "logs").mkdir(exist_ok=True)
        with NamedTemporaryFile(dir=self.path / "logs", prefix=f"{Path(program).name}-", delete=False) as log:
            return self.enter_context(via([BIN / program, *args], log, cwd=self.path, env=self.variables | extra))

    def run(self, program: str | Path, *args: object, code: int = 0, **extra: Any) -> str:
        return self.spawn(program, *args, **extra).exits_with(code)

    def address(self) -> str:
        """One on loopback that nothing listens on yet, and that nobody else is given."""
        reserved = self.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{reserved.getsockname()[1]}"

    def lines(self, name: str) -> list[dict[str, Any]]:
        return lines(self.path / name)


@pytest.fixture
def folder(tmp_path: Path) -> Iterator[Folder]:
    with Folder(tmp_path) as folder:
        yield folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, Any, Any]:
    """A test or a module that is skipped fails, so a suite that passes has run whole."""
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"no test may be skipped: {report.longrepr}"
    return report


pytest_make_collect_report = pytest_runtest_makereport
