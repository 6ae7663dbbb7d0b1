"""The command line: `python -m troupe serve FILE.py:NAME`."""

import argparse
import importlib
import sys
import traceback
from pathlib import Path

from ._environment import Environment
from ._errors import InputError, describe
from ._secrets import hide
from ._server import DEFAULT_BIND, serve, show_log


def load(target: str) -> Environment:
    """The environment that `FILE.py[:NAME]` or `MODULE[:NAME]` names. Without a name, the module's only one."""
    source, _, name = target.partition(":")
    path = Path(source).resolve() if source.endswith(".py") else None
    if path is not None:
        if not path.is_file():
            raise InputError(f"there is no file {source}")
        # As for a script, the modules beside it can be imported.
        sys.path.insert(0, str(path.parent))
    module_name = source if path is None else path.stem
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"there is no module `{module_name}`; write FILE.py:NAME or MODULE:NAME") from None
    if path is not None and Path(module.__file__ or "") != path:
        raise InputError(f"{source} has the name of a module that is already imported; rename it")
    found = {key: value for key, value in vars(module).items() if isinstance(value, Environment)}
    if name in found or (not name and len(found) == 1):
        return found[name or next(iter(found))]
    hint = f"name one of {', '.join(found)}" if found else "make one with troupe.Environment or troupe.from_trl"
    raise InputError(f"{target} is not one environment; {hint}")


def main() -> int:
    """Gives the exit code: 0 when stopped, 2 if the input is wrong, and 1 for any other failure."""
    parser = argparse.ArgumentParser(prog="python -m troupe")
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "serve", help="serve an environment over gRPC", epilog="If TROUPE_TOKEN is set, clients must send it."
    )
    command.add_argument("target", help="FILE.py:NAME or MODULE:NAME; NAME is optional if there is one environment")
    command.add_argument("--bind", default=DEFAULT_BIND, metavar="ADDR", help="where to listen (%(default)s)")
    command.add_argument("--learner", metavar="URL", help="exit when this learner's run ends; it may start later")
    command.add_argument("--tls-cert", metavar="FILE", help="this server's certificate chain, in PEM")
    command.add_argument("--tls-key", metavar="FILE", help="its key")
    command.add_argument("--tls-ca", metavar="FILE", help="accept only peers with a certificate from this authority")
    command.add_argument("--insecure", action="store_true", help="allow an open address with no credential")
    command.add_argument("--dry-run", action="store_true", help="only load the environment, and exit")
    arguments = vars(parser.parse_args())
    show_log()
    try:
        environment = load(arguments.pop("target"))
        if arguments.pop("dry_run"):
            return 0
        try:
            serve(environment, **arguments)
        except OSError as error:
            print(f"error: {describe(error)}", file=sys.stderr)
            return 1
    except InputError as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        return 2
    except Exception:
        print(hide(traceback.format_exc()), end="", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
