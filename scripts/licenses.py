"""Gather the licences of all that the binaries hold or load: licenses.py FOLDER [LIBTORCH]"""

import json
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

BINARIES = {"troupe-learner", "troupe-actor", "troupe-env-server"}
NOTICE = re.compile(r"(licen[cs]e|copying|copyright|notice|unlicense)(?!.*\.(rs|py|h|c|toml)$)", re.IGNORECASE)


def notices(folder: Path, patterns: list[str]) -> list[Path]:
    found = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(path for path in found if NOTICE.match(path.name) and path.is_file())


def linked_crates() -> list[dict[str, Any]]:
    """Other people's crates in the binaries. Those that only build or test them are left out."""
    cargo = str(Path(__file__).with_name("cargo.sh"))
    command = [cargo, "metadata", "--locked", "--format-version=1", "--filter-platform=x86_64-unknown-linux-gnu"]
    metadata = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    packages = {package["id"]: package for package in metadata["packages"]}
    needs = {
        node["id"]: [dep["pkg"] for dep in node["deps"] if any(use["kind"] is None for use in dep["dep_kinds"])]
        for node in metadata["resolve"]["nodes"]
    }
    linked: set[str] = set()
    fresh = {key for key, package in packages.items() if package["name"] in BINARIES}
    while fresh:
        linked |= fresh
        fresh = {need for key in fresh for need in needs[key]} - linked
    return [packages[key] for key in sorted(linked) if packages[key]["source"]]


def crate_licenses() -> str:
    """A line for each crate, and then each distinct text once."""
    lines, users = [], defaultdict(list)
    for crate in linked_crates():
        name = f"{crate['name']} {crate['version']}"
        lines.append(f"{name}: {crate['license'] or 'see below'} ({crate['repository'] or 'no repository'})")
        # Crates that wrap C code or fonts keep those licences further down.
        for path in notices(Path(crate["manifest_path"]).parent, ["*", "*/*", "*/*/*"]):
            users[path.read_text("utf-8", "replace").strip()].append(name)
    texts = [f"{'=' * 100}\n{', '.join(dict.fromkeys(names))}\n\n{text}\n" for text, names in users.items()]
    return "\n".join([*lines, "", *texts])


def copy_libtorch_licenses(libtorch: Path, folder: Path) -> None:
    """They lie beside a pip installation, and inside what libtorch.sh unpacks or PyTorch ships as a zip file."""
    places = [(libtorch, ["*", "*.dist-info/**/*"])]
    if libtorch.name == "torch":
        places.append((libtorch.parent, ["torch-*.dist-info/**/*", "nvidia_*.dist-info/**/*", "nvidia/*/*"]))
    for root, patterns in places:
        for path in notices(root, patterns):
            copy = folder / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    if not folder.exists():
        print(
            f"warning: {libtorch} holds no licences, so libtorch's are left out. "
            "If `make libtorch` fetched it, delete that folder to have it fetched again with them.",
            file=sys.stderr,
        )


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir()
    shutil.copyfile(Path(__file__).parent.parent / "LICENSE", folder / "troupe.txt")
    (folder / "crates.txt").write_text(crate_licenses(), "utf-8")
    if len(sys.argv) > 2:
        copy_libtorch_licenses(Path(sys.argv[2]), folder / "libtorch")


if __name__ == "__main__":
    main()
