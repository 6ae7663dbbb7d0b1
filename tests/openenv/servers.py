"""Serves every test environment from one process, each under a path, and prints the ports: servers.py CERT KEY"""

import asyncio
import json
import socket
import sys
from typing import Any

import environments as envs
import uvicorn
from fastapi import FastAPI
from openenv.core.env_server import create_fastapi_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


def guarded(app: Any) -> Any:
    """`app` behind a proxy that wants a token and a header."""
    wanted = {(b"authorization", b"Bearer open-sesame"), (b"x-team", b"blue-sesame"), (b"x-site", b"red-sesame")}

    async def proxy(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if wanted <= {tuple(header) for header in scope["headers"]}:
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})

    return proxy


def routes() -> FastAPI:
    app = FastAPI()
    for path, environment, action, sessions in [
        ("counter", envs.Counter, envs.Move, 8),
        ("single", envs.Counter, envs.Move, 1),
        ("orders", envs.Orders, envs.Move, 1),
        ("listed", envs.Listed, envs.Move, 8),
        ("named", envs.Named, envs.Move, 8),
        ("odd", envs.Counter, envs.OddMove, 1),
        ("fragile", envs.Fragile, envs.Move, 2),
        ("broken", envs.Broken, envs.Move, 8),
        ("ungraded", envs.Ungraded, envs.Move, 8),
        ("hanging", envs.Hanging, envs.Move, 1),
        ("faulty", envs.FaultyLamp, CallToolAction, 8),
        ("stalling", envs.Stalling, envs.Move, 1),
        ("seedless", envs.Seedless, envs.Move, 16),
        ("endless", envs.Endless, envs.Move, 16),
        ("letters", envs.Letters, envs.Say, 32),
        ("lazy", envs.Lazy, envs.Say, 16),
        ("lamp", envs.Lamp, CallToolAction, 8),
    ]:
        observation = CallToolObservation if action is CallToolAction else envs.Said
        app.mount(f"/{path}", create_fastapi_app(environment, action, observation, max_concurrent_envs=sessions))
    return app


async def main(certificate: str, key: str) -> None:
    app = routes()
    listeners: dict[str, tuple[Any, dict[str, Any]]] = {
        "plain": (app, {}),
        "impatient": (app, {"ws_ping_interval": 0.2, "ws_ping_timeout": 2}),
        "secure": (guarded(app), {"ssl_certfile": certificate, "ssl_keyfile": key}),
    }
    sockets = {name: socket.create_server(("127.0.0.1", 0)) for name in listeners}
    for bound in sockets.values():
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(json.dumps({name: bound.getsockname()[1] for name, bound in sockets.items()}), flush=True)
    async with asyncio.TaskGroup() as group:
        for name, (served, settings) in listeners.items():
            config = uvicorn.Config(served, log_level="critical", lifespan="off", **settings)
            group.create_task(uvicorn.Server(config).serve([sockets[name]]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
