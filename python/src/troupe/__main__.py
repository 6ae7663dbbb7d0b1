"""The command line: `python -m troupe serve FILE.py:NAME`."""

import argparse
import sys
import traceback

from ._errors import InputError, describe
from ._secrets import hide
from ._server import DEFAULT_BIND, serve, show_log
from ._target import load


def main() -> int:
    """Gives the exit code: 0 when stopped, 2 if the input is wrong, and 1 for any other failure."""
    parser = argparse.ArgumentParser(prog="python -m troupe")
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "serve",
        help="serve an environment or a scorer over gRPC",
        epilog="If TROUPE_TOKEN is set, clients must send it.",
    )
    command.add_argument("target", help="FILE.py:NAME or MODULE:NAME; NAME is optional if there is only one")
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
