"""Compiles the repository's .proto files into the package as it is built, so that there is no copy to go stale.

It makes descriptors rather than Python code, which would refuse any protobuf release older than its compiler's.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileProtocol(BuildHookInterface):  # type: ignore[type-arg]  # Its arity differs between releases.
    """Writes the descriptors, and type stubs for their messages."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        protos, wire = root.parent / "proto", root / "src/troupe/_wire"
        if (root / "PKG-INFO").exists():
            return  # A source distribution was compiled when it was made.
        if not (protos / "troupe/v1").is_dir():
            raise FileNotFoundError(f"{protos} is missing; build this package in a whole checkout of Troupe")
        with tempfile.TemporaryDirectory() as stubs:
            outputs = [f"--descriptor_set_out={wire / 'descriptors.binpb'}", f"--pyi_out={stubs}"]
            files = ["troupe/v1/environment.proto", "troupe/v1/learner.proto"]
            protoc = [sys.executable, "-m", "grpc_tools.protoc", "--proto_path=.", "--include_imports"]
            subprocess.run([*protoc, *outputs, *files], cwd=protos, check=True)
            stub = Path(stubs, "troupe/v1/environment_pb2.pyi").read_text("utf-8")
        # protoc leaves some of its generic types bare.
        (wire / "messages.pyi").write_text(f"# mypy: disable-error-code=type-arg\n{stub}", "utf-8")
