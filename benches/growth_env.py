"""An environment whose episodes last exactly as many turns as their scenario's name says, whatever the replies."""

import random

import troupe

COLOURS = ["red", "green", "blue", "white"]
TURNS = (8, 80)


class Lamps(troupe.Episode):
    def start(self, task: troupe.Task) -> troupe.Observation:
        self.chance, self.turns_left = task.rng(), int(task.scenario)
        return self.ask({})

    def step(self, reply: troupe.Reply) -> troupe.Observation:
        # Each episode goes its own way, or the group would share every token, and the work would be miscounted.
        self.chance, self.turns_left = random.Random(), self.turns_left - 1
        rewards = {"right": float(reply.text == self.colour)}
        return self.ask(rewards) if self.turns_left else troupe.Observation(done=True, rewards=rewards)

    def ask(self, rewards: dict[str, float]) -> troupe.Observation:
        self.colour = self.chance.choice(COLOURS)
        return troupe.Observation(
            f"The lamp is {self.colour}. Its colour?", rewards=rewards, form=troupe.Choices(COLOURS)
        )


env = troupe.Environment(
    Lamps, rewards=["right"], scenarios=[troupe.Scenario(str(turns), train=range(1000)) for turns in TURNS]
)
