"""Trains on a `verifiers` environment. Name another in `taskset.id`."""

import os

import troupe
import verifiers.v1 as vf

# By default it plays in Prime's sandboxes, on Prime's inference. Only its own commands upload results.
config = {"taskset": {"id": "vowel_tasks"}, "agent": {"runtime": {"type": "subprocess"}}}
tasks = list(vf.load_environment(vf.resolve_env_config(config)).taskset)


async def agent(row, endpoint):
    # It reads a key only from a variable, and episodes share the process.
    variable = f"KEY_{id(endpoint)}"
    os.environ[variable] = endpoint.api_key
    client = vf.EvalClientConfig(base_url=endpoint.openai_base_url, api_key_var=variable)
    environment = vf.load_environment(vf.resolve_env_config(config))
    try:
        async with environment.serving():
            episode = await environment.run_episode(
                tasks[row["task"]], vf.ModelContext("trained", client, vf.Sampling())
            )
    finally:
        del os.environ[variable]
    # It keeps its errors, and would score the episode 0.
    if errors := [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]:
        raise RuntimeError(errors)
    return sum(trace.reward for trace in episode.traces)


env = troupe.from_agent(agent, train_dataset=[{"task": place} for place in range(len(tasks))])
