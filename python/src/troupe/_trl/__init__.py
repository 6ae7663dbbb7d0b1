"""Environments from what TRL's `GRPOTrainer` takes: a dataset, reward functions, tools and an environment factory."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._code import code_version
from .._environment import Environment
from .._errors import InputError, log
from .._identity import task_key
from .._tools import Tool
from . import rewards, tasks
from .episode import Setup, TrlEpisode
from .group import score_group
from .instances import Pool
from .kept import Kept
from .rewards import Functions, MainThread, RewardFunction
from .sources import Data, Reading

Factory = Callable[[], Any]


def from_trl(
    *,
    train_dataset: Data | None = None,
    eval_dataset: Data | Mapping[str, Data] | None = None,
    reward_funcs: RewardFunction | Sequence[RewardFunction] | None = None,
    reward_weights: Sequence[float] | None = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    environment_factory: Factory | Mapping[str, Factory] | None = None,
    max_tool_calling_iterations: int | None = None,
    eval_fraction: float = 0.2,
    subset: str | None = None,
    split: str | None = None,
    eval_split: str | None = None,
    revision: str | None = None,
    prompt_field: str = "prompt",
    prompt_template: str | Sequence[Mapping[str, str]] | None = None,
    encoding: str = "utf-8",
    tokenizer: Any = None,
    trainer_state: object | None = None,
    fatal_errors: Sequence[type[Exception]] = (),
    main_thread: MainThread = "rewards",
    name: str = "trl",
    max_episodes: int | None = None,
    version: str | None = None,
) -> Environment:
    """An environment that plays and scores as TRL does. The first seven arguments are TRL's own.

    Args:
        train_dataset: A `datasets.Dataset`, a list of dicts, a file, a glob, or a dataset's folder or name on the Hub.
        eval_dataset: Held-out rows, or several sets of them by name. Training rows that are among them are left out.
        reward_funcs: Each is called on a batch of one group.
        reward_weights: One for each function.
        tools: Functions that the model may call.
        environment_factory: A class whose public methods are tools, or several by the `environment` column.
        max_tool_calling_iterations: How many replies' calls are run.
        eval_fraction: The share of `train_dataset` to hold out when there is no `eval_dataset`.
        subset: Which subset of a `train_dataset` that is given by its name.
        split: Which of its splits. By default, "train".
        eval_split: Its held-out split, or that of `eval_dataset`. For that the default is "test", or the only one.
        revision: Its branch, tag or commit.
        prompt_field: The field with the prompt, such as "extra_info.question".
        prompt_template: Text or messages in which `{field}` stands for a row's field, in place of `prompt_field`.
        encoding: That of a file which has no byte-order mark.
        tokenizer: One from transformers, to make `completion_ids` from the text. Without it, using them is an error.
        trainer_state: Passed to reward functions as it is. Without it, using that argument is an error.
        fatal_errors: Exceptions of tools that are never the model's fault, and so are never shown to it or scored.
        main_thread: The synchronous code that runs one call at a time on the main thread, as all of it does in TRL:
            "rewards" for the reward functions, "all" for tools and environments too, or "none".
        name: For logs.
        max_episodes: How many episodes may be open at once. The others wait.
        version: Stands for the code in the fingerprint. By default, a hash of the modules that all the above use.

    Raises:
        InputError: A row or an argument is wrong.
    """
    if max_tool_calling_iterations is not None and max_tool_calling_iterations < 0:
        raise InputError("max_tool_calling_iterations cannot be negative")
    functions = rewards.listed(reward_funcs)
    scoring = Functions(
        functions, reward_weights, tokenizer=tokenizer, main_thread=main_thread, trainer_state=trainer_state
    )
    factories: dict[str | None, Factory] = {}
    if isinstance(environment_factory, Mapping):
        factories.update(environment_factory.items())
    elif environment_factory is not None:
        factories[None] = environment_factory

    reading = Reading(subset, split, eval_split, revision, prompt_field, prompt_template, encoding)
    scenarios = tasks.scenarios(
        train_dataset, eval_dataset, eval_fraction, list(factories), reading, has_tools=bool(tools)
    )
    standalone = list(tools or ())
    schemas = [Tool.from_function(function) for function in standalone]
    pools = {key: Pool(it, schemas, on_main_thread=main_thread == "all") for key, it in factories.items()}
    kinds = list(dict.fromkeys(pool.kind for pool in pools.values() if pool.has_reward))
    names = rewards.distinct([*scoring.names, *(kind.__name__ for kind in kinds)])
    if not names:
        raise InputError("nothing gives a reward; pass reward_funcs, or an environment_factory that has `get_reward`")
    readers = scoring.readers if factories else []
    for reader in readers if max_episodes else ():
        log.warning("under max_episodes no instance can wait for its group, so `%s` scores each episode alone", reader)
    setup = Setup(
        rewards=scoring,
        functions={schema.name: function for schema, function in zip(schemas, standalone, strict=True)},
        tools=schemas,
        pools=pools,
        own_rewards=dict(zip(kinds, names[len(functions) :], strict=True)),
        max_rounds=max_tool_calling_iterations,
        fatal_errors=tuple(fatal_errors),
        main_thread=main_thread,
        guesses=tasks.Guesses(scenarios),
        task_key=task_key if factories else tasks.asked,
        kept=Kept() if readers and max_episodes is None else None,
    )
    opaque = version is None
    if version is None:
        settings = [[float(it) for it in scoring.weights], max_tool_calling_iterations]
        version = code_version(
            [*functions, *standalone, *factories.values(), *(it.kind for it in pools.values())], settings
        )
    episode = functools.partial(TrlEpisode, setup)
    environment = Environment(
        episode, scenarios=scenarios, rewards=names, name=name, max_episodes=max_episodes, version=version
    )
    environment.opaque = opaque
    environment.scorer = functools.partial(score_group, setup) if functions else None
    return environment
