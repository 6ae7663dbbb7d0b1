"""The real binaries, as a person at a terminal or a log collector meets them."""

import json
import os
import pty
import shutil
import tempfile
import termios
import threading
from contextlib import suppress
from functools import partial

import pyte
import pytest

from harness import PATIENCE, TINY_LLAMA, Folder, Process

RUN = """
device = "cpu"
threads = 1
model = { name = "model" }
lora = { rank = 4 }
train = { steps = 4, group_size = 4, groups_per_step = 2, learning_rate = 1e-3 }
sampling = { max_new_tokens = 8 }
eval = { every = 4 }
env = { name = "dataset", options = { train = "rows.jsonl", reply_pattern = "(?i)[aeiou]" } }
"""


class OnTerminal(Process):
    """Its log is what it writes to a pseudo-terminal, and its output what an emulated screen then shows."""

    def __init__(self, columns, command, log, **options):
        reader, writer = pty.openpty()
        termios.tcsetwinsize(writer, (120, columns))
        super().__init__(command, log, stdout=writer, **options)
        os.close(writer)
        self.screen, self.shown = pyte.Screen(columns, 120), 0
        self.stream = pyte.ByteStream(self.screen)
        self.copying = threading.Thread(target=self.copy, args=[reader], daemon=True)
        self.copying.start()

    def copy(self, reader):
        # A pseudo-terminal ends with an error.
        with suppress(OSError), os.fdopen(reader, "rb", buffering=0) as terminal, self.log.open("wb", 0) as log:
            shutil.copyfileobj(terminal, log)

    @property
    def output(self):
        if self.child.poll() is not None:
            self.copying.join(PATIENCE)
        new = self.log.read_bytes()[self.shown :]
        self.stream.feed(new)
        self.shown += len(new)
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()


class Home(Folder):
    """A user's folder, with a run file called tiny.toml, its model and its rows."""

    def __init__(self, path):
        super().__init__(path)
        shutil.copytree(TINY_LLAMA, path / "model")
        (path / "tiny.toml").write_text(RUN)
        rows = (json.dumps({"prompt": f"Row {row}", "answer": "e"}) for row in range(20))
        (path / "rows.jsonl").write_text("\n".join(rows))

    def start(self, *command, columns=None, **variables):
        """With an empty cache, and on a terminal if it has `columns`."""
        cache = tempfile.mkdtemp(dir=self.path)
        usual = {"XDG_CACHE_HOME": cache, "HF_HOME": cache, "TERM": "xterm"}
        return self.spawn(*command, via=partial(OnTerminal, columns) if columns else Process, **usual | variables)


@pytest.fixture
def folder(tmp_path):
    with Home(tmp_path) as folder:
        yield folder
