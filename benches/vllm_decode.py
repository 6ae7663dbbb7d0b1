"""Time vLLM on the work of the `gpu` benchmark's decode, and print one JSON line.

Groups of 8 share a prompt, every linear layer has an unmerged adapter of rank 16, and each token's log-probability is
returned. A step is the time of whole replies, less that of their first tokens, over the tokens between.

    python benches/vllm_decode.py MODEL_DIR qwen2.5-1.5b
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from runs import fail, positive
from shaped import SHAPES, Shape

RANK, GROUP = 16, 8


def write_adapter(shape: Shape, folder: Path) -> None:
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{side}.weight": 0.01 * torch.randn(size)
        for layer in range(shape.layers)
        for name, _, (outputs, inputs) in shape.matrices()
        for side, size in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [name.split(".")[1] for name, _, _ in shape.matrices()]
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 32, "target_modules": targets}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("shape", choices=list(SHAPES))
    for name, default in (("sequences", 64), ("prompt", 96), ("tokens", 256), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    llm = LLM(
        str(args.model),
        dtype="bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float16",
        max_model_len=args.prompt + args.tokens + 8,
        max_num_seqs=args.sequences,
        gpu_memory_utilization=0.85,
        enable_lora=True,
        max_lora_rank=RANK,
    )

    def seconds(tokens: int, adapter: LoRARequest) -> float:
        ids = torch.randint(3, shape.vocabulary, (args.sequences // GROUP, args.prompt)).tolist()
        sampling = SamplingParams(n=GROUP, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False)
        started = time.perf_counter()
        done = llm.generate([{"prompt_token_ids": row} for row in ids], sampling, lora_request=adapter, use_tqdm=False)
        elapsed = time.perf_counter() - started
        if sum(len(reply.token_ids) for group in done for reply in group.outputs) != args.sequences * tokens:
            fail("vLLM wrote another number of tokens than it was asked for")
        return elapsed

    with tempfile.TemporaryDirectory() as folder:
        write_adapter(shape, Path(folder))
        adapter = LoRARequest("adapter", 1, folder)
        seconds(args.tokens + 1, adapter)
        steps = [(seconds(args.tokens + 1, adapter) - seconds(1, adapter)) / args.tokens for _ in range(args.rounds)]
    print(json.dumps({"step_seconds": steps}))


if __name__ == "__main__":
    main()
