"""An agent loop for timing: instructions and a worked example, then eight alerts, each answered with one command.

Without a grammar, which TRL lacks, an untrained 135M model runs on in a built-in environment such as compiler-opt
until it is cut off, and that ends the episode. An example in real turns of the chat teaches it to stop.
"""

import random

import troupe

TURNS, EXAMPLE_TURNS = 8, 6
SERVICES = ["billing", "search", "mail", "login", "storage", "gateway"]
FAULTS = {"restart": "has stopped responding", "clean": "has filled its disk", "scale": "has a long queue"}
INSTRUCTIONS = """\
You are on call for a company's services. Answer each alert with one command and nothing else.
restart SERVICE: for a service that has stopped responding
clean SERVICE: for a service that has filled its disk
scale SERVICE: for a service that has a long queue"""


def alert(chance: random.Random, news: str) -> tuple[str, str]:
    """What the agent reads, and the command that is due."""
    service, command = chance.choice(SERVICES), chance.choice(list(FAULTS))
    return f"{news} Alert on node {chance.randint(10, 99)}: {service} {FAULTS[command]}.", f"{command} {service}"


class OnCall(troupe.Episode):
    def start(self, task: troupe.Task) -> troupe.Observation:
        self.chance, self.turns_left = task.rng(), TURNS
        messages: list[troupe.Message] = [{"role": "system", "content": INSTRUCTIONS}]
        for turn in range(EXAMPLE_TURNS):
            text, command = alert(self.chance, "Fixed." if turn else "Your shift begins.")
            messages += [{"role": "user", "content": text}, {"role": "assistant", "content": command}]
        text, self.due = alert(self.chance, "Fixed.")
        return troupe.Observation([*messages, {"role": "user", "content": text}])

    def step(self, reply: troupe.Reply) -> troupe.Observation:
        self.turns_left -= 1
        fixed = reply.text.strip() == self.due
        rewards = {"fixed": fixed / TURNS}
        if not self.turns_left:
            return troupe.Observation(done=True, rewards=rewards)
        text, self.due = alert(self.chance, "Fixed." if fixed else "Not fixed.")
        return troupe.Observation(text, rewards=rewards)


env = troupe.Environment(
    OnCall, rewards=["fixed"], scenarios=[troupe.Scenario("on-call", train=range(1000), eval=range(1000, 1100))]
)
