"""A server that a run file names, as the child of a learner or an env-server.

It reports to its parent in JSON lines on standard output, and ends when its standard input does, so that it outlives
no parent, however that ends. The user's code gets neither stream.
"""

import json
import logging
import os
import shlex
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

import troupe

from ._environment import Environment
from ._errors import InputError, describe, log
from ._secrets import hide
from ._security import Tls, Token
from ._server import Server
from ._target import load
from ._trl.scorer import Scorer

# Beyond the time that the server gives open episodes to end and to close.
_GRACE_SECONDS = 8


class _Parent(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._events = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def tell(self, kind: str, text: str) -> None:
        self._events.write(json.dumps([kind, text.encode(errors="replace").decode()]) + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.tell("warning" if record.levelno >= logging.WARNING else "info", record.getMessage())
        except OSError:  # The parent has gone.
            return


def _fork_watchdog() -> None:
    """It ends the server and all that it started. As a process, it works though the server has hung or crashed."""
    server = os.getpid()
    if os.fork():
        return
    try:
        os.closerange(1, 3)
        os.read(0, 1)
        deadline = time.monotonic() + _GRACE_SECONDS
        if os.getppid() == server:
            os.kill(server, signal.SIGTERM)
        while os.getppid() == server and time.monotonic() < deadline:
            time.sleep(0.01)
    finally:
        os.killpg(server, signal.SIGKILL)


def main(kind: str, target: str, bind: str, fingerprint: str) -> int:
    """Serves the `kind` of thing that `target` names. After a crash, it must have the `fingerprint` that it had."""
    _fork_watchdog()
    parent, token = _Parent(), Token(os.environ.pop("TROUPE_TOKEN"))
    log.addHandler(parent)
    log.setLevel(logging.INFO)
    log.propagate = False

    def serve(served: Environment | Scorer, *_: object, **__: object) -> NoReturn:
        server = Server(served, bind, token, Tls(None, None, None), None)
        if fingerprint not in ("", served.fingerprint):
            raise InputError("its code or data changed during the run")
        server.url.add_done_callback(lambda url: parent.tell("ready", f"{url.result()} {served.fingerprint}"))
        server.run_with_signals()
        sys.exit()

    # A script may call this itself as it loads, and would then wait on a port that nobody dials.
    vars(troupe)["serve"] = serve
    del sys.argv[1:]
    try:
        serve(load(target, kind))
    except InputError as error:
        parent.tell("error", describe(error))
    except Exception as error:
        parent.tell("error", _explain(error))
    return 1


def _explain(error: Exception) -> str:
    """The traceback without the frames that only load the file, and how to install a package that is missing."""
    ours = (f'File "{Path(__file__).parent}', 'File "<frozen', f'File "{Path(logging.__file__).parents[1]}/importlib')
    text = "".join(part for part in traceback.format_exception(error) if not part.lstrip().startswith(ours))
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0].replace("_", "-")
        text += (
            f"Install the package that has it, which is likely: {shlex.quote(sys.executable)} -m pip install {package}"
        )
    return hide(f"it raised an exception\n{text.rstrip()}")
