"""Train with TRL's GRPOTrainer and a rollout function on an environment server, and print one JSON line.

python benches/trl_turns.py benches/eight-turns.toml --address 127.0.0.1:50052 --tasks 0,1

Each task is a step of one group. As in TRL's own tool loop, a turn is one `generate` for all the live episodes, on
token ids that only grow, and the environment's tokens are masked out of the loss.
Needs requirements/peers.txt and python.txt.
"""

import argparse
import json
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue
from statistics import mean
from typing import Any

import grpc
import torch
from datasets import Dataset
from trl import GRPOTrainer
from troupe._wire import ENVIRONMENT_SERVICE
from troupe._wire import messages as pb

from trl_peer import Clock, Table, lora_config, summary, trl_config

# Stands for a reply, to find what the chat template writes after one.
MARK = "\0reply\0"


class Episode:
    """A stream to the server, and the tokens so far."""

    def __init__(self, channel: grpc.Channel, task: pb.Task, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.requests: SimpleQueue[pb.PlayRequest | None] = SimpleQueue()
        play = channel.stream_stream(
            f"/{ENVIRONMENT_SERVICE}/Play", pb.PlayRequest.SerializeToString, pb.Observation.FromString
        )
        self.observations: Iterator[pb.Observation] = play(iter(self.requests.get, None))
        self.reward, self.turns, self.done = 0.0, 0, False
        self.prompt_ids = self.encode(self.render(self.ask(pb.PlayRequest(task=task))))
        self.completion_ids: list[int] = []
        self.env_mask: list[int] = []

    def ask(self, request: pb.PlayRequest) -> list[Table]:
        self.requests.put(request)
        observation = next(self.observations)
        self.reward += sum(observation.rewards.values())
        self.done = observation.done
        if self.done:
            self.requests.put(None)
        return [{"role": message.role, "content": message.content} for message in observation.messages]

    def render(self, messages: list[Table]) -> str:
        return str(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def reply(self, ids: list[int], cut_off: bool, max_turns: int) -> None:
        self.turns += 1
        self.completion_ids += ids
        self.env_mask += [1] * len(ids)
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        messages = self.ask(pb.PlayRequest(reply=pb.Reply(text=text, cut_off=cut_off)))
        if not self.done and (cut_off or self.turns == max_turns):
            self.ask(pb.PlayRequest(finish=pb.Finish()))
        if not self.done:
            before = [{"role": "user", "content": ""}, {"role": "assistant", "content": MARK}]
            # The model has written the end of its turn itself.
            suffix = self.render(before + messages).partition(MARK)[2].removeprefix(self.tokenizer.eos_token)
            observed = self.encode(suffix)
            self.completion_ids += observed
            self.env_mask += [0] * len(observed)


def play_turn(live: list[Episode], trainer: GRPOTrainer, max_turns: int) -> None:
    contexts = {"input_ids": [episode.prompt_ids + episode.completion_ids for episode in live]}
    inputs = trainer.processing_class.pad(contexts, padding_side="left", return_tensors="pt")
    with torch.no_grad():
        output = trainer.model.generate(**inputs, generation_config=trainer.generation_config, use_cache=True)
    for episode, ids in zip(live, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
        end = next((index + 1 for index, token in enumerate(ids) if token in trainer.eos_token_ids), None)
        episode.reply(ids[:end], end is None, max_turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("--address", required=True, help="of the environment's server, as HOST:PORT")
    parser.add_argument("--tasks", required=True, help="seeds of its first scenario's tasks, with commas between them")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    run = tomllib.loads(args.run_file.read_text())
    tasks = args.tasks.split(",")
    channel = grpc.insecure_channel(args.address, options=[("grpc.enable_http_proxy", 0)])
    describe = channel.unary_unary(
        f"/{ENVIRONMENT_SERVICE}/Describe", pb.DescribeRequest.SerializeToString, pb.Description.FromString
    )
    scenario = describe(pb.DescribeRequest()).scenarios[0].name
    played: list[Table] = []

    def rollout(prompts: list[str], trainer: GRPOTrainer) -> Table:
        # TRL has already repeated each prompt for its group.
        starts = (pb.Task(scenario=scenario, split=pb.SPLIT_TRAIN, seed=int(seed)) for seed in prompts)
        episodes = [Episode(channel, task, trainer.processing_class) for task in starts]
        while live := [episode for episode in episodes if not episode.done]:
            play_turn(live, trainer, run["sampling"]["max_turns"])
        played.append(
            {
                "turns_mean": mean(episode.turns for episode in episodes),
                "prompt_tokens_mean": mean(len(episode.prompt_ids) for episode in episodes),
                "episode_tokens": sum(len(episode.prompt_ids) + len(episode.completion_ids) for episode in episodes),
            }
        )
        fields = ("prompt_ids", "completion_ids", "env_mask", "reward")
        # The sampler is the policy itself, so there are no log-probabilities to correct for.
        return {name: [getattr(episode, name) for episode in episodes] for name in fields} | {"logprobs": None}

    def environment(reward: list[float], **_: Any) -> list[float]:
        return reward

    clock = Clock()
    with channel, tempfile.TemporaryDirectory() as output_dir:
        config = trl_config(run, len(tasks), args.seed, output_dir, on_gpu=False)
        config.shuffle_dataset = False
        trainer = GRPOTrainer(
            model=run["model"]["name"],
            reward_funcs=environment,
            rollout_func=rollout,
            train_dataset=Dataset.from_dict({"prompt": tasks}),
            peft_config=lora_config(run),
            callbacks=[clock],
            args=config,
        )
        trainer.train()
    result = summary(trainer, clock)
    result["steps"] = [step | figures for step, figures in zip(result["steps"], played, strict=True)]
    print(json.dumps(result))


if __name__ == "__main__":
    main()
