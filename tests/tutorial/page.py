"""Reads the fenced blocks of docs/tutorial.md, and follows them in one shell as a reader would."""

import os
import re
import shlex
import shutil
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import TimeoutExpired

from harness import BIN, ROOT, Process


@dataclass
class Step:
    """A block of commands, or one that is saved as the file `name`. `shown` are lines that the page says it prints."""

    text: str
    name: str | None = None
    shown: list[str] = field(default_factory=list)
    output: str = ""

    @property
    def script(self) -> str:
        return f"printf %s {shlex.quote(self.text)} >{self.name}\n" if self.name else self.text


def read() -> list[Step]:
    """Every block is accounted for: `sh` is run, `text` is the output of the step before, and any other is a file."""
    page = (ROOT / "docs/tutorial.md").read_text()
    blocks = re.findall(r"^(.*)\n\n```(\w+)\n((?:.*\n)*?)(?=```$)", page, re.MULTILINE)
    assert page.count("```") == 2 * len(blocks), "a block has no language, is indented, or follows no blank line"
    steps: list[Step] = []
    for lead, language, text in blocks:
        if language == "sh":
            steps.append(Step(text))
        elif language == "text":
            steps[-1].shown += filter(str.strip, text.splitlines())
        else:
            name = re.search(r"`([\w.]+)`:$", lead)
            assert name, f"the line before a {language} block must end with its file's name: {lead}"
            steps.append(Step(text, name[1]))
    return steps


def only(steps: list[Step], words: str) -> Step:
    [step] = [step for step in steps if words in step.text]
    return step


def clone(folder: Path) -> Path:
    """Copies the checkout, less what git ignores, with the binaries that `make build` has made."""
    ignored = {"/.git", *(ROOT / ".gitignore").read_text().split()}
    shutil.copytree(ROOT, folder, ignore=lambda at, names: [it for it in names if ignores(ignored, Path(at, it))])
    (folder / "target").mkdir()
    (folder / "target/release").symlink_to(BIN)
    return folder


def ignores(patterns: set[str], path: Path) -> bool:
    return bool({path.name, f"/{path.relative_to(ROOT)}"} & patterns)


def follow(steps: list[Step], folder: Path, prelude: str, **variables: str) -> None:
    """Runs `prelude` and then the steps, which must all succeed, and keeps the output of each."""
    logs = [folder / f"step-{number}.log" for number in range(len(steps))]
    script = "".join(
        f"{{\n{step.script}}} >{shlex.quote(str(log))} 2>&1\n" for step, log in zip(steps, logs, strict=True)
    )
    # pip, the Hub and kubectl need the caller's variables. `make` only shows what it would do: the build is done
    # already, and there is no registry to push to.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("TROUPE_", "RUST_LOG", "PYTHON"))}
    env |= {"MAKEFLAGS": "--dry-run", **variables}
    command = ["bash", "-euo", "pipefail", "-c", f"{prelude}\n{script}"]
    with (
        (folder / "shell.log").open("wb") as log,
        Process(command, log, cwd=folder, env=env, start_new_session=True) as shell,
    ):
        # A hang is reported below, with the step that it is in.
        with suppress(TimeoutExpired):
            shell.child.communicate(timeout=1200)
        with suppress(ProcessLookupError):
            os.killpg(shell.child.pid, signal.SIGKILL)
    last = shell.output
    for step, path in zip(steps, logs, strict=True):
        if path.exists():
            step.output = path.read_text()
            last = f"{step.text}\n{step.output}"
    assert shell.child.returncode == 0, f"the tutorial stopped at:\n{last}"
