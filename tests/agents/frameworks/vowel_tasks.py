"""A `verifiers` taskset of two turns. Its harness is its own, since the usual ones fetch packages as they start."""

import verifiers.v1 as vf
from openai import AsyncOpenAI

__all__ = ["TwoTurns", "Vowels"]


class VowelTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=1.0)
    async def vowels(self, trace: vf.Trace) -> float:
        return sum(map(trace.last_reply.count, "aeiou"))


class Vowels(vf.Taskset[VowelTask, vf.TasksetConfig]):
    def load(self):
        return [VowelTask(vf.TaskData(prompt=f"Row {row}"), self.config.task) for row in range(10)]


class TwoTurns(vf.Harness[vf.HarnessConfig]):
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data, **_):
        messages = []
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            for text in (data.prompt, "More"):
                messages.append({"role": "user", "content": text})
                reply = await client.chat.completions.create(model=ctx.model, messages=messages)
                messages.append(reply.choices[0].message)
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
