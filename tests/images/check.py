"""Test the images that scripts/test-images.sh built: check.py BASE DIST COMPOSE..."""

import filecmp
import json
import os
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from containers import Engine, Image, Service
from harness import lines, output, until

BINARIES = ["learner", "actor", "env-server"]
ACTOR_MOST_BYTES = 60e6


def tagged(name: str) -> str:
    return f"localhost/troupe-{name}:test"


def compose(command: list[str], *files: str, **variables: str) -> dict[str, Any]:
    flags = [f"--file=deploy/{file}" for file in ("compose.yaml", *files)]
    variables |= {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"]}
    return dict(json.loads(output(*command, *flags, "--profile=*", "config", "--format=json", env=variables)))


def check_contents(images: dict[str, Image], base: Image, dist: Path) -> None:
    for name, image in images.items():
        assert image.config["User"] == "65532:65532", name
        assert (image.root / "etc/ssl/certs/ca-certificates.crt").stat().st_size > 100_000, name
        assert (image.root / "opt/troupe/licenses/troupe.txt").exists(), name
        print(f"{name} adds {(image.bytes - base.bytes) / 1e6:.0f} MB to its base")
    for name in BINARIES:
        image = images[tagged(name)]
        assert image.config["Entrypoint"] == [name]
        # A layer that was wrongly taken from the cache would hold an older binary.
        assert filecmp.cmp(image.root / "opt/troupe/bin" / name, dist / "bin" / name, shallow=False), name
    actor = images[tagged("actor")]
    assert (dist / "bin/actor").stat().st_size < actor.bytes - base.bytes < ACTOR_MOST_BYTES
    for pattern, holder in [("bin/python*", "python"), ("libtorch*", "learner")]:
        assert any(images[tagged(holder)].root.rglob(pattern)) and not any(actor.root.rglob(pattern)), pattern


def check_compose_file(command: list[str]) -> None:
    version = tomllib.loads(Path("Cargo.toml").read_text())["workspace"]["package"]["version"]
    project = compose(command)
    for name, service in project["services"].items():
        assert service["image"].endswith(f":{version}"), name
        assert service["read_only"] and service["cap_drop"] == ["ALL"], name
        assert "ports" not in service and "user" not in service, name
    assert all(project["networks"][name]["internal"] for name in project["services"]["actor"]["networks"])
    learner = compose(command, "compose.cuda.yaml")["services"]["learner"]
    assert learner["image"].endswith(f":{version}-cuda") and learner["environment"]["TROUPE_TOKEN_FILE"]


def check_shells(engine: Engine) -> None:
    # `kubectl cp` runs tar in the container.
    script = "id -u && tar -c /opt/troupe/licenses/troupe.txt | tar -t && ! touch /runs/x"
    shell = {"image": tagged("learner"), "entrypoint": ["sh", "-c"], "command": [script]}
    said = engine.start(shell).exits_with(0)
    assert said.startswith("65532\n") and "troupe.txt" in said and "Read-only file system" in said, said
    assert "--learner" in engine.start({"image": tagged("python"), "command": ["serve", "--help"]}).exits_with(0)


def check_training(engine: Engine, services: dict[str, Service]) -> None:
    token = engine.folder / "credentials/token"
    engine.start(services["credentials"]).exits_with(0)
    first = token.read_text()
    engine.start(services["credentials"]).exits_with(0)
    assert token.read_text() == first and len(first) >= 64

    services["learner"]["command"].append("--set=wandb.project=images")
    servers = [engine.start(services[name]) for name in ("learner", "env-server")]
    status: Service = services["learner"] | {"command": ["status", "--learner=https://learner:50051"]}

    def answers() -> bool:
        assert all(server.child.poll() is None for server in servers), [server.output for server in servers]
        return engine.start(status).child.wait() == 0

    until(answers, "the learner's status", pause=0.2)
    stranger = status | {"environment": status["environment"] | {"TROUPE_TOKEN_FILE": None}}
    assert "needs a token" in engine.start(stranger).exits_with(2)

    actors = [engine.start(services["actor"]) for _ in range(services["actor"]["deploy"]["replicas"])]
    for container in actors + servers:
        assert "without TLS" not in container.exits_with(0)
    run = engine.folder / "runs/run"
    steps = lines(run / "metrics.jsonl")
    assert [step["step"] for step in steps] == [1, 2, 3, 4] and any(step["grad_norm"] > 0 for step in steps)
    assert (run / "adapter/adapter_model.safetensors").exists()


def check_wandb(engine: Engine, service: Service) -> None:
    """Sends the finished run, with the real client in its offline mode."""
    service["environment"]["WANDB_MODE"] = "offline"
    script = f"{service['entrypoint'][0]} --once {service['command'][0]} && cat /tmp/wandb/offline-run-*/*.wandb"
    recorded = engine.start(service | {"entrypoint": ["sh", "-c"], "command": [script]}).exits_with(0)
    assert "train/grad_norm" in recorded


def main() -> None:
    base, dist, *command = sys.argv[1:]
    images = {tagged(name): Image(tagged(name)) for name in [*BINARIES, "python"]}
    check_contents(images, Image(base), Path(dist))
    check_compose_file(command)
    project = compose(command, TAG="test", CONFIG_DIR=str(Path("tests").resolve()), CONFIG_FILE="images/run.toml")
    with TemporaryDirectory() as folder, Engine(Path(folder), images, list(project["services"])) as engine:
        check_shells(engine)
        check_training(engine, project["services"])
        check_wandb(engine, project["services"]["wandb"])
    print("The images train as the Compose file says.")


if __name__ == "__main__":
    main()
