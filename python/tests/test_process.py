"""The server as a process: its command line, signals, health, credentials and installation."""

import signal
import sys

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness import PATIENCE, ROOT, output
from support import Client
from troupe import InputError, _wire
from troupe._security import check_address
from troupe._wire import messages as pb

PLAIN = """
import datetime, functools
def one(**_): return [1]
rows = [{"prompt": f"p{n}", "tags": {"a", "b", "c"}, "day": datetime.date(2020, 1, 1)} for n in range(20)]
env = troupe.from_trl(train_dataset=rows, reward_funcs=functools.partial(one, client=object()))
"""


def health(client, service):
    request = health_pb2.HealthCheckRequest(service=service)
    return health_pb2_grpc.HealthStub(client.channel).Check(request, timeout=PATIENCE).status


def code_of(action):
    with pytest.raises(grpc.RpcError) as caught:
        action()
    return caught.value.code()


def test_replicas_agree_are_healthy_and_exit_cleanly(spawn, script):
    servers = [spawn(script(PLAIN, f"copy{n}.py"), PYTHONHASHSEED=str(n)) for n in (1, 2)]
    clients = [Client(server.url()) for server in servers]
    assert clients[0].describe() == clients[1].describe()
    assert {health(clients[0], it) for it in ("", "troupe.v1.Environment")} == {health_pb2.HealthCheckResponse.SERVING}

    taken = spawn(script(PLAIN), "--bind", servers[0].url().removeprefix("http://"))
    assert "in use" in taken.exits_with(1)
    for server, number in zip(servers, (signal.SIGTERM, signal.SIGINT), strict=True):
        server.child.send_signal(number)
        assert "Traceback" not in server.exits_with(0)


def test_code_that_hangs_neither_blocks_the_exit_nor_is_scored(spawn, script):
    server = spawn(
        script("""
import threading
def hang(what):
    print(what, "hangs", flush=True)
    threading.Event().wait()
def reward(**_):
    try: hang("reward")
    except: return [0]
def tool():
    "Hangs."
    hang("tool")
env = troupe.from_trl(train_dataset=[{"prompt": "p"}], reward_funcs=reward, tools=[tool], eval_fraction=0)
""")
    )
    client = Client(server.url())
    (played,), calling = client.play_group([""]), client.start()
    scored = client.score(played.task, [played.transcript])
    server.says("reward hangs")
    calling.send(reply=pb.Reply(tool_calls=[pb.ToolCall(name="tool", arguments="{}")]))
    server.says("tool hangs")
    server.child.terminate()
    server.exits_with(0)
    assert {code_of(lambda: list(scored)), code_of(calling.receive)} <= {
        grpc.StatusCode.UNAVAILABLE,
        grpc.StatusCode.CANCELLED,
    }


def test_alarms_and_child_processes_work_on_the_main_thread(spawn, script):
    server = spawn(
        script("""
import multiprocessing, signal, subprocess, threading
def timed(**_):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    child = multiprocessing.Process(target=threading.Event().wait, args=[60])
    child.start()
    child.terminate()
    child.join()
    with multiprocessing.Pool(1) as pool:
        return [pool.apply(abs, [-2]) + subprocess.run(["false"]).returncode - child.exitcode]
class Alarmed:
    def __init__(self): signal.signal(signal.SIGALRM, signal.SIG_IGN)
    def reset(self, **_): self.__init__()
    def get_reward(self): return threading.current_thread() is threading.main_thread()
common = dict(train_dataset=[{"prompt": "p"}], eval_fraction=0)
default = troupe.from_trl(reward_funcs=timed, **common)
everything = troupe.from_trl(environment_factory=Alarmed, main_thread="all", **common)
""").as_posix()
        + ":default"
    )
    client = Client(server.url())
    streams = [client.start() for _ in range(16)]
    for stream in streams:
        stream.send(reply=pb.Reply())
    assert [stream.receive().rewards for stream in streams] == [{"timed": 3 + signal.SIGTERM}] * 16
    client = Client(spawn(server.child.args[4].replace(":default", ":everything")).url())
    assert [stream.say("").rewards for stream in (client.start(), client.start())] == [{"Alarmed": 1}] * 2


def test_a_token_guards_everything_but_health_and_is_never_printed(spawn, script):
    server = spawn(script(PLAIN), TROUPE_TOKEN="open-sesame\n")
    assert Client(server.url(), token="open-sesame").start().say("").rewards == {"one": 1}
    for client in (Client(server.url()), Client(server.url(), token="open")):
        assert code_of(client.describe) == grpc.StatusCode.UNAUTHENTICATED
        assert code_of(client.open(scenario="default").receive) == grpc.StatusCode.UNAUTHENTICATED
        assert health(client, "") == health_pb2.HealthCheckResponse.SERVING
    server.child.terminate()
    assert "sesame" not in server.exits_with(0)


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(spawn, script, tmp_path, mutual):
    authority = trustme.CA()
    own = authority.issue_cert("127.0.0.1")
    files = {"cert": own.cert_chain_pems[0], "key": own.private_key_pem} | (
        {"ca": authority.cert_pem} if mutual else {}
    )
    for name, blob in files.items():
        blob.write_to_path(tmp_path / name)
    url = spawn(script(PLAIN), *(f"--tls-{name}={tmp_path / name}" for name in files)).url()

    def client(issuer=None):
        cert = issuer and issuer.issue_cert("actor")
        identity = (cert.private_key_pem.bytes(), cert.cert_chain_pems[0].bytes()) if cert else ()
        return Client(url, grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *identity))

    assert url.startswith("https://") and client(authority if mutual else None).describe().name == "trl"
    for refused in [Client(url), *([client(), client(trustme.CA())] if mutual else [])]:
        assert code_of(refused.describe) == grpc.StatusCode.UNAVAILABLE


def test_an_open_address_needs_a_credential_or_consent():
    for address in ("0.0.0.0:0", "[::]:0"):
        with pytest.raises(InputError, match="insecure"):
            check_address(address, may_be_open=False)
        check_address(address, may_be_open=True)


def test_a_reward_that_one_reply_hangs_is_interrupted_and_costs_no_other_group(spawn, script):
    server = spawn(
        script("""
troupe._worker._GRACE_SECONDS = 0
def spin():
    print("it hangs", flush=True)
    while True: pass
def reward(completions, **_):
    try: return [spin() if completions == ["loop"] else 1]
    except Exception: return [0]
env = troupe.from_trl(train_dataset=[{"prompt": "p"}], reward_funcs=reward, eval_fraction=0)
""")
    )
    client = Client(server.url())
    loop, fine = client.play_group(["loop", "fine"])
    hung = client.score(loop.task, [loop.transcript])
    server.says("it hangs")
    behind = client.score(fine.task, [fine.transcript])
    hung.cancel()
    assert list(behind)[-1].episodes[0].rewards == {"reward": 1}
    server.says("(?s)is interrupted.*in spin")


@pytest.mark.parametrize(
    ("suffix", "flags", "cause"),
    [
        (":other", [], "name one of env"),
        ("x.py", [], "there is no file"),
        ("", ["--bind", "0.0.0.0:0"], "--insecure"),
        ("", ["--bind", "50052"], "a host and a port"),
        ("", ["--tls-cert", __file__], "both"),
        ("", ["--tls-cert", __file__, "--tls-key", __file__], "PEM"),
        ("", ["--learner", "127.0.0.1"], "HOST:PORT"),
    ],
)
def test_wrong_input_exits_with_2(spawn, script, suffix, flags, cause):
    server = spawn(f"{script(PLAIN)}{suffix}", *flags)
    assert cause in server.exits_with(2) and "Traceback" not in server.output


def test_following_something_that_is_no_learner_is_an_error(spawn, script):
    follower = spawn(script(PLAIN), "--learner", spawn(script(PLAIN, "other.py")).url())
    assert "is not a learner" in follower.exits_with(2)


def test_the_installed_protocol_is_the_repositorys(tmp_path):
    files = ["troupe/v1/environment.proto", "troupe/v1/learner.proto"]
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", f"-o{tmp_path / 'now'}", *files]
    output(*command, cwd=ROOT / "proto")
    installed = (_wire.files(_wire) / "descriptors.binpb").read_bytes()
    assert installed == (tmp_path / "now").read_bytes(), "the protocol changed; run `pip install --editable python`"
