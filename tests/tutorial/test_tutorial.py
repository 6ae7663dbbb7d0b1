"""Follows docs/tutorial.md in a copy of the checkout, and checks what it promises."""

import json
import re
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import yaml

from harness import ROOT, lines, output
from tutorial.page import clone, follow, only, read

# There is no cluster here, so Helm renders the release. tests/cluster installs it, and runs the last two blocks.
RENDER = 'helm() { [ "$1" = install ] && command helm template "${@:2}" >release.yaml; }'
STEPS = read()
HERE, ON_A_CLUSTER = STEPS[:-2], STEPS[-2:]


@pytest.fixture(scope="module")
def folder():
    """The reader's folder, after every step but the last two. Its packages take gigabytes, so it is not kept."""
    for port in (50051, 50052):
        socket.create_server(("127.0.0.1", port)).close()
    with TemporaryDirectory() as scratch:
        checkout = clone(Path(scratch, "troupe"))
        follow(HERE, checkout, RENDER, REGISTRY="registry.example.com/team", PIP_COMPILE="0")
        yield checkout / "tutorial"


def scores(run):
    return [line["reward_mean"] for line in lines(run / "eval.jsonl") if line["policy"] == "model"]


def test_the_output_that_is_shown_is_printed_but_for_its_figures(folder):
    def shape(text):
        return re.sub(r"-?\d+(\.\d+)?(e-?\d+)?", "0", re.sub(" +", " ", text.strip()))

    assert any(step.shown for step in STEPS) and not any(step.shown for step in ON_A_CLUSTER)
    for step in HERE:
        for line in step.shown:
            assert shape(line) in shape(step.output), f"{line}\nis not in:\n{step.output}"


@pytest.mark.parametrize("run", ["runs/requests", "runs/cave"])
def test_the_model_learns(folder, run):
    assert scores(folder / run)[-1] > 0.75
    table = only(HERE, f"--out {run}").output
    assert re.findall(r"Lift of adapter over (\w+): .* \(better\)", table) == ["base", "random"]


def test_the_adapter_routes_requests_that_are_not_in_the_csv(folder):
    answers = dict(re.findall(r"(.+) -> .*?(payroll|travel|building)", only(HERE, "python route.py").output))
    assert list(answers.values()) == ["payroll", "travel", "building"]
    assert not any(request in (folder / "requests.csv").read_text() for request in answers)


def test_the_files_are_where_it_says(folder):
    named = re.findall(r"`((?:runs|merged)/[\w./]*)`", (ROOT / "docs/tutorial.md").read_text())
    assert named and [name for name in named if "cluster" not in name and not (folder / name).exists()] == []
    assert json.loads((folder / "merged/config.json").read_text())["model_type"] == "llama"


def test_separate_processes_train_the_same_adapter(folder):
    alone, apart = (folder / "runs" / run / "adapter/adapter_model.safetensors" for run in ("cave", "fleet"))
    assert alone.read_bytes() == apart.read_bytes()
    assert len(re.findall(r"actor \S+ joined", only(HERE, "--out runs/fleet").output)) == 2


def test_the_last_two_blocks_name_what_the_release_has(folder):
    commands = "".join(step.text for step in ON_A_CLUSTER)
    output("bash", "-n", stdin=commands)
    release = [it for it in yaml.safe_load_all((folder / "release.yaml").read_text()) if it]
    files = [text for it in release if it["kind"] == "ConfigMap" for text in it["data"].values()]
    assert all((folder / name).read_text() in files for name in ("cave.toml", "cave.py"))

    [deployment] = re.findall(r"deployment/(\S+)", commands)
    assert ("Deployment", deployment) in [(it["kind"], it["metadata"]["name"]) for it in release]
    selectors = re.findall(r"app\.kubernetes\.io/\S+", commands)
    assert selectors
    for selector in selectors:
        labels = dict(label.split("=") for label in selector.split(","))
        assert any(labels.items() <= it["metadata"]["labels"].items() for it in release), selector
