"""What the benchmarks share: running the learner or a peer, reading what it wrote, and printing tables."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

Record = dict[str, Any]
Watch = Callable[[int], float]

REPOSITORY = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Finished:
    stdout: str
    stderr: str
    peak_rss_mib: float
    cpu_seconds: float
    launched: float
    """In seconds since 1970."""


@dataclass(frozen=True)
class LearnerRun:
    metrics: list[Record]
    evals: list[Record]
    ledger: list[Record]
    peak_rss_mib: float
    launched: float
    log: str

    def step_seconds(self) -> list[float]:
        clock = [0.0, *(line["wall_seconds"] for line in self.metrics)]
        return [end - start for start, end in pairwise(clock)]


class Failure(SystemExit):
    """Exits with 2, since 1 means that a target was missed."""

    def __init__(self, message: str) -> None:
        super().__init__(2)
        self.message = message


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise Failure(message)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def untuned_environment() -> dict[str, str]:
    """This process's environment, less what would tune the allocator, change settings or slow Python's start."""
    prefixes = ("MALLOC_", "GLIBC_TUNABLES", "TROUPE_", "LLAMA_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


def execute(
    command: Sequence[str | Path],
    tuning: Mapping[str, str] | None = None,
    watch: Watch | None = None,
    echo: bool = False,
) -> Finished:
    """Runs a command to its end. Its peak memory is the kernel's figure for it alone, or `watch`'s if that is more.

    With `echo`, all that it said is then repeated on standard error, even if the wait is interrupted.
    """
    shown = " ".join(map(str, command))
    print(*(f"{name}={value}" for name, value in (tuning or {}).items()), shown, file=sys.stderr)
    environment = untuned_environment() | dict(tuning or {})
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        launched = time.time()
        try:
            process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=environment)
        except OSError as error:
            fail(f"cannot run {command[0]}: {error.strerror}")
        try:
            watched_mib = watch(process.pid) if watch else 0
            _, status, usage = os.wait4(process.pid, 0)
        finally:
            stdout.seek(0)
            stderr.seek(0)
            printed, said = stdout.read(), stderr.read()
            if echo:
                print(said, printed, sep="", file=sys.stderr)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            fail(f"`{shown}` exited with {process.returncode}:\n{(said or printed)[-4000:]}")
        peak_mib = max(usage.ru_maxrss / 1024, watched_mib)
        return Finished(printed, said, peak_mib, usage.ru_utime + usage.ru_stime, launched)


def json_lines(command: Sequence[str | Path], finished: Finished) -> list[Record]:
    """The objects that a command printed, among whatever else it did."""
    try:
        records = [json.loads(line) for line in finished.stdout.splitlines() if line.startswith('{"')]
    except json.JSONDecodeError as error:
        fail(f"{command[0]} printed a line that is not JSON: {error.doc[:200]}")
    return records or fail(f"`{' '.join(map(str, command))}` printed no results")


def serving(environment: Path) -> AbstractContextManager[str]:
    """Serves a Python environment."""
    return listening([sys.executable, "-m", "troupe", "serve", environment])


@contextmanager
def listening(command: Sequence[str | Path]) -> Iterator[str]:
    """Runs a server on a free port, and gives the address."""
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(
            [*command, "--bind", "127.0.0.1:0"], stdout=log, stderr=log, env=untuned_environment()
        )
        try:
            deadline = time.monotonic() + 60
            while not (found := re.search(r"listening on \S*(127\.0\.0\.1:\d+)", said := Path(log.name).read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    fail(f"`{' '.join(map(str, command))}` did not start to listen:\n{said[-4000:]}")
                time.sleep(0.05)
            yield found[1]
        finally:
            server.terminate()
            server.wait()


def overrides(settings: Mapping[str, object]) -> list[str]:
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def run_learner(
    learner: Path,
    run_file: Path,
    settings: Mapping[str, object],
    tuning: Mapping[str, str] | None = None,
    watch: Watch | None = None,
    echo: bool = False,
) -> LearnerRun:
    """Trains in a fresh run directory, with the allocator as a user would have it."""
    with tempfile.TemporaryDirectory() as out:
        finished = execute(
            [learner.absolute(), "--config", run_file, "--out", out, *overrides(settings)], tuning, watch, echo
        )
        metrics, evals, ledger = (read_records(Path(out, f"{name}.jsonl")) for name in ("metrics", "eval", "ledger"))
    if not metrics:
        fail(f"the run of {run_file} wrote no metrics")
    return LearnerRun(metrics, evals, ledger, finished.peak_rss_mib, finished.launched, finished.stderr)


def read_records(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def cores() -> int:
    return len(os.sched_getaffinity(0))


def machine() -> str:
    """The CPU's model, and how many of its cores this process may use."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    held = ", held to AVX2" if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2" else ""
    return f"{next(models, platform.machine())}, {cores()} cores{held}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints Markdown, then a blank line."""
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print()
