"""Writes the conversations that full.toml starts from: made-up boards, each worked through by one plain rule.

A small model does not learn to name the row of a table's lowest figure, since the name comes before the figure. It does
learn to copy each figure with its name after it, to write the lowest again, and to copy what followed that.
"""

import json
import random
from pathlib import Path
from typing import NamedTuple

INSTRUCTIONS = (
    "Book each job where and when power is cleanest. A job must start by its deadline and needs free GPUs for its "
    'whole run. Reply in JSON, naming every job: {"JOB":{"region":"REGION","start":HOUR}}, or {"JOB":"defer"} to '
    "decide an hour later."
)
REGIONS = ["Oregon", "Texas", "Ireland", "Spain", "India", "Japan"]
JOBS = ["backup", "render", "index", "train", "encode", "build", "audit"]
JOBS += ["crawl", "export", "scan", "merge", "report", "tune", "search"]
LESSONS = 1700
# Jobs arrive at 0 and 6.
HOURS = [0, 0, 0, 1, 1, 2, 3, 4, 5, 6, 6, 6, 7, 7, 8, 9, 10, 11, 12]
# Real boards show four or five hours. Shorter ones teach the same in half the tokens.
COLUMNS = [1, 1, 1, 1, 2, 4, 5, 5]


class Job(NamedTuple):
    name: str
    gpus: int
    hours: int
    deadline: int


class Slot(NamedTuple):
    carbon: int
    free: int


Forecast = dict[str, list[Slot]]


def answer(now: int, forecast: Forecast, jobs: list[Job]) -> str:
    """The first job, and any that cannot wait, each start now in the cleanest region that is left and has room."""
    slots = {region: row[0] for region, row in forecast.items()}
    line = {region: f"{slot.carbon}/{slot.free} {region}" for region, slot in slots.items()}
    left, working = sorted(slots, key=slots.__getitem__), list(line.values())
    orders: dict[str, object] = {}
    for job in jobs:
        if job is jobs[0] or job.deadline == now:
            region = next((region for region in left if slots[region].free >= job.gpus), left[0])
            left.remove(region)
            orders[job.name], choice = {"region": region, "start": now}, line[region]
        else:
            orders[job.name] = choice = "defer"
        working.append(f"{job.name} needs {job.gpus} by {job.deadline}: {choice}")
    return "\n".join([*working, json.dumps(orders, separators=(",", ":"))])


def board(now: int, forecast: Forecast, jobs: list[Job]) -> str:
    """In the environment's own words."""
    shown = len(next(iter(forecast.values())))
    return "\n".join(
        [
            f"Hour {now}. Starts up to {now + 3} can be booked.",
            f"gCO2 per kWh/free GPUs at hours {', '.join(str(now + ahead) for ahead in range(shown))}:",
            *(f"{name} {', '.join(f'{slot.carbon}/{slot.free}' for slot in row)}" for name, row in forecast.items()),
            "Jobs:",
            *(f"{job.name}: {job.gpus} GPU for {job.hours}h, start by {job.deadline}" for job in jobs),
        ]
    )


def row(hours: int, rng: random.Random) -> list[Slot]:
    """Neighbouring hours are alike, and an earlier booking may hold GPUs in the first."""
    level, free = rng.uniform(100, 520), rng.randint(2, 6)
    held = rng.randint(1, free) if rng.random() < 0.15 else 0
    return [Slot(int(level * rng.uniform(0.7, 1.2)), free - held * (ahead == 0)) for ahead in range(hours)]


def lesson(rng: random.Random) -> str:
    now, columns = rng.choice(HOURS), rng.choice(COLUMNS)
    forecast = {region: row(columns, rng) for region in rng.sample(REGIONS, 4)}
    jobs = [
        Job(name, rng.randint(1, 4), rng.randint(1, 2), now + (0 if rng.random() < 0.3 else rng.randint(1, 8)))
        for name in rng.sample(JOBS, rng.choice([1, 1, 2, 2, 3, 3, 4]))
    ]
    refused = rng.choice(JOBS)
    notes = [
        f"Refused {jobs[0].name}: too few free GPUs.\n",
        f"Refused {refused}: too few free GPUs.\nMissed {refused}.\n",
    ]
    note = rng.choice(notes) if now and rng.random() < 0.2 else ""
    prompt = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": note + board(now, forecast, jobs)},
    ]
    return json.dumps({"messages": [*prompt, {"role": "assistant", "content": answer(now, forecast, jobs)}]})


def main() -> None:
    rng = random.Random(0)
    Path(__file__).with_name("lessons.jsonl").write_text("".join(f"{lesson(rng)}\n" for _ in range(LESSONS)))


if __name__ == "__main__":
    main()
