"""The kit's one table, from whatever records its parts have left."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from figures import figure
from parts import CHECKS, Kit, part_name
from runs import Record

HEADER = ("Work", "Troupe", "Against", "Its figure", "Ratio", "Target")
SAMPLER_KL_MOST = 0.002
LEAST_OF_LINEAR = 0.75
SMALL, LARGE = "qwen2.5-1.5b", "qwen2.5-7b"


@dataclass(frozen=True)
class Comparison:
    work: str
    ours: tuple[str, str]
    """A benchmark, and a field of its record."""
    against: str
    theirs: tuple[str, str]
    targets: tuple[float, float] | None
    """For the small shape and for the large one."""
    kind: str = "faster"
    """`faster` is their time over ours, at least the target. The others are ours over theirs: `within` at most the
    target, and `share` at least."""
    scale: float = 1


STEP, START, DECODE = "A whole step, s", "From launch to the first step's end, s", "A decode step of 64, ms"
WITH_VLLM, ALONE = "TRL with vLLM colocated", "TRL with its own generation"
COMPARISONS = (
    Comparison(STEP, ("step", "step_seconds"), WITH_VLLM, ("trl-vllm", "step_seconds"), (2.5, 1.5)),
    Comparison(STEP, ("step", "step_seconds"), ALONE, ("trl", "step_seconds"), (10, 10)),
    Comparison("Tokens in a reply", ("step", "reply_tokens"), ALONE, ("trl", "reply_tokens"), None, "share"),
    Comparison(
        DECODE, ("decode", "step_seconds"), "vLLM with an adapter", ("vllm", "step_seconds"), (1.3, 1.3), scale=1e3
    ),
    Comparison(
        DECODE,
        ("decode", "step_seconds"),
        "Reading the weights once",
        ("decode", "weights_read_seconds"),
        (3, 1.8),
        "within",
        scale=1e3,
    ),
    Comparison(
        "The learner's pass, TFLOP/s",
        ("pass", "pass_tflops"),
        "A large product",
        ("pass", "matmul_tflops"),
        (0.45, 0.45),
        "share",
    ),
    Comparison(START, ("step", "start_seconds"), WITH_VLLM, ("trl-vllm", "start_seconds"), (4, 4)),
    Comparison(START, ("step", "start_seconds"), ALONE, ("trl", "start_seconds"), None),
)


class Table:
    def __init__(self, kit: Kit, shapes: tuple[str, ...], records: Mapping[str, Record]) -> None:
        self.kit, self.records, self.missed = kit, records, False
        self.rows = [[name, self.lack(name) or records[name]["summary"], "", "", "", ""] for name in CHECKS]
        self.rows += self.cores()
        for shape in shapes:
            self.rows += [self.compare(comparison, shape) for comparison in COMPARISONS]
            self.rows.append(self.sampler_kl(shape))

    def lack(self, part: str) -> str | None:
        """Why that part has no figures."""
        record = self.records.get(part, {"not_run": "not asked for yet"})
        if "failed" in record:
            return f"FAILED: {record['failed']}; see {part}.log"
        return f"not run: {record['not_run']}" if "not_run" in record else None

    def value(self, source: tuple[str, str], shape: str, scale: float = 1) -> float | str:
        part = part_name(source[0], shape)
        return self.lack(part) or scale * float(median(self.records[part][source[1]]))

    def verdict(self, target: str, met: bool) -> str:
        self.missed |= not met
        return f"{target}: {'met' if met else 'MISSED'}"

    def compare(self, comparison: Comparison, shape: str) -> list[str]:
        ours, theirs = (self.value(source, shape, comparison.scale) for source in (comparison.ours, comparison.theirs))
        cells = [self.label(comparison.work, shape), shown(ours), comparison.against, shown(theirs)]
        if isinstance(ours, str) or isinstance(theirs, str):
            return [*cells, "", ""]
        ratio = theirs / ours if comparison.kind == "faster" else ours / theirs
        # The targets are for bfloat16, on a real GPU.
        if not comparison.targets or self.kit.emulator or self.kit.precision(shape) != "bfloat16":
            return [*cells, f"{ratio:.2f}", ""]
        target = comparison.targets[shape == LARGE]
        if comparison.kind == "within":
            return [*cells, f"{ratio:.2f}", self.verdict(f"at most {target:g}", ratio <= target)]
        return [*cells, f"{ratio:.2f}", self.verdict(f"at least {target:g}", ratio >= target)]

    def cores(self) -> list[list[str]]:
        if lack := self.lack("cores"):
            return [["cores", lack, "", "", "", ""]]
        rates = {int(threads): median(found) for threads, found in self.records["cores"]["tokens_per_second"].items()}
        one, rows = rates.pop(1), []
        for threads, rate in rates.items():
            share = rate / (threads * one)
            verdict = "" if self.kit.emulator else self.verdict(f"at least {LEAST_OF_LINEAR}", share >= LEAST_OF_LINEAR)
            work = f"A CPU actor on {threads} threads, tokens/s"
            rows.append([work, shown(rate), f"{threads} times one's", shown(threads * one), f"{share:.2f}", verdict])
        return rows

    def sampler_kl(self, shape: str) -> list[str]:
        kl = self.value(("step", "sampler_kl"), shape)
        verdict = "" if isinstance(kl, str) else self.verdict(f"under {SAMPLER_KL_MOST}", kl < SAMPLER_KL_MOST)
        return [self.label("The worst step's `sampler_kl`", shape), shown(kl), "", "", "", verdict]

    def label(self, work: str, shape: str) -> str:
        return f"{shape} ({self.kit.precision(shape)}): {work}"

    def markdown(self) -> str:
        lines = (HEADER, ["---"] * len(HEADER), *self.rows)
        return "".join(f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |\n" for cells in lines)


def shown(value: float | str) -> str:
    return value if isinstance(value, str) else figure(value)
