"""Enough of a container engine to run what a Compose file says: an image's user and variables, a read-only root, and
volumes. All containers share one network, which has only loopback."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from harness import Process, output

Service = dict[str, Any]


class Image:
    def __init__(self, name: str) -> None:
        facts = json.loads(output("buildah", "inspect", "--type", "image", name))
        self.config: dict[str, Any] = facts["OCIv1"]["config"]
        self.bytes: int = sum(layer["size"] for layer in json.loads(facts["Manifest"])["layers"])
        container = output("buildah", "from", "--pull-never", name).strip()
        self.root = Path(output("buildah", "mount", container).strip())


class Engine(ExitStack):
    """Stops its containers on the way out. `hosts` are the names that lead to loopback."""

    def __init__(self, folder: Path, images: dict[str, Image], hosts: list[str]) -> None:
        super().__init__()
        self.folder, self.images = folder, images
        (folder / "hosts").write_text(f"127.0.0.1 localhost {' '.join(hosts)}\n")
        # Holds the namespaces. When its input closes it ends, and so does every process in them.
        script = "ip link set lo up && echo up && exec cat"
        unshare = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc", "sh", "-c", script]
        self.holder = self.enter_context(subprocess.Popen(unshare, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert self.holder.stdout and self.holder.stdout.readline() == b"up\n"

    def start(self, service: Service) -> Process:
        image, spaces = self.images[service["image"]], f"/proc/{self.holder.pid}/ns"
        command = ["nsenter", f"--net={spaces}/net", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        command += ["bwrap", "--bind", str(image.root), "/", "--proc", "/proc", "--dev", "/dev", "--chdir", "/"]
        command += ["--unshare-pid", "--as-pid-1", "--ro-bind", str(self.folder / "hosts"), "/etc/hosts"]
        for target in service.get("tmpfs", []):
            command += ["--perms", "1777", "--tmpfs", target]
        for mount in service.get("volumes", []):
            command += ["--ro-bind" if mount.get("read_only") else "--bind", self.source(mount, image), mount["target"]]
        command += ["--remount-ro", "/", "--clearenv"]
        variables = dict(pair.split("=", 1) for pair in image.config["Env"]) | service.get("environment", {})
        for name, value in variables.items():
            command += [] if value is None else ["--setenv", name, value]
        user, group = image.config["User"].split(":")
        command += ["setpriv", "--reuid", user, "--regid", group, "--clear-groups", "--bounding-set", "-all"]
        words = [*(service.get("entrypoint") or image.config["Entrypoint"]), *service["command"]]
        with NamedTemporaryFile(dir=self.folder, delete=False) as log:
            return self.enter_context(Process([*command, *(word.replace("$$", "$") for word in words)], log))

    def source(self, mount: dict[str, Any], image: Image) -> str:
        """As in Docker, a new volume takes the owner of the image's folder that it covers, and is otherwise root's."""
        if mount["type"] == "bind":
            return str(mount["source"])
        volume, covered = self.folder / mount["source"], image.root / mount["target"].lstrip("/")
        if not volume.exists():
            volume.mkdir()
            if covered.exists():
                os.chown(volume, covered.stat().st_uid, covered.stat().st_gid)
        return str(volume)
