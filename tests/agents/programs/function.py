import asyncio

import troupe
from openai import AsyncOpenAI

client = AsyncOpenAI(api_key="unused")


async def agent(row, endpoint):
    own = client.with_options(base_url=endpoint.openai_base_url, api_key=endpoint.api_key)
    reply = await own.chat.completions.create(model="any", messages=[{"role": "user", "content": row["question"]}])
    return reply.choices[0].message.content


async def sound(row, endpoint):
    return {"vowels": sum(map((await agent(row, endpoint)).count, "aeiou")), "absent": None}


async def frail(row, endpoint):
    length = len((await agent(row, endpoint)).encode())
    if length % 4 == 0:
        raise ValueError("I cannot parse that")
    await asyncio.sleep(600 * (length % 4 == 1))
    return 1


env = troupe.from_agent(sound, train_dataset="rows.jsonl", max_episodes=3)
dying = troupe.from_agent(frail, train_dataset="rows.jsonl", crash_reward=-5)
