"""Secrets reach no log, status or transcript, whoever echoes them."""

import grpc
import pytest

from support import Client, said
from troupe import InputError
from troupe._follow import Learner
from troupe._secrets import hide, hide_known
from troupe._security import Tls, Token
from troupe._wandb.publisher import load_client, without_secrets

VARIABLES = {"TROUPE_TOKEN": "sesame-1", "JUDGE_API_KEY": "sesame-2+/", "DATABASE_URL": "db://me:sesame-3@host/x"}
ECHOES = """
import os, urllib.parse
def everything():
    held = [os.environ[name] for name in ("TROUPE_TOKEN", "JUDGE_API_KEY", "DATABASE_URL")]
    return " ".join([*held, urllib.parse.quote(held[1], safe="")])
def explode(**_):
    try: dict(api_key="sesame-4-in-source")[everything()]
    except KeyError: raise ValueError("." * 370 + everything() + " https://me:sesame-5@host/?key=sesame-6")
def show():
    "Shows."
    return everything()
def fail():
    "Fails."
    explode()
env = troupe.from_trl(train_dataset=[{"prompt": "p"}], reward_funcs=explode, tools=[show, fail], eval_fraction=0)
"""


def test_an_echo_reaches_neither_the_model_nor_the_learner_nor_the_log(spawn, script):
    server = spawn(script(ECHOES), **VARIABLES)
    stream = Client(server.url(), token="sesame-1").start()
    shown = said(stream.use(("show", {}), ("fail", {})))
    with pytest.raises(grpc.RpcError) as caught:
        stream.say("")
    server.child.terminate()
    server.exits_with(0)
    at_import = spawn(script(ECHOES + "explode()"), **VARIABLES)
    at_import.exits_with(1)
    for text in (shown[0][1], shown[1][1], caught.value.details(), server.output, at_import.output):
        assert "[secret]" in text and "sesa" not in text


@pytest.mark.parametrize(
    "text",
    [
        "{'Authorization': 'Bearer sesame-open'}",
        "authorization: Basic sesameopen==",
        "[(b'x-api-key', b'sesame-open')]",
        '{"access_token": "sesame-open"}',
        "401 for url: https://host/v1?q=a&api_key=sesame",
        "redis://:ses@me-sesame@host",
        "Incorrect key provided: sk-sesame-0123456789abcdefghij",
    ],
)
def test_what_has_the_form_of_a_credential_is_hidden(text):
    assert "sesame" not in hide(text)


def test_ordinary_text_is_left_alone(monkeypatch, tmp_path):
    for name, value in {"MAX_TOKENS": "12345678", "TLS_KEY": str(tmp_path), "DB_PASSWORD": "postgres"}.items():
        monkeypatch.setenv(name, value)
    text = f"12345678 {tmp_path}: Unexpected token: 'something', invalid key: 'anything' at https://host/@me?q=1"
    assert hide(text) == text and hide_known("postgres") == "postgres" != hide("postgres")


def test_a_token_is_not_sent_in_clear_to_another_machine(monkeypatch):
    """Nothing is dialled until the learner is awaited."""
    token, clear = Token("open-sesame"), Tls(None, None, None)
    for url in ("learner.invalid:1", "http://learner.invalid:1"):
        with pytest.raises(InputError, match="in clear"):
            Learner(url, token, clear)
    for url in ("https://learner.invalid:1", "localhost:1", "[::1]:1"):
        Learner(url, token, clear)
    monkeypatch.setenv("TROUPE_TOKEN_IN_CLEAR", "1")
    Learner("learner.invalid:1", token, clear)


def test_weights_and_biases_gets_no_secret_and_no_key_in_clear(monkeypatch):
    options = {"reset": {"api_key": "a", "level": "easy"}, "headers": {"X-Team": "b"}, "urls": ["wss://me:c@host"]}
    assert without_secrets({"options": options, "max_new_tokens": 9}) == {
        "options": {
            "reset": {"api_key": "[secret]", "level": "easy"},
            "headers": {"X-Team": "[secret]"},
            "urls": ["wss://[secret]@host"],
        },
        "max_new_tokens": 9,
    }
    monkeypatch.setattr("os.environ", {"WANDB_BASE_URL": "http://wandb.invalid"})
    with pytest.raises(InputError, match="in clear"):
        load_client()
