"""What this machine has: a GPU, PyTorch's libraries, and the peers."""

import ctypes
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

from runs import REPOSITORY, fail

# Numbers of CUdevice_attribute.
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    capability: tuple[int, int]

    def precision(self) -> str:
        return "bfloat16" if self.capability >= (8, 0) else "float16"

    def __str__(self) -> str:
        memory = f", {self.memory / 2**30:.0f} GiB" if self.memory else ""
        return f"{self.name}{memory}, compute capability {self.capability[0]}.{self.capability[1]}"


def first_gpu(emulator: Path | None) -> Gpu:
    """From the driver, since nvidia-smi heeds neither CUDA_VISIBLE_DEVICES nor the size of a MIG slice."""
    try:
        driver = ctypes.CDLL(str(emulator / "libcuda.so") if emulator else "libcuda.so.1")
    except OSError as error:
        fail(f"there is no NVIDIA driver: {error}")

    def call(function: str, *arguments: object) -> None:
        if code := getattr(driver, function)(*arguments):
            fail(f"the NVIDIA driver gives no GPU: {function} returned {code}")

    device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDeviceGetName", name, len(name), device)
    if not emulator:
        call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    call("cuDeviceGetAttribute", ctypes.byref(major), CAPABILITY_MAJOR, device)
    call("cuDeviceGetAttribute", ctypes.byref(minor), CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(), memory.value, (major.value, minor.value))


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def pytorch_libraries(wanted: str) -> list[Path]:
    """The folders of this Python's libtorch and of NVIDIA's libraries, cuBLAS and NVRTC among them."""
    spec, found = importlib.util.find_spec("torch"), version("torch")
    if not spec or not spec.origin or not found or found.partition("+")[0] != wanted:
        fail(
            f"this kit is for PyTorch {wanted}, and {sys.executable} has {found or 'none'}. "
            "Set PYTHON to another Python, or build the kit with another LIBTORCH_VERSION."
        )
    nvidia = [folder for place in sys.path for folder in sorted(Path(place).absolute().glob("nvidia/*/lib"))]
    return [Path(spec.origin).with_name("lib"), *nvidia]


def before(variable: str, folders: list[Path]) -> dict[str, str]:
    """That search path, with these folders first."""
    return {variable: ":".join(filter(None, [*map(str, folders), os.environ.get(variable)]))}


def check_loading(learner: Path, environment: dict[str, str], cuda: bool) -> None:
    """Names a missing library or an old glibc once, and not in every part."""
    asked = os.environ | environment | {"LD_DEBUG": "files"}
    done = subprocess.run([learner, "--version"], env=asked, capture_output=True, text=True, check=False)
    traced = done.stderr.splitlines()
    if done.returncode != 0:
        fail(f"the learner does not start: {' '.join(line for line in traced if line.startswith(str(learner)))}")
    if cuda and not any("calling init" in line and line.endswith("/libtorch_cuda.so") for line in traced):
        fail("the learner was built with a libtorch that has no CUDA")


def lend_trl(scratch: Path) -> None:
    """Where TRL is not installed, lets this process and its children import the kit's own wheels."""
    wheels = sorted(REPOSITORY.glob(f"wheels/{sys.version_info.major}.{sys.version_info.minor}/*.whl"))
    if wheels and not version("trl"):
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch)
        os.environ.update(before("PYTHONPATH", [scratch]))
        sys.path.insert(0, str(scratch))
