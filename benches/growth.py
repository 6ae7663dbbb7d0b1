"""Troupe alone at ten times a usual run's prompt length, group size, turn count and dataset size.

Time and memory may grow no faster than the work, and the KV cache must stay within its budget.
"""

import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from figures import Result, Row, rate_row
from growth_env import TURNS
from residency import watch
from runs import LearnerRun, Record, fail, run_learner, serving
from rust_benches import Engine, shaped_files
from shaped import SHAPES
from sides import LIKE_TRL, warm_troupe

MODEL, SHAPE = "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-135m"
TIMES = 10
# The same work varies by this much on a shared machine.
ALLOWANCE = 1.25
# After one that is not timed. A step of many turns takes most of a minute.
STEPS, STEPS_OF_TURNS = 5, 2
# The memory that a byte of a dataset's file may take.
BYTES_PER_BYTE = 4
# A word is a token, and the chat template adds about 30.
PROMPT_TOKENS, TEMPLATE_TOKENS, GROUP_SIZE, ROWS, NEW_TOKENS = 128, 30, 8, 5_000, 12
WORDS = ["the", "card", "bank", "money", "was", "sent", "to", "my", "new", "account", "and", "not", "yet", "there"]
# What those sequences need is several times the budget. The slack is for their logits and activations.
KV_PROMPT, KV_SEQUENCES, KV_TOKENS, KV_BUDGET_MIB, KV_SLACK_MIB = 128, 32, 128, 32, 24


def arithmetic(step: Record) -> float:
    """The multiply-adds that a step needs, if each distinct token runs once forward in the actor, and once each way in
    the learner. A prompt that either runs again is not counted again: that is the growth to be caught."""
    shape, episodes, groups = SHAPES[SHAPE], step["episodes"], step["groups"]
    prompt, length = step["prompt_tokens_mean"], step["episode_tokens"] / episodes
    tokens = groups * prompt + episodes * (length - prompt)
    pairs = (groups * prompt**2 + episodes * (length**2 - prompt**2)) / 2
    linear = tokens * shape.layers * sum(outputs * inputs for _, _, (outputs, inputs) in shape.matrices())
    head = step["trained_tokens"] * shape.vocabulary * shape.hidden
    attention = pairs * shape.layers * 2 * shape.hidden
    # Frozen weights have no gradient, so going back costs them one pass, and attention two.
    return float(3 * (linear + head) + 4 * attention)


@dataclass(frozen=True)
class Bench:
    learner: Path
    folder: Path
    model: str

    def write(self, env: str) -> Path:
        path = self.folder / "run.toml"
        sizes = f"train = {{ group_size = {GROUP_SIZE}, groups_per_step = 1 }}"
        path.write_text(
            f"model.name = {json.dumps(self.model)}\n{sizes}\nsampling.max_new_tokens = {NEW_TOKENS}\n{env}"
        )
        return path

    def dataset(self, prompt_tokens: int, rows: int) -> Path:
        chance = random.Random(0)
        with (self.folder / "rows.jsonl").open("w") as file:
            for _ in range(rows):
                words = chance.choices(WORDS, k=max(prompt_tokens - TEMPLATE_TOKENS, 4))
                print(json.dumps({"prompt": " ".join(words), "answer": words[0]}), file=file)
        return self.write('env = { name = "dataset", options = { train = "rows.jsonl", eval_fraction = 0.0 } }')

    def dataset_mib(self) -> float:
        return (self.folder / "rows.jsonl").stat().st_size / 2**20

    def run(self, run_file: Path, settings: dict[str, object] | None = None, steps: int = STEPS) -> LearnerRun:
        # Sampling the memory slows the larger run more, if either, so one run serves for both figures.
        settings = {**LIKE_TRL, "train.steps": 1 + steps, **(settings or {})}
        return run_learner(self.learner, run_file, settings, watch=watch)


def rows_of(name: str, usual: LearnerRun, large: LearnerRun, fixed_mib: float, data_mib: float = 0) -> list[Row]:
    """Time is compared for each unit of work, step by step. Memory may grow above its fixed part, and by added data."""
    work = [[arithmetic(step) / 1e9 for step in run.metrics[1:]] for run in (large, usual)]
    grown = rate_row(f"{TIMES} x {name}: work", "G multiply-adds", work[0], "usual", work[1])
    most_mib = fixed_mib + ALLOWANCE * grown.ratio * max(usual.peak_rss_mib - fixed_mib, 0)
    most = (most_mib + BYTES_PER_BYTE * data_mib) / usual.peak_rss_mib
    return [
        grown,
        rate_row(
            f"{TIMES} x {name}: a step",
            "s",
            large.step_seconds()[1:],
            "usual",
            usual.step_seconds()[1:],
            ALLOWANCE * grown.ratio,
            at_most=True,
        ),
        rate_row(
            f"{TIMES} x {name}: peak memory",
            "MiB",
            [large.peak_rss_mib],
            "usual",
            [usual.peak_rss_mib],
            most,
            at_most=True,
        ),
    ]


def start_up(run: LearnerRun) -> float:
    return float(run.metrics[0]["unix_time"] - run.metrics[0]["wall_seconds"] - run.launched)


def runs(learner: Path, model: str = MODEL) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(learner, Path(folder), model)
        warm_troupe(learner, bench.dataset(0, 10))
        fixed = bench.run(bench.dataset(0, 10), {"train.group_size": 2, "sampling.max_new_tokens": 1})
        many_rows = bench.run(bench.dataset(PROMPT_TOKENS, TIMES * ROWS))
        added_mib = bench.dataset_mib() * (1 - 1 / TIMES)
        usual = bench.run(run_file := bench.dataset(PROMPT_TOKENS, ROWS))
        large_group = bench.run(run_file, {"train.group_size": TIMES * GROUP_SIZE})
        long_prompt = bench.run(bench.dataset(TIMES * PROMPT_TOKENS, ROWS))
        with serving(Path(__file__).with_name("growth_env.py")) as address:
            run_file = bench.write(f'env.urls = ["http://{address}"]\ncurriculum.kind = "single"')
            few_turns, many_turns = (
                bench.run(run_file, {"curriculum.scenario": f'"{turns}"', "sampling.max_turns": turns}, STEPS_OF_TURNS)
                for turns in TURNS
            )

    cases = {
        "prompt length": ("prompt_tokens_mean", usual, long_prompt),
        "group size": ("episodes", usual, large_group),
        "turn count": ("turns_mean", few_turns, many_turns),
    }
    rows, sizes = [], []
    for name, (measure, small, large) in cases.items():
        before, after = (median(step[measure] for step in run.metrics) for run in (small, large))
        if after < 0.95 * TIMES * before:
            fail(f"the {name} went from {before:g} to {after:g}, which is not {TIMES} times")
        rows += rows_of(name, small, large, fixed.peak_rss_mib)
        sizes.append(f"{name} {before:g} to {after:g}")
    rows += rows_of("dataset size", usual, many_rows, fixed.peak_rss_mib, added_mib)
    starts = [start_up(many_rows)], [start_up(usual)]
    rows.append(rate_row(f"{TIMES} x dataset size: start-up", "s", starts[0], "usual", starts[1]))
    note = (
        f"Growth: {', '.join(sizes)}, and {ROWS:,} to {TIMES * ROWS:,} rows. The work is the arithmetic of a step's "
        f"distinct tokens, attention included. A step may grow {ALLOWANCE} times as much, for noise, and so may memory "
        f"above the {fixed.peak_rss_mib:,.0f} MiB of the least run. The {added_mib:.0f} MiB of added rows may take "
        f"{BYTES_PER_BYTE} times their size."
    )
    metrics = {name: {"usual": small.metrics, "large": large.metrics} for name, (_, small, large) in cases.items()}
    return Result(rows, [note], metrics)


def kv_budget(engine_binary: Path) -> Result:
    engine = Engine(engine_binary, shaped_files(SHAPE, "--no-gguf")[0])

    def run(sequences: int, tokens: int, budget_mib: int) -> tuple[int, float]:
        lines, peak = engine.run(KV_PROMPT, (sequences,), tokens, (0,), "--kv-cache-mib", str(budget_mib), watch=watch)
        return lines[0, sequences]["evictions"], peak

    # The first run may also make the int8 copy of the model.
    least = min(run(1, 1, KV_BUDGET_MIB)[1] for _ in range(2))
    limit = least + KV_BUDGET_MIB + KV_SLACK_MIB
    evictions, peak = run(KV_SEQUENCES, KV_TOKENS, KV_BUDGET_MIB)
    _, unbounded = run(KV_SEQUENCES, KV_TOKENS, 100 * KV_BUDGET_MIB)
    if unbounded <= limit:
        fail(f"even with no budget the peak is {unbounded:.0f} MiB, so a limit of {limit:.0f} MiB tests nothing")
    if peak <= limit and not evictions:
        fail(f"the engine evicted nothing from {KV_BUDGET_MIB} MiB, so its budget was not tested")
    note = (
        f"The KV cache's limit is a tiny run's peak of {least:.0f} MiB, the budget, and {KV_SLACK_MIB} MiB for "
        f"activations. There were {evictions} evictions. With room for every sequence the peak was {unbounded:.0f} MiB."
    )
    work = f"{KV_SEQUENCES} sequences in a KV cache of {KV_BUDGET_MIB} MiB: peak memory"
    return Result([rate_row(work, "MiB", [peak], "the limit", [limit], 1, at_most=True)], [note])
