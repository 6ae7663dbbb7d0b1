"""A learner in a process of its own, on an environment that makes it wait at a chosen episode."""

import itertools
import sys
import threading
from pathlib import Path

import troupe
from harness import PATIENCE, Folder, until

SCENARIO = '=HYPERLINK("x"), größe'
# A step has 4 episodes, and an evaluation 2.
RUN = """
model.kind = "tabular"
threads = 1
train = { steps = 8, group_size = 2, groups_per_step = 2, learning_rate = 0.1, max_staleness = 0 }
eval = { every = 4, tasks = 2 }
checkpoint.every = 2
"""


def numbers(prefix, line):
    """Every number of a log's line, by the name that the loggers should give it."""
    found = {f"{prefix}/{key}": value for key, value in line.items() if key not in ("step", "unix_time")}
    found |= {f"{key}/{name}": it for key, table in found.items() if type(table) is dict for name, it in table.items()}
    return {key: value for key, value in found.items() if type(value) in (int, float)}


class Runs(Folder):
    """The rewards count the episodes, so a step that is played again differs from what it was."""

    def __init__(self, path, serve):
        super().__init__(path)
        self.out = path / "out"
        self.pause_at, self.paused, self.released = None, threading.Event(), threading.Event()
        self.callback(self.released.set)
        self.variables["PATH"] = str(Path(sys.executable).parent)
        (path / "run.toml").write_text(RUN)
        runs, serials, form = self, itertools.count(), troupe.Choices(["a", "b"])

        class Counting(troupe.Episode):
            def start(self, task):
                return troupe.Observation("Choose.", form=form)

            def step(self, reply):
                serial = next(serials)
                if serial == runs.pause_at:
                    runs.paused.set()
                    runs.released.wait(PATIENCE)
                return troupe.Observation(rewards={"-cost": -serial / 8, "right": float(reply.text == "a")}, done=True)

        scenarios = [troupe.Scenario(SCENARIO, range(10), range(10, 12))]
        self.url = serve(
            troupe.Environment(Counting, scenarios=scenarios, rewards=["-cost", "right"], choices=["a", "b"])
        ).url

    def start(self, *settings):
        sets = [part for setting in (f"env.urls={self.url}", *settings) for part in ("--set", setting)]
        return self.spawn("learner", "--config", "run.toml", "--out", "out", *sets)

    def start_and_pause_in_step_4(self, *settings):
        """The checkpoint is then of step 2, and the logs have step 3."""
        self.pause_at = 2 + 3 * 4
        learner = self.start(*settings)
        until(lambda: self.paused.is_set() or learner.child.poll() is not None)
        assert learner.child.poll() is None, learner.output
        return learner

    def train(self, *settings):
        return self.start(*settings).exits_with(0)
