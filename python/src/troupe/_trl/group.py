"""Scores a group of a `from_trl` environment, wherever its episodes were played."""

import asyncio
import copy
import json
from collections.abc import Sequence

from .._environment import Task
from .._group import Finished
from .._seats import notice
from .._secrets import hide_known
from .._turns import Message, Observation, encodable, read_messages
from .episode import Setup, TrlEpisode, prompt_of
from .samples import Sample

# Of a message. A transcript has at least this much of each.
_COMPARED = 10_000


async def score_group(setup: Setup, task: Task, group: Sequence[Finished]) -> list[Observation]:
    """Each episode's rewards and metrics."""
    if setup.kept is None:
        return await setup.rewards.score([_sample(setup, task, it) for it in group])
    claimed = [setup.kept.claim(it.memo.decode()) for it in group]
    episodes, is_sound = [it or TrlEpisode(setup) for it in claimed], False
    absent = [(episode, played) for episode, played, own in zip(episodes, group, claimed, strict=True) if not own]
    try:
        for outcome in await asyncio.gather(*(_replay(task, *it) for it in absent), return_exceptions=True):
            if outcome is not None:
                raise outcome
        scores = await setup.rewards.score([it.sample() for it in episodes])
        # As in TRL, `get_reward` comes after the functions.
        own = [await it.own_reward() for it in episodes]
        is_sound = True
    finally:
        await asyncio.shield(asyncio.gather(*(it.release(sound=is_sound) for it in episodes)))
    return [
        Observation(rewards={**it.rewards, **more}, metrics=it.metrics) for it, more in zip(scores, own, strict=True)
    ]


def _sample(setup: Setup, task: Task, played: Finished) -> Sample:
    memo, pool = json.loads(played.memo), setup.pool(task.item)
    results = iter(memo["results"])
    turns = [(reply, [{**it, **next(results)} for it in answers]) for reply, answers in played.turns]
    has_tools = bool(pool.tools if pool else setup.tools)
    return Sample(task.item, prompt_of(task.item, memo["addition"]), turns, has_tools, pool, memo["alone"])


async def _replay(task: Task, episode: TrlEpisode, played: Finished) -> None:
    """Brings an instance of this server's to where `played` left its own."""

    def texts(messages: object) -> list[str]:
        return [encodable(hide_known(it["content"]))[:_COMPARED] for it in read_messages(messages)]

    def require(answer: Observation, expected: Sequence[Message]) -> None:
        if texts(answer.messages) != texts(expected):
            raise RuntimeError(
                "a reward function reads `environments`, so an episode whose instance is not on this server was played "
                "again, and it went differently. Seed `reset` from the row, or give the reward in `get_reward`"
            )

    require(await episode.start(copy.deepcopy(task)), played.prompt)
    for reply, answers in played.turns:
        await notice()
        require(await episode.step(reply), answers)
