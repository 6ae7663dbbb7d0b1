"""Scores a finished run's export under transformers, as people will serve it: greedy, and with no reply form.

It plays the tasks of the run's last evaluation against an env-server, and prints the two scores with their paired gap.
Each turn's prompt is the export's own template over the whole history, as a chat server would make it.
"""

import argparse
import json
import queue
import re
import statistics
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import grpc
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from troupe._wire import messages as pb

from runs import Record, execute, fail, listening, read_records


class Replier:
    """Greedy decoding. A draft only saves passes: each of its tokens is kept only if it is the likeliest."""

    def __init__(self, folder: Path, room: int) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        self.model: Any = AutoModelForCausalLM.from_pretrained(folder)
        self.room, self.stops = room, self.model.generation_config.eos_token_id
        self.cache: Any = DynamicCache()
        self.cached: list[int] = []

    def reply(self, messages: list[Record], tools: list[Record], draft: str) -> tuple[str, bool]:
        """The reply's text, and whether it was cut off."""
        prompt = self.tokenizer.apply_chat_template(messages, tools=tools or None, add_generation_prompt=True)
        ids, guesses = list(prompt["input_ids"]), self.tokenizer.encode(draft, add_special_tokens=False)
        start = len(ids)
        while True:
            same = [ours == theirs for ours, theirs in zip(ids[:-1], self.cached, strict=False)]
            kept = [*same, False].index(False)
            if kept < len(self.cached):
                self.cache.crop(kept - len(self.cached))
            self.cached = ids + guesses
            new = torch.tensor([self.cached[kept:]])
            logits = self.model(new, past_key_values=self.cache, logits_to_keep=len(guesses) + 1).logits
            for token, guess in zip(logits[0].argmax(-1).tolist(), [*guesses, None], strict=True):
                if token in self.stops:
                    return self.tokenizer.decode(ids[start:]), False
                ids.append(token)
                if len(ids) - start == self.room:
                    return self.tokenizer.decode(ids[start:]), True
                if token != guess:
                    break
            guesses = []


def to_wire(text: str, cut_off: bool, has_tools: bool) -> Any:
    """Calls are read as vLLM's Hermes parser reads them, and nothing else is forgiven."""
    try:
        calls = [json.loads(call) for call in re.findall(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL) if has_tools]
        parsed = [pb.ToolCall(name=call["name"], arguments=json.dumps(call["arguments"])) for call in calls]
    except (ValueError, KeyError, TypeError):
        return pb.Reply(text=text, cut_off=cut_off, tool_call_error="That call cannot be read.")
    return pb.Reply(text=text, cut_off=cut_off, tool_calls=parsed)


def play(channel: grpc.Channel, replier: Replier, stored: Record, settings: Record) -> float:
    """The reward on the task of a `stored` episode, whose replies are the drafts."""
    requests = queue.SimpleQueue[Any]()
    requests.put(pb.PlayRequest(task=pb.Task(split=pb.SPLIT_EVAL, **stored["task"])))
    call = channel.stream_stream(
        "/troupe.v1.Environment/Play", pb.PlayRequest.SerializeToString, pb.Observation.FromString
    )
    observations = call(iter(requests.get, None))
    observation, reward, drafts = next(observations), 0.0, (turn["reply"] for turn in stored["turns"])
    tools = [
        {
            "type": "function",
            "function": {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters)},
        }
        for tool in observation.tools
    ]
    messages, cut_off = list[Record](), False
    for turn in range(settings["max_turns"] + 1):
        if observation.done:
            break
        if cut_off or turn == settings["max_turns"]:
            requests.put(pb.PlayRequest(finish=pb.Finish()))
        else:
            if settings["history"] == "none":
                messages = [message for message in messages if message["role"] == "system"]
            messages += [{"role": message.role, "content": message.content} for message in observation.messages]
            text, cut_off = replier.reply(messages, tools, next(drafts, ""))
            messages.append({"role": "assistant", "content": text})
            requests.put(pb.PlayRequest(reply=to_wire(text, cut_off, bool(tools))))
        observation = next(observations)
        reward += sum(observation.rewards.values())
    requests.put(None)
    return reward


def estimate(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f} ± {1.98 * statistics.stdev(values) / len(values) ** 0.5:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the directory of a run on a built-in environment")
    parser.add_argument("--bin", type=Path, default=Path("target/release"))
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    run_file = arguments.run / "run.toml"
    run = tomllib.loads(run_file.read_text())
    settings = run["sampling"]
    own = {name: value for name, value in run["eval"].items() if name not in ("every", "tasks")}
    is_plain = own == {"temperature": 0} and not run["env"]["reward_weights"]
    if not (is_plain and settings["history"] in ("all", "none")):
        fail("the run must have all of its history or none, no reward weights, and no sampling settings in [eval]")
    episodes = read_records(max(arguments.run.glob("episodes/eval-*.jsonl")))
    with (
        tempfile.TemporaryDirectory() as folder,
        listening([arguments.bin / "env-server", "--config", run_file]) as address,
    ):
        execute([arguments.bin / "learner", "export", arguments.run, "--merged", folder])
        replier, channel = Replier(Path(folder), settings["max_new_tokens"]), grpc.insecure_channel(address)
        served = [play(channel, replier, episode, settings) for episode in episodes]
    trained = [episode["reward"] for episode in episodes]
    gaps = [ours - theirs for ours, theirs in zip(served, trained, strict=True)]
    print(f"{len(gaps)} tasks. In the run: {estimate(trained)}. Served in {replier.model.dtype}: {estimate(served)}.")
    print(f"The gap is {estimate(gaps)}, and {sum(abs(gap) > 1e-9 for gap in gaps)} tasks differ.")


if __name__ == "__main__":
    main()
