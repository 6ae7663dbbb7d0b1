"""The kit: rehearsed whole on the emulator, and then with programs that go wrong."""

import json
import os
import sys
from pathlib import Path

import pytest

from harness import BIN, ROOT, attempt, output


@pytest.fixture(scope="module")
def emulator() -> str:
    return output(BIN / "emulator").strip()


class Rehearsal:
    def __init__(self, folder: Path, emulator: str) -> None:
        self.programs, self.out, self.emulator = folder / "bin", folder / "out", emulator
        (self.programs / "deps").mkdir(parents=True)
        for name in ("learner", "actor", "deps/maths", "deps/binaries", "deps/gpu", "deps/engine"):
            (self.programs / name).symlink_to(BIN / "kit" / name)

    def replace(self, name: str, script: str) -> None:
        """`$real` in the script is the program that it replaces."""
        (self.programs / name).unlink()
        (self.programs / name).write_text(f"#!/bin/sh\nreal='{BIN / 'kit' / name}'\n{script}\n")
        (self.programs / name).chmod(0o755)

    def run(self, *args: str, code: int) -> str:
        command = [ROOT / "kit/run", "--bin", self.programs, "--out", self.out, "--rehearse", self.emulator, *args]
        done = attempt(*command, timeout=None, env=os.environ | {"PYTHON": sys.executable})
        logs = "".join(f"\n== {log.name}\n{log.read_text()[-2000:]}" for log in self.out.glob("*.log"))
        assert done.returncode == code, done.stderr + done.stdout + logs
        return done.stderr + done.stdout


@pytest.fixture
def kit(tmp_path: Path, emulator: str) -> Rehearsal:
    return Rehearsal(tmp_path, emulator)


def test_every_part_but_vllm_runs_and_is_kept(kit: Rehearsal) -> None:
    # The emulator is slow.
    kit.run("--limit", "1800", code=0)
    table = (kit.out / "table.md").read_text()
    assert "no measure of speed" in table and "under 0.002: met" in table
    assert "A CPU actor on 2 threads" in table
    assert all(("not run" in row) == ("vLLM" in row) for row in table.splitlines())
    again = kit.run(code=0)
    assert again.endswith(table) and "learning: " not in again

    kit.replace("deps/gpu", 'exec "$real" "$@"')
    assert "tests passed" not in kit.run("table", code=0), "another build's results were kept"


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ('echo "WARN the sampler takes the plain path" >&2; exec "$real" "$@" --set train.steps=1', "plain path"),
        ('exec "$real" "$@" --set train.steps=1 --set device=cpu', "never said"),
        ('exec "$real" "$@" --set train.steps=6 --set train.learning_rate=0', "should gain"),
    ],
)
def test_a_run_that_is_plain_or_does_not_learn_fails(kit: Rehearsal, script: str, words: str) -> None:
    kit.replace("learner", f'[ "$1" != --version ] || exit 0\n{script}')
    assert words in kit.run("learning", code=2)


def test_a_filter_that_matches_no_test_fails(kit: Rehearsal) -> None:
    kit.replace("deps/binaries", 'exec "$real" no_such_test')
    assert "FAILED: binaries ran no tests" in kit.run("binaries", code=2)


def test_a_part_that_hangs_is_stopped_with_its_log_and_the_next_one_runs(kit: Rehearsal) -> None:
    kit.replace("deps/maths", "trap '' INT; echo \"stuck as $$\"; exec sleep 600")
    kit.replace("deps/binaries", "echo 'test result: ok. 3 passed'")
    said = kit.run("maths", "binaries", "--limit", "3", code=2)
    assert "FAILED: stopped after 3 s" in said and "3 tests passed" in said
    pid = (kit.out / "maths.log").read_text().split("stuck as ")[1].split()[0]
    assert not Path(f"/proc/{pid}/exe").exists()
    assert "failed" in json.loads((kit.out / "maths.json").read_text())
