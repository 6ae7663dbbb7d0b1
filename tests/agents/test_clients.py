"""The makers' own clients, as agents in training and against `learner serve`."""

import shutil
import sys
from pathlib import Path

import pytest
import trustme

CLIENTS = [(sys.executable, "with_openai.py"), (sys.executable, "with_anthropic.py"), ("node", "with_node.mjs")]
DICTATED = ("model.name=dictated", "sampling.max_new_tokens=100", "eval.every=0")
ONE_GROUP = ("train.steps=1", "train.group_size=2", "train.groups_per_step=1")


@pytest.mark.parametrize("client", CLIENTS, ids=lambda client: client[1])
def test_a_client_passes_in_training(shared, client):
    shared.runs(*client)
    shared.train(*DICTATED, *ONE_GROUP, out=client[1] + "-run")
    assert [episode["reward"] for episode in shared.episodes(client[1] + "-run")] == [1, 1]


@pytest.fixture(scope="module")
def thoughtless(shared):
    shared.runs("plain.py", "thoughtless")
    shared.train(*DICTATED, *ONE_GROUP)
    return shared.episodes()[0]


def test_a_thought_stays_in_the_context_only_if_it_comes_back(thoughtless):
    first, kept, dropped = thoughtless["turns"]
    assert [it["role"] for it in first["observation"]] == ["user"]
    assert [it["role"] for it in kept["observation"]] == ["branch", "assistant", "user"]
    # The cue and the thought's four tokens.
    assert kept["prompt_tokens"] - dropped["prompt_tokens"] == 5


@pytest.fixture(scope="module")
def server(shared, thoughtless):
    """Behind TLS and a token."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(trusted := str(shared.path / "ca.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(shared.path / "own.pem")
    variables = shared.serve("out", "--tls-cert=own.pem", "--tls-key=own.pem", TROUPE_TOKEN="open-sesame")
    return variables | {"SSL_CERT_FILE": trusted, "NODE_EXTRA_CA_CERTS": trusted}


@pytest.mark.parametrize("client", CLIENTS, ids=lambda client: client[1])
def test_a_client_passes_against_a_server(shared, server, client):
    assert server["OPENAI_BASE_URL"].startswith("https://")
    assert shared.run(Path(shutil.which(client[0])), client[1], **server).endswith("1\n")
