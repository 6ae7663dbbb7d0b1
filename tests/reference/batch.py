"""The fixed batch. Its shape is scripted, so that any model gives every awkward case; its ids are sampled."""

import random
from dataclasses import dataclass

import torch
from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from policy import logits

TEMPERATURE = 0.7
MAX_NEW_TOKENS = 12
REWARD_WEIGHTS = {"a": 1.0, "b": 0.5}

SYSTEM_PROMPT = "Answer the user."
OBSERVATION = "\n<|im_start|>user\nAnd then?<|im_end|>\n<|im_start|>assistant\n"


@dataclass(frozen=True)
class Plan:
    """The shape of an episode."""

    lengths: tuple[int, ...]
    """The ids in each reply, with its end token. A reply of `MAX_NEW_TOKENS` has none: it is cut off."""
    rewards: dict[str, float]
    shared: int = 0
    """How many ids the first reply takes from that of the episode before."""


PLANS = {
    "Name a colour.": [
        Plan((7,), {"a": 1.0, "b": 0.5}),
        Plan((MAX_NEW_TOKENS,), {"a": 0.0, "b": 0.25}, shared=3),
        Plan((4, 6), {"a": 1.0, "b": 1.0}),
        Plan((2,), {"a": 0.25}),
    ],
    "Count the stones on the shore.": [
        Plan((9,), {"a": 2.0, "b": 0.0}),
        Plan((9,), {"a": -0.5, "b": 1.0}, shared=8),
        Plan((5,), {}),
        Plan((MAX_NEW_TOKENS,), {"a": 1.0, "b": 0.75}),
    ],
    "Say hello.": [Plan(lengths, {"a": 1.0, "b": 0.5}) for lengths in [(1,), (MAX_NEW_TOKENS,), (3, 5), (6,)]],
}


@dataclass
class Turn:
    start: int
    log_probs: list[float]
    """The sampler's, for each id of the reply."""


@dataclass
class Episode:
    ids: list[int]
    turns: list[Turn]
    rewards: dict[str, float]
    cut_off: bool
    log_probs: list[float]
    """The policy's, for the ids of every reply."""
    old_log_probs: list[float]

    def reply_positions(self) -> list[int]:
        return [turn.start + offset for turn in self.turns for offset in range(len(turn.log_probs))]


class Drift:
    """Stands for a nearby policy: it adds seeded noise, the same wherever an id has the same context."""

    def __init__(self, seed: int, deviation: float) -> None:
        self.random, self.deviation = random.Random(seed), deviation
        self.noise: dict[tuple[int, ...], float] = {}

    def apply(self, ids: list[int], span: range, log_probs: list[float]) -> list[float]:
        noise = [self.noise.setdefault(tuple(ids[: i + 1]), self.random.gauss(0, self.deviation)) for i in span]
        return list((torch.tensor(log_probs) + torch.tensor(noise)).clamp(max=0).tolist())


class Player:
    """Plays episodes to their plans."""

    def __init__(self, model: PeftModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.generator = torch.Generator().manual_seed(0)
        self.sampler, self.old_policy = Drift(seed=1, deviation=0.6), Drift(seed=5, deviation=0.35)

    def group(self, question: str, plans: list[Plan]) -> list[Episode]:
        messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        episodes: list[Episode] = []
        for plan in plans:
            ids = episodes[-1].ids[: len(prompt) + plan.shared] if episodes else list(prompt)
            episodes.append(self.episode(ids, len(prompt), plan))
        return episodes

    def episode(self, ids: list[int], start: int, plan: Plan) -> Episode:
        spans: list[range] = []
        for length in plan.lengths:
            if spans:
                ids += self.tokenizer.encode(OBSERVATION, add_special_tokens=False)
                start = len(ids)
            closing = [self.tokenizer.eos_token_id] if length < MAX_NEW_TOKENS else []
            ids += self.sample(ids, start + length - len(closing) - len(ids)) + closing
            spans.append(range(start, len(ids)))

        table = torch.log_softmax(logits(self.model, ids) / TEMPERATURE, dim=-1)
        episode = Episode(ids, [], plan.rewards, plan.lengths[-1] == MAX_NEW_TOKENS, [], [])
        for span in spans:
            log_probs = [table[i - 1, ids[i]].item() for i in span]
            episode.turns.append(Turn(span.start, self.sampler.apply(ids, span, log_probs)))
            episode.log_probs += log_probs
            episode.old_log_probs += self.old_policy.apply(ids, span, log_probs)
        return episode

    def sample(self, context: list[int], count: int) -> list[int]:
        """Draws from the whole vocabulary but the end token, which the plan places."""
        drawn: list[int] = []
        cache = None
        for _ in range(count):
            with torch.no_grad():
                output = self.model(torch.tensor([drawn[-1:] or context]), cache=cache, use_cache=True)
            cache, scores = output.cache, output.logits[0, -1] / TEMPERATURE
            scores[self.tokenizer.eos_token_id] = -torch.inf
            drawn.append(torch.multinomial(scores.softmax(dim=-1), 1, generator=self.generator).item())
        return drawn


def sample_batch(model: PeftModel, tokenizer: PreTrainedTokenizerBase) -> list[list[Episode]]:
    player = Player(model, tokenizer)
    return [player.group(question, plans) for question, plans in PLANS.items()]
