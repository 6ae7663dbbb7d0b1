"""Finds and runs the benchmarks that are written in Rust, and the random models that they time."""

import sys
from dataclasses import dataclass
from pathlib import Path

from figures import Result, rate_row
from runs import REPOSITORY, Record, Watch, cores, execute, fail, json_lines

PASS_TARGET = 0.70


def build(name: str) -> Path:
    command = [str(REPOSITORY / "scripts/cargo.sh"), "bench", "--locked", "--workspace", "--no-run", "--bench", name]
    command += ["--message-format=json-render-diagnostics"]
    for message in json_lines(command, execute(command)):
        if message.get("executable") and message["target"]["name"] == name and "bench" in message["target"]["kind"]:
            return Path(message["executable"])
    fail(f"cargo built no benchmark called {name}")


def shaped_files(shape: str, *flags: str) -> list[Path]:
    """From another process, since this one's peak would count towards those that its children report."""
    finished = execute([sys.executable, Path(__file__).with_name("shaped.py"), shape, *flags])
    return [Path(line) for line in finished.stdout.splitlines()]


@dataclass(frozen=True)
class Engine:
    binary: Path
    model: Path

    def run(
        self,
        prompt: int,
        sequences: tuple[int, ...],
        tokens: int,
        ranks: tuple[int, ...],
        *flags: str,
        watch: Watch | None = None,
    ) -> tuple[dict[tuple[int, int], Record], float]:
        """The line of each rank and number of sequences, and the peak memory in MiB."""
        command: list[str | Path] = [
            self.binary.absolute(),
            self.model,
            "--prompt",
            str(prompt),
            "--tokens",
            str(tokens),
        ]
        command += ["--sequences", ",".join(map(str, sequences)), "--rank", ",".join(map(str, ranks))]
        command += ["--threads", str(cores()), *flags]
        finished = execute(command, watch=watch)
        lines = {(line["rank"], line["sequences"]): line for line in json_lines(command, finished)}
        if missing := {(rank, count) for rank in ranks for count in sequences} - lines.keys():
            fail(f"{self.binary} printed nothing for these ranks and numbers of sequences: {sorted(missing)}")
        return lines, finished.peak_rss_mib


def learner_pass(binary: Path, rounds: int) -> Result:
    """The benchmark itself alternates the pass with the matrix products."""
    [model] = shaped_files("smollm2-135m", "--no-gguf")
    command: list[str | Path] = [binary.absolute(), model, "--rounds", str(rounds)]
    trees = json_lines(command, execute(command))
    rows = [
        rate_row(
            f"The learner's pass: {tree['tree']}, {tree['tokens']:,} tokens",
            "GFLOP/s",
            tree["pass_gflops"],
            against,
            tree[key],
            PASS_TARGET,
        )
        for tree in trees
        for against, key in (("libtorch's matmul", "matmul_gflops"), ("its 1x1 convolution", "convolution_gflops"))
    ]
    return Result(rows, details={"trees": trees})
