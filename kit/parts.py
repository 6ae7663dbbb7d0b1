"""The parts of the kit. Each gives a record of what it measured, or raises `Failure` or `CannotRun`."""

import json
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean

from gpu_workload import chat_model, write_run
from host import Gpu, version
from runs import REPOSITORY, Failure, LearnerRun, Record, cores, execute, fail, json_lines, run_learner
from shaped import SHAPES
from sides import Timing

GIB = 2**30
TUNED = ("sampling with Troupe's CUDA kernels", "training with Troupe's CUDA kernels")
PLAIN = "takes the plain path"
LEAST_GAIN = 0.3
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
# What a rehearsal has in place of the benchmarks' own sizes.
SMALL_BATCH = ("--sequences", "8", "--prompt", "16", "--tokens", "4", "--rounds", "2")
SMALL_RUN = {"steps": 3, "groups_per_step": 2, "max_new_tokens": 4}
ACTOR_THREADS = (1, 2, 4, 8, 16)
ACTOR_BATCH = ("--sequences", "64", "--prompt", "512", "--tokens", "32", "--rank", "16")


class CannotRun(Exception):
    """The machine lacks something, which is no fault of Troupe's."""


@dataclass(frozen=True)
class Kit:
    programs: Path
    libraries: Mapping[str, str]
    """The environment in which they find theirs. The peers have no need of it."""
    gpu: Gpu
    emulator: Mapping[str, str]
    """In a rehearsal, the environment in which they find the emulator too."""

    def on_gpu(self) -> dict[str, str]:
        return {**self.libraries, **self.emulator}

    def holds(self, shape: str, copies: int = 1) -> bool:
        """Whether that many copies of the 16-bit weights leave room to train."""
        return bool(self.emulator) or copies * weight_bytes(shape) + 5 * GIB <= self.gpu.memory

    def precision(self, shape: str) -> str:
        return self.gpu.precision() + ("" if self.holds(shape) else ", NF4")


def weight_bytes(shape: str) -> int:
    return 2 * SHAPES[shape].parameters()


def tests(program: str, filters: tuple[str, ...], kit: Kit) -> Record:
    # Without TEST_DEVICE they find the emulator by themselves. One at a time, since a sampler takes what the GPU holds.
    environment = {**kit.libraries, "TEST_REPOSITORY": str(REPOSITORY)}
    flags = [] if kit.emulator else ["--test-threads=1"]
    if not kit.emulator:
        environment["TEST_DEVICE"] = "cuda"
    finished = execute([kit.programs / "deps" / program, *filters, *flags], environment, echo=True)
    passed = re.findall(r"test result: ok\. (\d+) passed", finished.stdout)
    if not passed or passed[-1] == "0":
        fail(f"{program} ran no tests")
    return {"summary": f"{passed[-1]} tests passed"}


def train(kit: Kit, run_file: Path, settings: Mapping[str, object]) -> LearnerRun:
    environment = kit.on_gpu() | {"RUST_LOG": "info"}
    run = run_learner(kit.programs / "learner", run_file, {"device": "cuda", **settings}, environment, echo=True)
    for line in run.log.splitlines():
        if PLAIN in line:
            fail(line)
    for words in TUNED:
        if words not in run.log:
            fail(f'the learner never said "{words}"')
    return run


def learning(kit: Kit) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.jsonl")
        rows.write_text("".join(json.dumps({"prompt": f"Row {row}", "answer": "e"}) + "\n" for row in range(40)))
        run = train(kit, Path(__file__).with_name("learning.toml"), {"env.options.train": rows})
    rewards = [line["reward_mean"] for line in run.metrics]
    first, last = mean(rewards[:3]), mean(rewards[-3:])
    summary = f"the reward went from {first:.2f} to {last:.2f} in {len(rewards)} steps"
    if last < first + LEAST_GAIN:
        fail(f"{summary}, and should gain {LEAST_GAIN}")
    return {"summary": summary, "rewards": rewards}


def bench(work: str, shape: str, kit: Kit) -> Record:
    flags = [*([] if kit.holds(shape) else ["--nf4"]), *(SMALL_BATCH if kit.emulator else [])]
    command: list[str | Path] = [kit.programs / "deps/gpu", chat_model(shape), work, *flags]
    return json_lines(command, execute(command, kit.on_gpu(), echo=True))[-1]


def actor_cores(kit: Kit) -> Record:
    """A CPU actor's tokens a second, by its threads. A GPU's machine tends to be the one with many cores."""
    if cores() == 1:
        raise CannotRun("the machine has one core")
    model = chat_model("tiny" if kit.emulator else "smollm2-135m")
    rates: dict[str, list[float]] = {str(threads): [] for threads in ACTOR_THREADS if threads <= cores()}
    for _ in range(3):
        for threads, found in rates.items():
            command: list[str | Path] = [kit.programs / "deps/engine", model, *ACTOR_BATCH, "--threads", threads]
            line = json_lines(command, execute(command, kit.libraries, echo=True))[-1]
            found.append(line["decode_tokens_per_second"])
    return {"tokens_per_second": rates}


def steps_record(timing: Timing) -> Record:
    """The first step warms up, and counts towards the start."""
    return {
        "step_seconds": [step["seconds"] for step in timing.steps[1:]],
        "start_seconds": [timing.first_step_ended()],
        "reply_tokens": [step["completion_tokens_mean"] for step in timing.steps[1:]],
    }


def step(shape: str, kit: Kit) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        run_file = write_run(Path(folder), chat_model(shape), SMALL_RUN if kit.emulator else {})
        run = train(kit, run_file, {} if kit.holds(shape) else {"model.quantization": "nf4"})
    if any(line[name] is None for line in run.metrics for name in ("sampler_kl", "grad_norm")):
        fail("a step's sampler_kl or gradient is not finite")
    steps = [line | {"seconds": seconds} for line, seconds in zip(run.metrics, run.step_seconds(), strict=True)]
    worst = max(line["sampler_kl"] for line in run.metrics)
    return steps_record(Timing(run.launched, steps)) | {"sampler_kl": [worst], "metrics": run.metrics}


def require(packages: tuple[str, ...], shape: str, copies: int, kit: Kit) -> None:
    if missing := [package for package in packages if not version(package)]:
        raise CannotRun(f"{' and '.join(missing)} not installed")
    if "vllm" in packages and kit.emulator:
        raise CannotRun("vLLM needs a real GPU")
    if not kit.holds(shape, copies):
        raise CannotRun(f"the GPU is too small for {'the' if copies == 1 else 'two copies of the'} 16-bit weights")


def peer(script: str, *arguments: str | Path) -> tuple[Record, float]:
    """What it printed, and when it was launched."""
    command = [sys.executable, REPOSITORY / "benches" / script, *arguments]
    finished = execute(command, OFFLINE, echo=True)
    return json_lines(command, finished)[-1], finished.launched


def trl(with_vllm: bool, shape: str, kit: Kit) -> Record:
    require(("trl", "peft", "vllm") if with_vllm else ("trl", "peft"), shape, 2 if with_vllm else 1, kit)
    flags = ["--device", "cpu" if kit.emulator else "cuda"]
    if with_vllm:
        # TRL's default, or else the weights and room for the batch's keys and values.
        flags += ["--vllm", f"{max(0.3, (weight_bytes(shape) + 4 * GIB) / kit.gpu.memory):.2f}"]
    with tempfile.TemporaryDirectory() as folder:
        run_file = write_run(Path(folder), chat_model(shape), SMALL_RUN if kit.emulator else {})
        try:
            result, launched = peer("trl_peer.py", run_file, *flags)
        except Failure as failure:
            if "OutOfMemoryError" not in failure.message:
                raise
            flags.append("--checkpointing")
            result, launched = peer("trl_peer.py", run_file, *flags)
    return steps_record(Timing(launched, result["steps"])) | {"flags": flags}


def vllm(shape: str, kit: Kit) -> Record:
    require(("vllm",), shape, 1, kit)
    return peer("vllm_decode.py", chat_model(shape), shape)[0]


Part = Callable[[Kit], Record]
CHECKS: dict[str, Part] = {
    "maths": partial(tests, "maths", ()),
    "binaries": partial(tests, "binaries", ("on_device",)),
    "learning": learning,
}
BENCHMARKS: dict[str, Callable[[str, Kit], Record]] = {
    "decode": partial(bench, "decode"),
    "pass": partial(bench, "pass"),
    "step": step,
    "trl": partial(trl, False),
    "vllm": vllm,
    "trl-vllm": partial(trl, True),
}


def part_name(benchmark: str, shape: str) -> str:
    return f"{benchmark}-{shape.removeprefix('qwen2.5-')}"


def all_parts(shapes: tuple[str, ...]) -> dict[str, Part]:
    timed = {part_name(name, shape): partial(run, shape) for shape in shapes for name, run in BENCHMARKS.items()}
    return {**CHECKS, "cores": actor_cores, **timed}
