"""Random models with real models' dimensions, for timing: speed depends on the dimensions, not on the values.

python benches/shaped.py smollm2-135m qwen2.5-1.5b

Prints each one's bfloat16 checkpoint folder, its Q8_0 GGUF file, and a GGUF file of a few of its layers. They are
written once, into Troupe's cache. Needs requirements/bench.txt, and 5.2 GB of disk for those two.
"""

import argparse
import json
import math
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# Raise it when what is written changes, so that caches are written again.
REVISION = 1
# Weights repeat after this many blocks of 32. It is prime, so that rows do not repeat in step with it.
PERIOD = 131_071
POSITIONS = 32_768


@dataclass(frozen=True)
class Shape:
    family: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = True

    def parameters(self) -> int:
        return sum(math.prod(size) for _, _, size in self.tensors())

    def matrices(self) -> list[tuple[str, str, tuple[int, int]]]:
        """Those of one layer: transformers' name, llama.cpp's, and the outputs and inputs."""
        kv = self.hidden // self.heads * self.kv_heads
        return [
            ("self_attn.q_proj", "attn_q", (self.hidden, self.hidden)),
            ("self_attn.k_proj", "attn_k", (kv, self.hidden)),
            ("self_attn.v_proj", "attn_v", (kv, self.hidden)),
            ("self_attn.o_proj", "attn_output", (self.hidden, self.hidden)),
            ("mlp.gate_proj", "ffn_gate", (self.intermediate, self.hidden)),
            ("mlp.up_proj", "ffn_up", (self.intermediate, self.hidden)),
            ("mlp.down_proj", "ffn_down", (self.hidden, self.intermediate)),
        ]

    def tensors(self) -> list[tuple[str, str, tuple[int, ...]]]:
        """The same for every tensor of the model. Tied embeddings serve as the output matrix too."""
        layer: list[tuple[str, str, tuple[int, ...]]] = [
            *((f"{ours}.weight", f"{theirs}.weight", size) for ours, theirs, size in self.matrices()),
            ("input_layernorm.weight", "attn_norm.weight", (self.hidden,)),
            ("post_attention_layernorm.weight", "ffn_norm.weight", (self.hidden,)),
        ]
        if self.family == "qwen2":
            layer += [(f"{ours}.bias", f"{theirs}.bias", size[:1]) for ours, theirs, size in self.matrices()[:3]]
        return [
            ("model.embed_tokens.weight", "token_embd.weight", (self.vocabulary, self.hidden)),
            ("model.norm.weight", "output_norm.weight", (self.hidden,)),
            *(
                (f"model.layers.{index}.{ours}", f"blk.{index}.{theirs}", size)
                for index in range(self.layers)
                for ours, theirs, size in layer
            ),
            *([] if self.tied else [("lm_head.weight", "output.weight", (self.vocabulary, self.hidden))]),
        ]


SHAPES = {
    "smollm2-135m": Shape("llama", 30, 576, 1536, 9, 3, 49_152),
    "qwen2.5-1.5b": Shape("qwen2", 28, 1536, 8960, 12, 2, 151_936),
    "qwen2.5-7b": Shape("qwen2", 28, 3584, 18_944, 28, 4, 152_064, tied=False),
    "tiny": Shape("qwen2", 2, 128, 256, 2, 1, 512, tied=False),
}


def random_blocks() -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((PERIOD, 32), dtype=np.float32) * np.float32(0.02)


def tiled(blocks: NDArray[np.uint8], size: tuple[int, ...], index: int) -> NDArray[np.uint8]:
    """The bytes of the `index`th tensor, from encoded blocks of 32 values. Each tensor starts at a block of its own."""
    start = index * 7919 % PERIOD
    return blocks.take(np.arange(start, start + math.prod(size) // 32) % PERIOD, axis=0)


def bfloat16(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    return (values.view(np.uint32) >> 16).astype("<u2").view(np.uint8)


def write_checkpoint(shape: Shape, folder: Path) -> None:
    """Writes a tensor at a time, which safetensors' own writer cannot."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": [f"{shape.family.capitalize()}ForCausalLM"],
        "model_type": shape.family,
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": POSITIONS,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_theta": 10_000.0, "rope_type": "default"},
        "tie_word_embeddings": shape.tied,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, _, size in shape.tensors():
        start, end = end, end + 2 * math.prod(size)
        header[name] = {"dtype": "BF16", "shape": size, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    blocks = bfloat16(random_blocks())
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for index, (name, _, size) in enumerate(shape.tensors()):
            file.write((bfloat16(np.ones(size, np.float32)) if "norm" in name else tiled(blocks, size, index)).data)


def write_gguf(shape: Shape, path: Path) -> None:
    import gguf  # Only the comparison with llama.cpp needs it installed.

    writer = gguf.GGUFWriter(path, shape.family)
    writer.add_block_count(shape.layers)
    writer.add_context_length(POSITIONS)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("none")
    q8 = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(random_blocks(), q8)
    for index, (_, name, size) in enumerate(shape.tensors()):
        if len(size) == 2:
            writer.add_tensor(name, tiled(blocks, size, index).reshape(size[0], -1), raw_dtype=q8)
        else:
            writer.add_tensor(name, np.full(size, 1 if "norm" in name else 0.01, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def cached(name: str, write: Callable[[Path], None]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "troupe" / f"shaped-{REVISION}" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(Path(scratch, name))
            # Another checkout may have finished the same one meanwhile.
            if not path.exists():
                Path(scratch, name).rename(path)
    return path


def checkpoint(name: str) -> Path:
    return cached(name, lambda folder: write_checkpoint(SHAPES[name], folder))


def q8_gguf(name: str) -> Path:
    return cached(f"{name}.gguf", lambda path: write_gguf(SHAPES[name], path))


def shallow_gguf(name: str) -> Path:
    """A few of the model's layers and little vocabulary, on which llama.cpp's settings can be tried quickly."""
    shape = SHAPES[name]
    layer = sum(math.prod(size) for _, _, size in shape.matrices())
    shallow = replace(shape, layers=max(2, 15_000_000 // layer), vocabulary=1024)
    return cached(f"{name}-shallow.gguf", lambda path: write_gguf(shallow, path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=list(SHAPES))
    parser.add_argument("--no-gguf", action="store_true", help="write only the checkpoints")
    args = parser.parse_args()
    for name in args.shapes:
        print(checkpoint(name), *([] if args.no_gguf else [q8_gguf(name), shallow_gguf(name)]), sep="\n")


if __name__ == "__main__":
    main()
