"""The troupe.v1.Scorer service. It keeps nothing between calls, so one that fails is simply made again."""

from collections.abc import AsyncIterator
from typing import Any

import grpc

from ._environment import Environment
from ._group import Finished
from ._security import Context, Token
from ._service import Failures, notify_through
from ._trl.scorer import Scorer
from ._turns import Message
from ._wire import SCORER_SERVICE, convert
from ._wire import messages as pb
from ._worker import MAIN_THREAD, Worker


class ScoreService:
    """Serves a `Scorer`, or an environment's own."""

    def __init__(self, served: Environment | Scorer, token: Token, main_thread: Worker) -> None:
        self._served, self._token, self._main_thread = served, token, main_thread
        self._failures = Failures()

    def handler(self) -> grpc.GenericRpcHandler:
        """For a gRPC server to route calls to."""
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Score": grpc.stream_stream_rpc_method_handler(
                self._score, pb.ScoreRequest.FromString, pb.Scores.SerializeToString
            )
        }
        # An environment's own scorer needs its tasks, so it is not offered for others'.
        if isinstance(self._served, Scorer):
            methods["Describe"] = grpc.unary_unary_rpc_method_handler(
                self._describe, pb.DescribeRequest.FromString, pb.Description.SerializeToString
            )
        return grpc.method_handlers_generic_handler(SCORER_SERVICE, methods)

    async def _describe(self, _: pb.DescribeRequest, context: Context) -> pb.Description:
        await self._token.require(context)
        it = self._served
        return pb.Description(name=it.name, reward_names=it.rewards, fingerprint=it.fingerprint, opaque=it.opaque)

    async def _score(self, requests: AsyncIterator[pb.ScoreRequest], context: Context) -> None:
        await self._token.require(context)
        # The headers tell a server that died while it scored from one that was down already.
        await context.send_initial_metadata(())
        MAIN_THREAD.set(self._main_thread)
        notify_through(context, pb.Scores(waiting=True))
        parts, served = [it async for it in requests], self._served
        if not parts:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a group has at least one episode")
        if parts[0].fingerprint != served.fingerprint:
            await context.abort(grpc.StatusCode.ABORTED, "it has other code or data than the run began with")
        task, group = parts[0].task, [_finished(it.episode) for it in parts]
        async with self._failures.ending(context, "scoring a group", task):
            if isinstance(served, Scorer):
                scores = await served.score(task.scenario, group)
            else:
                scores = await served.scorer(convert.read_task(served, task), group) if served.scorer else []
            checked = [convert.observation(it, served.rewards) for it in scores]
            await context.write(
                pb.Scores(episodes=[pb.Score(rewards=it.rewards, metrics=it.metrics) for it in checked])
            )


def _finished(episode: pb.Transcript) -> Finished:
    def messages(given: Any) -> list[Message]:
        return list(map(convert.read_message, given))

    turns = [(convert.read_reply(it.reply), messages(it.observation)) for it in episode.turns]
    rewards, metrics = dict(sorted(episode.rewards.items())), dict(sorted(episode.metrics.items()))
    return Finished(messages(episode.prompt), turns, rewards, metrics, episode.expected, episode.memo)
