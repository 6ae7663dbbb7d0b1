"""Times a warm start beside TRL's SFTTrainer, on the same conversations, adapter, batches and cores.

TRL's first step is left out, and it gets float32 and no activation checkpointing, which are its fastest on a CPU.
The system prompt is a list of made-up departments, and each row routes one request.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

TOPICS = ["refunds", "parcels", "invoices", "passwords", "warranties", "gift cards", "outages", "returns"]
RUN = """
device = "cpu"
model.name = "{model}"
train.steps = 0
warm_start = {{ data = "rows.jsonl", batch_size = {batch} }}
"""


def conversations(count: int, departments: int) -> list[dict[str, Any]]:
    draw = random.Random(0)
    duties = [draw.sample(TOPICS, 2) for _ in range(departments)]
    system = "Route the request.\n" + "".join(
        f"Desk {n} deals with {a} and with {b}.\n" for n, (a, b) in enumerate(duties)
    )
    rows = []
    for _ in range(count):
        topic, order = draw.choice(TOPICS), draw.randrange(10**6)
        asked = f"Order {order}: I have written twice about {topic}, and nobody has answered. Who can help me?"
        reply = f"I am sorry for the wait. Your question on {topic} is now with desk {draw.randrange(departments)}."
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": asked}]
        rows.append({"prompt": prompt, "completion": [{"role": "assistant", "content": reply}]})
    return rows


def trl_step(rows: list[dict[str, Any]], model: str, batch: int, folder: str) -> tuple[float, float]:
    """The seconds of a step, and the tokens of a conversation."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    ends: list[float] = []
    clock = type("Clock", (TrainerCallback,), {"on_step_end": lambda *_, **__: ends.append(time.perf_counter())})
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    fast = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "model_init_kwargs": {"dtype": "float32"}}
    config = SFTConfig(folder, per_device_train_batch_size=batch, num_train_epochs=1, **quiet, **fast)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), peft_config=lora, callbacks=[clock()])
    trainer.train()
    return (ends[-1] - ends[0]) / (len(ends) - 1), statistics.mean(map(len, trainer.train_dataset["input_ids"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learner", default="target/release/learner")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--departments", type=int, default=20, help="the length of the system prompt")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rows = conversations(arguments.batch * arguments.steps, arguments.departments)
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            Path(folder, "run.toml").write_text(RUN.format(model=arguments.model, batch=arguments.batch))
            command = [arguments.learner, f"--config={folder}/run.toml", f"--out={folder}/out"]
            subprocess.run(command, check=True, capture_output=True)
            ours = json.loads(Path(folder, "out/warm_start.json").read_text())["seconds"] / arguments.steps
            theirs, tokens = trl_step(rows, arguments.model, arguments.batch, folder)
        print(
            f"{tokens:.0f} tokens each: Troupe {ours:.2f} s, TRL {theirs:.2f} s, ratio {theirs / ours:.2f}",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main()
