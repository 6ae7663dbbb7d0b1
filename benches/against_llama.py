"""Decode and prefill against llama.cpp's Q8_0, on random models with real models' dimensions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import llama_peer
from figures import Result, rate_row
from llama_peer import Cell, Settings
from runs import fail
from rust_benches import Engine, shaped_files

# Tokens for each sequence to decode: enough for a second or more in the quickest cell.
TOKENS = {"smollm2-135m": 32, "qwen2.5-1.5b": 16, "qwen3.5-0.8b": 16}
SEQUENCES = (8, 32)
PROMPTS = (128, 2048)
# llama.cpp has no adapter in either case.
RANKS = (0, 16)
DECODE_TARGET = 2.5
PREFILL, PREFILL_TARGET = Cell(512), 1.7
# Each of its sequences has a recurrent state to read and write, however much of the prompt they share.
RECURRENT = "qwen3.5-0.8b"


def describe(cell: Cell) -> str:
    if cell == PREFILL:
        return f"prefill of {cell.prompt} tokens"
    return f"decode of {cell.sequences} on a {cell.prompt:,}-token prompt"


def final(ranking: list[Settings], measure: Callable[[Settings], float]) -> Settings:
    """A few layers' keys fit a cache that all of theirs do not. So float32 keys must win again on the whole model."""
    if ranking[0].kv_type != "f32":
        return ranking[0]
    return max(ranking[0], next(settings for settings in ranking if settings.kv_type != "f32"), key=measure)


def compare(shape: str, engine_binary: Path, peer: Path, rounds: int) -> Result:
    checkpoint, gguf, shallow = shaped_files(shape)
    engine, tokens = Engine(engine_binary, checkpoint), TOKENS[shape]
    prompts = PROMPTS[:1] if shape == RECURRENT else PROMPTS
    decodes = {prompt: [Cell(prompt, count, tokens, shape == RECURRENT) for count in SEQUENCES] for prompt in prompts}
    cells = [*(cell for group in decodes.values() for cell in group), PREFILL]
    # The settings act on every layer alike, so a few layers rank them at a fraction of the cost.
    tried = {cell: llama_peer.search(cell, partial(llama_peer.speed, peer, shallow, cell)) for cell in cells}
    best = {cell: final(list(tried[cell]), partial(llama_peer.speed, peer, gguf, cell)) for cell in cells}

    ours: dict[tuple[Cell, int], list[float]] = defaultdict(list)
    theirs: dict[Cell, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for prompt, group in decodes.items():
            # Troupe's one run goes between the peer's two, so that each is next to it in time.
            theirs[group[0]].append(llama_peer.speed(peer, gguf, group[0], best[group[0]]))
            lines, _ = engine.run(prompt, SEQUENCES, tokens, RANKS)
            for (rank, count), line in lines.items():
                if line["evictions"]:
                    fail(f"the engine's cache was too small for {count} sequences on a {prompt}-token prompt")
                ours[replace(group[0], sequences=count), rank].append(line["decode_tokens_per_second"])
            for cell in group[1:]:
                theirs[cell].append(llama_peer.speed(peer, gguf, cell, best[cell]))
        prefill = engine.run(PREFILL.prompt, (1,), 1, (0,))[0][0, 1]
        ours[PREFILL, 0].append(prefill["prefill_tokens_per_second"])
        theirs[PREFILL].append(llama_peer.speed(peer, gguf, PREFILL, best[PREFILL]))

    rows = [
        rate_row(
            f"{shape}: {describe(cell)}{f', rank {rank}' if rank else ''}",
            "tokens/s",
            ours[cell, rank],
            "llama.cpp",
            theirs[cell],
            PREFILL_TARGET if cell == PREFILL else DECODE_TARGET,
        )
        for cell in cells
        for rank in RANKS
        if (cell, rank) in ours
    ]
    flags = "\n".join(f"- {describe(cell)}: `{' '.join(best[cell].flags())}`" for cell in cells)
    note = f"On {shape}, Troupe's kernels were {prefill['kernels']}, and llama.cpp's best settings were:\n\n{flags}"
    searches = {describe(cell): {" ".join(s.flags()): speed for s, speed in tried[cell].items()} for cell in cells}
    return Result(rows, [note], {"kernels": prefill["kernels"], "tokens_per_second_of_a_few_layers": searches})
