"""An outage is never a reward, and loses no episode."""

import asyncio
import http.server
import itertools
import socket
import subprocess
import threading
import urllib.request
from random import Random

import aiohttp
import grpc
import httpx
import openai
import pytest
import requests

from support import Client, environment, said
from troupe import Episode, Observation, from_trl
from troupe._outage import is_outage

ROWS = [{"prompt": "Count."}]
ADD = ("add", {"amount": 1})


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("troupe._game.LONGEST_PAUSE", 0)


@pytest.fixture
def no_patience(monkeypatch):
    monkeypatch.setattr("troupe._game.PATIENCE_SECONDS", 0)


def caught(action):
    with pytest.raises(Exception) as raised:
        action()
    return raised.value


def with_urllib(url, seconds):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=seconds)


def with_requests(url, seconds):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url, timeout=seconds).raise_for_status()


def with_httpx(url, seconds):
    httpx.get(url, timeout=seconds, trust_env=False).raise_for_status()


def with_aiohttp(url, seconds):
    async def get():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(seconds), raise_for_status=True) as session:
            await session.get(url)

    asyncio.run(get())


def with_openai(url, seconds):
    direct = openai.DefaultHttpxClient(trust_env=False)
    openai.OpenAI(base_url=url, api_key="none", timeout=seconds, max_retries=0, http_client=direct).models.list()


class Statuses(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if status := int(self.path.split("/")[1]):
            self.send_error(status, "No")


@pytest.mark.parametrize("get", [with_urllib, with_requests, with_httpx, with_aiohttp, with_openai])
def test_what_real_clients_raise_is_told_apart(get):
    with http.server.HTTPServer(("127.0.0.1", 0), Statuses) as server, socket.socket() as silent:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # At 0 it hangs up.
        errors = {
            it: caught(lambda it=it: get(f"http://127.0.0.1:{server.server_port}/{it}", 60))
            for it in (0, 400, 404, 429, 500, 503)
        }
        server.shutdown()
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        errors["refused"] = caught(lambda: get(url, 60))
        silent.listen()
        errors["silent"] = caught(lambda: get(url, 0.05))
    assert [name for name, error in errors.items() if not is_outage(error)] == [400, 404]


def test_what_grpc_raises_is_told_apart(serve):
    client = serve(from_trl(train_dataset=ROWS, reward_funcs=lambda **_: [1], eval_fraction=0))
    assert not is_outage(caught(lambda: client.start(99)))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert is_outage(caught(Client(f"http://127.0.0.1:{closed.getsockname()[1]}").describe))


def test_an_outage_is_seen_through_wrappers_and_not_in_the_models_words():
    def wrap():
        try:
            raise ConnectionResetError
        except OSError:
            raise ValueError("no result") from None

    class Connect4Error(Exception): ...

    outages = [caught(wrap), ExceptionGroup("", [KeyError(), TimeoutError()]), subprocess.TimeoutExpired("x", 1)]
    outages += map(RuntimeError, ["Error code: 503", "429 Too Many Requests", "Rate limit reached", "Read timed out."])
    mistakes = [TypeError("unexpected keyword argument 'rate_limit'"), KeyError("timed out"), Connect4Error()]
    mistakes += map(ValueError, ["illegal move 503", "no connection between the rooms", "that seat is unavailable", ""])
    assert all(map(is_outage, outages)) and not any(map(is_outage, mistakes))


def at_random():
    chance = Random(0)
    return iter(lambda: chance.randrange(3) == 0, None)


def counter(refusals, error=ConnectionError, *, half_done=False):
    """Its total is kept elsewhere, as a server's would be."""
    totals = {}

    def dial():
        if next(refusals):
            raise error

    class Counter:
        def reset(self, **_):
            dial()
            totals[id(self)] = 0

        def add(self, amount: int) -> int:
            """Adds.

            Args:
                amount: How much.
            """
            totals[id(self)] += amount * half_done
            dial()
            if amount < 0:
                raise error("too slow")
            totals[id(self)] += amount * (not half_done)
            return totals[id(self)]

        async def peek(self) -> int:
            """Looks."""
            dial()
            return totals[id(self)]

        def get_reward(self):
            dial()
            return totals[id(self)]

    return Counter


def trl(**options):
    return from_trl(train_dataset=ROWS, eval_fraction=0, **options)


@pytest.mark.parametrize("error", [ConnectionError, TimeoutError])
@pytest.mark.parametrize(
    "refusals", [at_random, lambda: itertools.cycle([True, False, False])], ids=["random", "third"]
)
@pytest.mark.parametrize("turns", [1, 4, 30])
def test_no_episode_pays_when_one_call_in_three_is_refused(serve, refusals, error, turns):
    client = serve(trl(environment_factory=counter(refusals(), error)))
    for _ in range(60 // turns):
        stream = client.start()
        assert [said(stream.use(ADD)) for _ in range(turns)] == [[("tool", str(n + 1))] for n in range(turns)]
        assert said(stream.use(("peek", {}), ("peek", {}))) == [("tool", str(turns))] * 2
        last = stream.say("")
        assert (last.rewards, last.metrics) == ({"Counter": turns}, {"tools/calls": turns + 2, "tools/failures": 0})


def test_a_call_that_was_half_done_is_not_done_twice(serve):
    client = serve(trl(environment_factory=counter(at_random(), TimeoutError, half_done=True)))
    for _ in range(20):
        stream = client.start()
        stream.use(ADD)
        assert stream.say("").rewards == {"Counter": 1}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("refusals", [at_random, lambda: itertools.cycle([True] * 4 + [False])])
def test_tools_and_rewards_with_no_environment_are_called_again(serve, refusals, is_async):
    refused = refusals()

    def ring() -> str:
        """Rings."""
        if next(refused):
            raise RuntimeError("no bell") from ConnectionRefusedError()
        return "ding"

    async def ring_later() -> str:
        """Rings."""
        return ring()

    def judge(log_metric, **_):
        log_metric("asked", 0)
        log_metric("asked", len(ring()))
        return [1]

    tool = ring_later if is_async else ring
    client = serve(trl(tools=[tool], reward_funcs=judge))
    for _ in range(20):
        stream = client.start()
        assert said(stream.use((tool.__name__, {}), (tool.__name__, {}))) == [("tool", "ding")] * 2
        last = stream.say("")
        assert (last.rewards, last.metrics["asked"]) == ({"judge": 1}, 2)


@pytest.mark.parametrize("refusals", [at_random, lambda: itertools.repeat(False)])
def test_a_call_that_always_times_out_while_another_works_is_the_models(serve, refusals):
    client = serve(trl(environment_factory=counter(refusals(), TimeoutError)))
    client.start().use(ADD)
    stream = client.start()
    stream.use(("add", {"amount": 5}))
    assert said(stream.use(("add", {"amount": -1}), ADD)) == [("tool", "{'error': 'too slow'}"), ("tool", "6")]
    last = stream.say("")
    assert (last.rewards, last.metrics["tools/failures"]) == ({"Counter": 6}, 1)


@pytest.mark.parametrize(("patience", "attempts"), [(600, 13), (0, 6)])
def test_a_tool_with_no_environment_is_judged_too_and_sooner_if_it_is_slow_to_fail(
    serve, monkeypatch, patience, attempts
):
    monkeypatch.setattr("troupe._game.PATIENCE_SECONDS", patience)
    ran = []

    def run(code: str) -> str:
        """Runs.

        Args:
            code: What.
        """
        ran.append(code)
        if code == "loop":
            raise subprocess.TimeoutExpired(code, 10)
        return "ok"

    client = serve(trl(tools=[run], reward_funcs=lambda **_: [0]))
    client.start().use(("run", {"code": "pass"}))
    stream = client.start()
    assert "timed out" in said(stream.use(("run", {"code": "loop"})))[0][1]
    assert ran.count("loop") == attempts and stream.say("").metrics["tools/failures"] == 1


def test_an_error_that_is_named_fatal_is_never_the_models(serve, no_patience):
    client = serve(trl(environment_factory=counter(itertools.repeat(False)), fatal_errors=[ConnectionError]))
    client.start().use(ADD)
    with pytest.raises(grpc.RpcError, match="too slow"):
        client.start().use(("add", {"amount": -1}))


def test_a_tool_that_stays_down_is_never_scored_though_others_work(serve, no_patience):
    down = threading.Event()

    def search(query: str) -> str:
        """Searches.

        Args:
            query: For what.
        """
        if down.is_set():
            raise ConnectionError("no index")
        return query

    client = serve(trl(environment_factory=counter(itertools.repeat(False)), tools=[search]))
    client.start().use(("search", {"query": "a"}), ADD)
    down.set()
    error = caught(lambda: client.start().use(ADD, ("search", {"query": "b"})))
    assert error.code() == grpc.StatusCode.INTERNAL
    assert "`search` failed 7 times with ConnectionError: no index" in error.details().splitlines()[0]


def test_an_episode_that_goes_differently_is_handed_back_and_a_waiting_client_is_told(serve, monkeypatch):
    monkeypatch.setattr("troupe._game.LONGEST_PAUSE", 0.01)
    serials = itertools.count()

    class Unseeded(counter(itertools.cycle([False, True, False]))):
        def reset(self, **_):
            super().reset()
            return str(next(serials))

    client = serve(trl(environment_factory=Unseeded))
    assert caught(lambda: client.start().use(ADD)).code() == grpc.StatusCode.UNAVAILABLE
    # From then on a refused call that changed nothing is made again where it is.
    stream = client.start(rank=0)
    assert stream.use(ADD).waiting and said(stream.receive()) == [("tool", "1")]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_class_is_closed_begun_again_and_given_the_same_replies(serve, is_async):
    refused, open_now = at_random(), set()

    def dial():
        if next(refused):
            raise TimeoutError

    class Remote(Episode):
        def start(self, task):
            open_now.add(self)
            self.heard = ""
            dial()
            return Observation("go")

        def step(self, reply):
            self.heard += reply.text
            dial()
            return Observation(self.heard, rewards={"a": 1})

        def score(self, transcript):
            dial()
            return {"a": len(self.heard) + len(transcript.replies), "b": len(open_now)}

        def close(self):
            open_now.remove(self)

    class AsyncRemote(Remote):
        async def step(self, reply):
            return super().step(reply)

    client = serve(environment(AsyncRemote if is_async else Remote, max_episodes=1))
    for _ in range(10):
        stream = client.start()
        assert [said(stream.say(it)) for it in "xy"] == [[("user", "x")], [("user", "xy")]]
        assert stream.finish().rewards == {"a": 4, "b": 1}
