"""One run of a fleet, which loses an actor, is watched by Prometheus and traced over gRPC. Many tests read it."""

import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
from otlp import Receiver
from rig import Prometheus, Rig

from harness import until

STEPS = 40
TOKEN, KEY = "hush-token", "hush-key"


@pytest.fixture
def rig(tmp_path: Path) -> Iterator[Rig]:
    with Rig(tmp_path) as rig:
        yield rig


@dataclass
class Fleet:
    rig: Rig
    receiver: Receiver
    prometheus: Prometheus
    # The process ids of the actor that was killed, and of the one that finished the run.
    victim: int
    survivor: int
    logs: str


@pytest.fixture(scope="session")
def fleet(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Fleet]:
    with Rig(tmp_path_factory.mktemp("fleet")) as rig, Receiver("grpc") as receiver:
        port = {name: rig.address() for name in ("learner", "actor", "env")}
        prometheus = Prometheus(rig, port, TOKEN)

        def seen(query: str) -> None:
            until(lambda: prometheus.values(query), query)

        variables = receiver.variables | {
            "TROUPE_TOKEN": TOKEN,
            "OTEL_EXPORTER_OTLP_HEADERS": f"x-key={KEY}",
            "OTEL_RESOURCE_ATTRIBUTES": "team=research",
            # So the last spans arrive only if they are flushed at the exit.
            "OTEL_BSP_SCHEDULE_DELAY": "3600000",
        }
        tls = "--tls-cert run.pem --tls-key run.key --tls-ca ca.pem"
        args = f"--config run.toml --bind 127.0.0.1:0 --metrics-bind {port['env']} {tls}"
        env = rig.start("env-server", args, variables)
        settings = f"--set train.steps={STEPS} --set train.max_staleness=1 --set env.urls=['{env.url()}']"
        # Two replicas, since the CPU alone has no idle share.
        settings += " --set device=cpu:0,1"
        learner = rig.learner(
            f"--out out --bind 127.0.0.1:0 --metrics-bind {port['learner']} {tls} {settings}", variables
        )
        dial = f"--learner {learner.url()} --threads 1 {tls}"
        seen("troupe_learner_actors_wanted and on() troupe_env_open_episodes")

        # It is lent the first evaluation as it joins, and is frozen long before it could finish the run.
        victim = rig.start("actor", f"{dial} --episodes 1", variables)
        learner.says(" joined")
        victim.child.send_signal(signal.SIGSTOP)
        seen('troupe_learner_open_groups{state="leased"} > 0')
        victim.child.kill()
        learner.says("lost actor")

        # The run waits until Prometheus has found the next actor, and again once that has played.
        learner.child.send_signal(signal.SIGSTOP)
        survivor = rig.start("actor", f"{dial} --metrics-bind {port['actor']}", variables)
        seen("count_over_time(troupe_actor_connected[1h]) > 1")
        learner.child.send_signal(signal.SIGCONT)
        rig.await_step("out")
        learner.child.send_signal(signal.SIGSTOP)
        seen("troupe_actor_busy_seconds_total > 0")
        survivor.child.send_signal(signal.SIGSTOP)
        learner.child.send_signal(signal.SIGCONT)
        seen("troupe_learner_step > 0")
        survivor.child.send_signal(signal.SIGCONT)

        logs = learner.exits_with(0) + survivor.exits_with(0)
        seen("troupe_env_open_episodes == 0 and on() up{job='learner'} == 0")
        env.child.terminate()
        logs += env.exits_with(0)
        yield Fleet(rig, receiver, prometheus, victim.child.pid, survivor.child.pid, logs)


@pytest.fixture
def prometheus(fleet: Fleet) -> Prometheus:
    return fleet.prometheus
