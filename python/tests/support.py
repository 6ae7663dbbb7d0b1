"""A client of the Environment service."""

import functools
import json
import queue

import grpc

import troupe
from harness import PATIENCE
from troupe._wire import messages as pb


def environment(episode, **options):
    defaults = {"scenarios": [troupe.Scenario("easy", range(10), range(10, 13))], "rewards": ["a", "b"]}
    return troupe.Environment(episode, **defaults | options)


class Client:
    def __init__(self, url, credentials=None, token=None):
        address, options = url.partition("://")[2], [("grpc.enable_http_proxy", 0)]
        self.url = url
        self.channel = (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )
        self.metadata = [("authorization", f"Bearer {token}")] if token else []

    def describe(self):
        call = self.channel.unary_unary(
            "/troupe.v1.Environment/Describe", pb.DescribeRequest.SerializeToString, pb.Description.FromString
        )
        return call(pb.DescribeRequest(), metadata=self.metadata, timeout=PATIENCE)

    def score(self, task, transcripts, fingerprint=None):
        """The answers to a Score call, as they come."""
        call = self.channel.stream_stream(
            "/troupe.v1.Scorer/Score", pb.ScoreRequest.SerializeToString, pb.Scores.FromString
        )
        fingerprint = fingerprint or self.describe().fingerprint
        requests = [pb.ScoreRequest(fingerprint=fingerprint, task=task, episode=it) for it in transcripts]
        return call(iter(requests), metadata=self.metadata, timeout=PATIENCE)

    def scores(self, streams):
        """Those of a group of episodes that were played `for_group`."""
        *_, last = self.score(streams[0].task, [it.transcript for it in streams])
        return last.episodes

    def play_group(self, replies, *args, **kwargs):
        """A stream for each of `replies` to one task. A reply is text, or a function that plays the stream."""
        streams = []
        for reply in replies:
            streams.append(self.start(*args, **kwargs))
            streams[-1].for_group = True
            assert (reply(streams[-1]) if callable(reply) else streams[-1].say(reply)).done
        return streams

    def open(self, seed=0, split=pb.SPLIT_TRAIN, scenario=None, **fields):
        """A stream that has sent its task, and read nothing."""
        stream = Stream(self)
        stream.task = pb.Task(scenario=scenario or self.describe().scenarios[0].name, split=split, seed=seed)
        stream.send(task=stream.task, **fields)
        return stream

    def start(self, *args, **kwargs):
        stream = self.open(*args, **kwargs)
        stream.opening = stream.receive()
        return stream


class Stream:
    def __init__(self, client):
        self.client, self.transcript, self.for_group, self.reply = client, pb.Transcript(), False, None
        self.requests = queue.SimpleQueue()
        play = client.channel.stream_stream(
            "/troupe.v1.Environment/Play", pb.PlayRequest.SerializeToString, pb.Observation.FromString
        )
        self.call = play(iter(self.requests.get, None), metadata=client.metadata, timeout=PATIENCE)
        self.call.add_done_callback(lambda _: self.requests.put(None))

    def send(self, **request):
        self.reply = request.get("reply")
        self.requests.put(pb.PlayRequest(**request))

    def receive(self):
        """Unless the episode is played for a group, its last observation has its scores as a group of one."""
        answer = next(self.call)
        if answer.waiting:
            return answer
        reply = answer.baseline_reply if answer.HasField("baseline_reply") else self.reply
        if reply is not None:
            self.transcript.turns.add(reply=reply)
        turns = self.transcript.turns
        (turns[-1].observation if turns else self.transcript.prompt).extend(answer.messages)
        if answer.memo:
            self.transcript.memo = answer.memo
        if answer.done and not self.for_group and self.client.describe().has_scorer:
            (score,) = self.client.scores([self])
            answer.rewards.update(score.rewards)
            answer.metrics.update(score.metrics)
        return answer

    def ask(self, **request):
        self.send(**request)
        return self.receive()

    def say(self, text, **fields):
        return self.ask(reply=pb.Reply(text=text, **fields))

    def think(self, thought, text, **fields):
        """Replies after a thought, parted as an actor parts it."""
        return self.say(text, thought=thought, whole=f"<think>\n{thought}\n</think>\n\n{text}", **fields)

    def use(self, *calls, prose="", thought="", **fields):
        """Replies with calls, each a name and its arguments."""
        parsed = [pb.ToolCall(name=name, arguments=json.dumps(arguments)) for name, arguments in calls]
        say = functools.partial(self.think, thought) if thought else self.say
        return say(prose + call_text(*calls), tool_calls=parsed, **fields)

    def baseline(self, policy=pb.BASELINE_RANDOM, seed=0):
        return self.ask(baseline=pb.BaselineTurn(policy=policy, seed=seed))

    def finish(self):
        return self.ask(finish=pb.Finish())


def call_text(*calls):
    return "\n".join(troupe.Reply.call(name, **arguments).text for name, arguments in calls)


def said(observation):
    return [(message.role, message.content) for message in observation.messages]
