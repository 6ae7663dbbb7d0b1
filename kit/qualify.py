"""Runs Troupe's parity tests, a short learning run and its benchmarks on this machine's GPU, and writes a table.

The parts are maths, binaries, learning and cores, and then for each of 1.5b and 7b: decode-1.5b, pass-1.5b, step-1.5b,
trl-1.5b, vllm-1.5b and trl-vllm-1.5b. Each ends within eight minutes, and leaves PART.json and PART.log. With no PART,
it runs those that have no result yet. It exits with 2 if the table has a failure, and with 1 if it has a missed target.
"""

import argparse
import hashlib
import json
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import host
from parts import CannotRun, Kit, Part, all_parts
from runs import REPOSITORY, Failure, Record, fail, machine, positive
from table import LARGE, SMALL, Table

PROGRAMS = ("learner", "actor", "deps/maths", "deps/binaries", "deps/gpu", "deps/engine")
PACKAGES = ("torch", "transformers", "peft", "trl", "vllm")
GRACE_SECONDS = 5
REHEARSAL = "**A rehearsal, on an emulator and a tiny model, with TRL on the CPU. It is no measure of speed.**"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="or `table`, to run none")
    parser.add_argument("--out", type=Path, default=Path("gpu-kit-results"), help="default: gpu-kit-results")
    parser.add_argument("--bin", type=Path, default=REPOSITORY / "bin", help="the programs (default: the kit's)")
    parser.add_argument("--limit", type=positive, default=450, metavar="SECONDS", help="for a part (default: 450)")
    parser.add_argument("--rehearse", type=Path, metavar="EMULATOR", help="use this folder's stand-in for a GPU")
    return parser.parse_args()


def set_up(programs: Path, emulator: Path | None) -> Kit:
    for program in PROGRAMS:
        if not (programs / program).is_file():
            fail(f"{programs / program} is missing. In a checkout, use `make test-gpu`.")
    # A checkout's programs know where their own libtorch is.
    wanted = programs / "pytorch-version"
    folders = host.pytorch_libraries(wanted.read_text().strip()) if wanted.exists() else []
    libraries = host.before("LD_LIBRARY_PATH", folders) if folders else {}
    host.check_loading(programs / "learner", libraries, cuda=not emulator)
    emulated = host.before("LD_LIBRARY_PATH", [emulator, *folders]) if emulator else {}
    return Kit(programs, libraries, host.first_gpu(emulator), emulated)


def identity(kit: Kit) -> str:
    """Results count only beside others of the same programs on the same hardware."""
    digest = hashlib.sha256()
    for program in PROGRAMS:
        digest.update((kit.programs / program).read_bytes())
    return f"{kit.gpu}; {machine()}; build {digest.hexdigest()[:12]}"


def gist(message: str) -> str:
    """The one line that best says what went wrong."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    telling = [line for line in lines[1:] if "error" in line.lower() or "FAILED" in line]
    return (telling[-1] if telling else re.sub("^`.*`", "it", lines[0]).rstrip(":"))[-200:]


def attempt(part: Part, kit: Kit, log: Path, result: Path) -> None:
    """Runs in a process of its own, which leads a group so that all that it starts can be stopped."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    try:
        record = part(kit)
    except CannotRun as reason:
        record = {"not_run": str(reason)}
    except Failure as failure:
        record = {"failed": gist(failure.message)}
    except Exception as error:
        traceback.print_exc()
        record = {"failed": gist(repr(error))}
    result.write_text(json.dumps(record))


def run_part(part: Part, kit: Kit, log: Path, limit: int) -> Record:
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        process = get_context("fork").Process(target=attempt, args=(part, kit, log, result))
        process.start()
        try:
            process.join(limit)
            late = process.is_alive()
        finally:
            # An interrupt first, so that the part logs what its program had said.
            for stop in (signal.SIGINT, signal.SIGKILL):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid or 0, stop)
                process.join(GRACE_SECONDS)
        if late or not result.exists():
            return {"failed": f"stopped after {limit} s" if late else f"it died with {process.exitcode}"}
        return dict(json.loads(result.read_text()))


def kept_records(out: Path, names: list[str], setup: str) -> dict[str, Record]:
    paths = {name: out / f"{name}.json" for name in names}
    records = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    return {name: record for name, record in records.items() if record.get("setup") == setup}


def main(scratch: Path) -> int:
    args = parse()
    shapes = ("tiny",) if args.rehearse else (SMALL, LARGE)
    parts = all_parts(shapes)
    if unknown := [name for name in args.parts if name not in (*parts, "table")]:
        fail(f"there is no part `{unknown[0]}`; choose from {', '.join(parts)} and table")
    kit = set_up(args.bin.absolute(), args.rehearse and args.rehearse.absolute())
    host.lend_trl(scratch)
    setup = identity(kit)
    args.out.mkdir(parents=True, exist_ok=True)
    records = kept_records(args.out, list(parts), setup)
    done = [name for name, record in records.items() if not record.keys() & {"failed", "not_run"}]
    packages = ", ".join(f"{name} {found}" for name in PACKAGES if (found := host.version(name)))
    heading = f"{REHEARSAL}\n\n" * bool(args.rehearse) + f"{setup}. Python has {packages or 'no peers'}.\n\n"

    def write_table() -> Table:
        table = Table(kit, shapes, records)
        (args.out / "table.md").write_text(heading + table.markdown())
        return table

    for name in args.parts or [name for name in parts if name not in done]:
        if name != "table":
            print(f"{name}: ", end="", file=sys.stderr, flush=True)
            started = time.monotonic()
            record = run_part(parts[name], kit, args.out / f"{name}.log", args.limit)
            records[name] = record | {"setup": setup, "seconds": round(time.monotonic() - started, 1)}
            (args.out / f"{name}.json").write_text(json.dumps(records[name]))
            print(f"{write_table().lack(name) or 'done'} ({records[name]['seconds']:.0f} s)", file=sys.stderr)
    table = write_table()
    print(heading + table.markdown(), end="")
    return 2 if any("failed" in record for record in records.values()) else int(table.missed)


if __name__ == "__main__":
    # So that a part does not outlive the kit.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        try:
            sys.exit(main(Path(folder)))
        except KeyboardInterrupt:
            sys.exit(130)
