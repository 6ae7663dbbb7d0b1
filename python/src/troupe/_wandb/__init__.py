"""`troupe-wandb RUN_DIR`: follows a run directory, and sends the run to Weights & Biases."""

import argparse
import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import FrameType

from .._errors import InputError, describe
from .directory import Logs, Notice
from .publisher import Publisher, load_client

POLL_SECONDS = 0.5


class Ending:
    """Whether the command has been asked to end. From then on it has `seconds`, whatever the client is stuck in."""

    def __init__(self, seconds: int) -> None:
        self.asked, self.timed, self.seconds = False, False, seconds
        signal.signal(signal.SIGALRM, self.give_up)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.ask())

    def ask(self) -> None:
        if not self.timed:
            self.asked = self.timed = True
            signal.alarm(self.seconds)

    def ask_at_end_of_input(self) -> None:
        def wait() -> None:
            while os.read(0, 1024):
                pass
            self.ask()

        threading.Thread(target=wait, daemon=True).start()

    def give_up(self, _number: int, _frame: FrameType | None) -> None:
        try:
            os.write(2, f"error: the client had not finished after {self.seconds} s\n".encode())
        finally:
            os._exit(1)


def send(folder: Path, notice: Notice, ending: Ending) -> None:
    """Sends what one learner logs, until it ends, another takes its place, or the command is asked to end."""
    logs = Logs(folder)
    with Publisher.open(folder, notice) as publisher:
        while True:
            # In this order, so that the last pass misses no line.
            last, before = ending.asked, Notice.read(folder)
            rows = logs.read()
            # A new learner cuts the logs back and says so before it adds to them.
            if not (before and notice.is_of_same_learner(before) and notice.is_of_same_learner(Notice.read(folder))):
                return publisher.finish("stopped")
            publisher.send(rows)
            if before.state != "running" or last:
                return publisher.finish("stopped" if before.state == "running" else before.state)
            time.sleep(POLL_SECONDS)


def follow(folder: Path, ending: Ending, *, attached: bool) -> None:
    """Sends for each learner that runs in `folder`, or if it is `attached` to one, for that alone."""
    sent = None
    while True:
        last, notice = ending.asked, Notice.read(folder)
        if notice and not notice.is_of_same_learner(sent):
            send(folder, notice, ending)
            sent = notice
            while attached and not ending.asked:
                time.sleep(POLL_SECONDS / 10)
            if attached:
                return
        elif last:
            return
        else:
            time.sleep(POLL_SECONDS)


def main() -> int:
    """Gives the exit code: 0 when it has sent everything, 2 if the input is wrong, and 1 for any other failure."""
    parser = argparse.ArgumentParser(
        prog="troupe-wandb",
        description="Sends a run to the Weights & Biases project that its wandb.project names. It waits for the run "
        "to begin, follows it across resumes, and on SIGTERM sends the rest and exits.",
        epilog="The client's own variables apply, such as WANDB_API_KEY, WANDB_BASE_URL, WANDB_MODE and WANDB_DIR.",
    )
    parser.add_argument("folder", type=Path, metavar="RUN_DIR", help="the run directory, which need not exist yet")
    parser.add_argument("--once", action="store_true", help="send what is there now, and exit")
    parser.add_argument(
        "--finish-seconds", type=int, default=60, metavar="N", help="the most to wait after a signal (%(default)s)"
    )
    parser.add_argument("--attached", action="store_true", help="for a learner: end when standard input does")
    arguments = parser.parse_args()
    if arguments.finish_seconds < 1:
        parser.error("--finish-seconds must be at least 1")
    folder, ending = arguments.folder.absolute(), Ending(arguments.finish_seconds)
    if arguments.attached:
        ending.ask_at_end_of_input()
    try:
        load_client()
        if Notice.read(folder) is None:
            if arguments.once:
                raise InputError(f"{folder} has no run with a project; run the learner with --set wandb.project=NAME")
            print(f"waiting for a run with a wandb.project in {folder}", flush=True)
        if arguments.once:
            # With no deadline, since a long run takes long to send.
            ending.asked = True
        follow(folder, ending, attached=arguments.attached)
    except Exception as error:
        print("error:", *(describe(error) or type(error).__name__).split(), file=sys.stderr, flush=True)
        return 2 if isinstance(error, InputError) else 1
    return 0
