"""The troupe.v1.Environment service.

Whatever goes wrong in an episode ends its own stream with an error status. It is never a score, and never touches
another episode. Every episode that was made is closed.
"""

import asyncio
import contextlib
import traceback
from collections.abc import AsyncIterator
from typing import Any

import grpc

from . import _identity
from ._agent import Agent, Endpoint
from ._environment import Environment, Task
from ._errors import InputError, log, status_text
from ._game import DivergedError, Record
from ._play import Play
from ._seats import NOTICE_EVERY_SECONDS, NOTIFY, Seats, notice
from ._security import Context, Token
from ._turns import Observation
from ._wire import ENVIRONMENT_SERVICE, convert
from ._wire import messages as pb
from ._worker import MAIN_THREAD, Worker


class Service:
    """Serves one environment."""

    def __init__(self, environment: Environment, token: Token, main_thread: Worker) -> None:
        self._environment, self._token, self._main_thread = environment, token, main_thread
        self._description = convert.description(environment)
        if isinstance(environment, Agent):
            rules = pb.Agent(crash_reward=environment.crash_reward, max_episodes=environment.max_episodes)
            self._description.agent.CopyFrom(rules)
        self._seats = Seats(environment.max_episodes)
        self._record = Record()
        self._closing: set[asyncio.Task[None]] = set()
        self._failures = Failures()

    def handler(self) -> grpc.GenericRpcHandler:
        """For a gRPC server to route calls to."""
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Describe": grpc.unary_unary_rpc_method_handler(
                self._describe, pb.DescribeRequest.FromString, pb.Description.SerializeToString
            ),
            "Play": grpc.stream_stream_rpc_method_handler(
                self._play, pb.PlayRequest.FromString, pb.Observation.SerializeToString
            ),
        }
        return grpc.method_handlers_generic_handler(ENVIRONMENT_SERVICE, methods)

    async def wait_for_episodes(self, seconds: float) -> None:
        """Gives the episodes that have ended this long to close."""
        if self._closing:
            await asyncio.wait(self._closing, timeout=seconds)

    async def _describe(self, _: pb.DescribeRequest, context: Context) -> pb.Description:
        await self._token.require(context)
        return self._description

    async def _play(self, requests: AsyncIterator[pb.PlayRequest], context: Context) -> None:
        await self._token.require(context)
        # An actor takes an error that comes before the headers for a server that is down, and waits for ever.
        await context.send_initial_metadata(())
        MAIN_THREAD.set(self._main_thread)
        first = await anext(requests, pb.PlayRequest())
        if not first.HasField("task"):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a Play stream must open with a task")
        # A client that gives no rank would take a notice for an answer.
        if first.HasField("rank"):
            notify_through(context, pb.Observation(waiting=True))
        task = await self._task(first.task, context)
        async with self._failures.ending(context, "an episode", first.task):
            if isinstance(self._environment, Agent):
                await self._agent(self._environment, task, first.access, context)
            else:
                await self._episode(task, first.rank, requests, context)

    async def _agent(self, agent: Agent, task: Task, access: pb.AgentAccess, context: Context) -> None:
        try:
            if not access.api_key:
                raise InputError("this server runs an agent, and takes no replies; name its file in env.python")
            about = Observation(task_key=_identity.task_key(task.item), expected=_identity.expected(task.item))
            await context.write(convert.observation(about, ()))
            ending = await agent.run(task, Endpoint(access.openai_base_url, access.anthropic_base_url, access.api_key))
        except InputError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:500])
        last = Observation(ending, done=True) if isinstance(ending, str) else ending
        answer = convert.observation(last, list(last.rewards))
        answer.abandoned = isinstance(ending, str)
        await context.write(answer)

    async def _task(self, task: pb.Task, context: Context) -> Task:
        try:
            return convert.read_task(self._environment, task)
        except LookupError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error)[:500])

    async def _episode(self, task: Task, rank: int, requests: AsyncIterator[pb.PlayRequest], context: Context) -> None:
        play, ticket = Play(self._environment, self._record), self._seats.request(rank)
        try:
            while not ticket.done():
                await notice()
                await asyncio.wait([ticket], timeout=NOTICE_EVERY_SECONDS)
            await context.write(await play.start(task))
            async for request in requests:
                observation = await self._answer(play, request, context)
                await context.write(observation)
                if observation.done:
                    return
        finally:
            # In a task of its own, which the client's leaving cannot cancel.
            closing = asyncio.create_task(self._close(play, ticket))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    async def _answer(self, play: Play, request: pb.PlayRequest, context: Context) -> pb.Observation:
        match request.WhichOneof("request"):
            case "reply":
                return await play.step(convert.read_reply(request.reply))
            case "baseline" if request.baseline.policy in self._description.baselines:
                return await play.baseline(request.baseline)
            case "baseline":
                await context.abort(grpc.StatusCode.UNIMPLEMENTED, "the environment has no such policy")
            case "finish":
                return await play.finish(pb.Observation())
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "expected a reply; a Play stream carries one task")

    async def _close(self, play: Play, ticket: asyncio.Future[None]) -> None:
        try:
            await play.close()
        finally:
            self._seats.release(ticket)


class Failures:
    """Turns exceptions into statuses. One bug fails hundreds of calls, so each is logged once."""

    def __init__(self) -> None:
        self._logged: set[tuple[object, ...]] = set()

    @contextlib.asynccontextmanager
    async def ending(self, context: Context, what: str, task: pb.Task) -> AsyncIterator[None]:
        """Ends the call with the status of any exception."""
        try:
            yield
        except DivergedError as error:
            # The learner allows an episode more losses than failures.
            log.warning("%s of `%s`, seed %d, is played anew: %s", what, task.scenario, task.seed, error)
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except (Exception, asyncio.CancelledError) as error:
            # A call that was aborted is done. The user's code can raise CancelledError too, by awaiting something
            # that was cancelled.
            if context.done() or ((current := asyncio.current_task()) and current.cancelling()):
                raise
            path = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__))
            if (kind := (type(error), *path)) not in self._logged:
                self._logged.add(kind)
                message = "%s of `%s`, seed %d, failed. This is logged once."
                log.error(message, what, task.scenario, task.seed, exc_info=error)
            await context.abort(grpc.StatusCode.INTERNAL, status_text(error))


def notify_through(context: Context, waiting: object) -> None:
    """Has `notice` send `waiting` to this call's client."""
    # Several of an episode's calls may wait at once, and a stream takes one write at a time.
    writing = asyncio.Lock()

    async def notify() -> None:
        async with writing:
            await context.write(waiting)

    NOTIFY.set(notify)
