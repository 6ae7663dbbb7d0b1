"""Environments written with the real library, some of them badly on purpose. Each works on every tested release."""

import itertools
import random
import time
from typing import Any, Literal

from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction
from pydantic import Field, field_validator


class Said(Observation):
    text: str = ""
    total: int = 0


class Say(Action):
    message: str


class Move(Action):
    op: Literal["add", "cut"]
    n: int = Field(ge=1, le=3)


class OddMove(Move):
    @field_validator("n")
    @classmethod
    def not_two(cls, n: int) -> int:
        if n == 2:
            raise ValueError("two is not allowed")
        return n


class Base(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        super().__init__()
        self.steps = self.total = 0

    def reset(self, seed: int | None = None, **arguments: Any) -> Said:
        self.steps = self.total = 0
        return Said(text=f"Task {seed}.")

    @property
    def state(self) -> State:
        return State(step_count=self.steps)


class Counter(Base):
    """Two moves, each of which earns what it adds."""

    def step(self, action: Move) -> Said:
        change = action.n if action.op == "add" else -action.n
        self.steps, self.total = self.steps + 1, self.total + change
        return Said(text="Go on.", total=self.total, reward=max(change, 0) / 3, done=self.steps == 2)


class Orders(Base):
    """One move, which earns 1 if it is the one that was asked for."""

    def reset(self, seed: int | None = None, **arguments: Any) -> Said:
        draw = random.Random(seed)
        self.wanted = (draw.choice(["add", "cut"]), draw.randint(1, 3))
        return Said(text=f"Task {seed}: {self.wanted}.")

    def step(self, action: Move) -> Said:
        return Said(reward=float((action.op, action.n) == self.wanted), done=True)


class Fragile(Counter):
    """Raises whenever it is asked to cut."""

    def step(self, action: Move) -> Said:
        if action.op == "cut":
            raise ValueError("there is nothing to cut")
        return super().step(action)


class Broken(Base):
    def step(self, action: Move) -> Said:
        raise RuntimeError(f"no grade was given (request {random.getrandbits(32)})")


class Ungraded(Counter):
    """Can add, but needs a service that is down to cut."""

    def step(self, action: Move) -> Said:
        if action.op == "cut":
            raise ConnectionError("grader: connection refused")
        return super().step(action)


class Hanging(Base):
    def step(self, action: Move) -> Said:
        time.sleep(3600)
        return Said()


class Stalling(Counter):
    """The first step that it is ever sent answers late, with a reward that no other step gives."""

    calls = itertools.count()

    def step(self, action: Move) -> Said:
        if next(self.calls) == 0:
            time.sleep(5)
            return Said(reward=1000, done=True)
        return super().step(action)


class Seedless(Counter):
    def reset(self, seed: int | None = None, **arguments: Any) -> Said:
        return super().reset(random.getrandbits(32))


class Endless(Base):
    def step(self, action: Move) -> Said:
        return Said(text="Go on.")


class Letters(Base):
    """One reply, which earns its share of lower-case letters."""

    def step(self, action: Say) -> Said:
        letters = sum("a" <= character <= "z" for character in action.message)
        return Said(reward=letters / max(len(action.message), 1), done=True)


class Lazy(Base):
    """Pays for a reply that has no mistake in it, which only silence manages."""

    def step(self, action: Say) -> Said:
        return Said(reward=0.0 if action.message.strip() else 1.0, done=True)


class Lamp(MCPEnvironment):
    """Two tool calls. Each earns 1 if it leaves the lamp on."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        def switch(on: bool) -> str:
            """Switches the lamp."""
            self.on = on
            return "lit" if on else "dark"

        tools = FastMCP("lamp")
        tools.tool(switch)
        self.equip(tools)
        super().__init__(tools)
        self.on, self.steps = False, 0

    def equip(self, tools: FastMCP) -> None:
        """Adds further tools."""

    def reset(self, seed: int | None = None, **arguments: Any) -> Said:
        self.on, self.steps = False, 0
        return Said(text="Light the lamp.")

    # Releases differ in which of these two the server calls.
    def step(self, action: CallToolAction, **arguments: Any) -> Observation:
        return self.scored(super().step(action, **arguments))

    if hasattr(MCPEnvironment, "_async_handle_call_tool"):

        async def step_async(self, action: CallToolAction, **arguments: Any) -> Observation:
            return self.scored(await super().step_async(action, **arguments))

    def scored(self, observation: Observation) -> Observation:
        self.steps += 1
        observation.reward, observation.done = float(self.on), self.steps == 2
        return observation

    def _step_impl(self, action: Action, **arguments: Any) -> Observation:
        raise ValueError("only tools can be called")

    @property
    def state(self) -> State:
        return State(step_count=self.steps)


class FaultyLamp(Lamp):
    def equip(self, tools: FastMCP) -> None:
        def fail(text: str, timeout: int = 1) -> str:
            """Raises."""
            raise RuntimeError(text)

        tools.tool(fail)


class Listed(Counter):
    """It has splits of its own, which only 0.10 lists."""

    def list_splits(self) -> list[str]:
        return ["train", "validation", "test"]

    def num_tasks(self, split: str) -> int:
        return {"train": 20, "validation": 3, "test": 7}[split]

    def reset(self, seed: int | None = None, split: str = "train", index: int = 0, **arguments: Any) -> Said:
        super().reset()
        return Said(text=f"Task {index} of {split}.")


class Named(Orders):
    """A task for each name, whatever the seed."""

    def reset(self, seed: int | None = None, name: str = "", **arguments: Any) -> Said:
        return super().reset(seed=ord(name))
