"""Runs the app in a thread of the caller's process."""

import asyncio
import atexit
import os
import socket
from typing import Any, Self

import uvicorn
from fastapi import FastAPI

from ..common import validate
from ..common.deadline import ANSWER_SECONDS, Deadline, in_thread
from ..engine.client.engine_client import EngineClient
from ..errors import ConfigError
from .app import create_app
from .connections import accept
from .guard import is_loopback

_BACKLOG = 1 << 16
_KEEP_ALIVE_SECONDS = 3600
"""Clients must be the ones to close an idle connection, or a request that they send just then is lost."""
_SHUTDOWN_SECONDS = 5
"""How long the last answers may take to leave."""


def serve(
    engine: EngineClient,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    api_key: str | None = None,
    model_name: str | None = None,
    **options: Any,
) -> "Server":
    """Serve an `Engine` or a pool from a background thread. Port 0 is any free one. See docs/server.md."""
    app = create_app(engine, api_key=api_key, model_name=model_name, **options)
    return Server(app, listen(host, port, anywhere=bool(api_key or options.get("trusted_network"))))


def listen(host: str, port: int, *, anywhere: bool) -> socket.socket:
    """Without `anywhere`, the address must be a loopback one."""
    port = validate.integer(ConfigError, "port", port, 0, 65_535)
    if not isinstance(host, str) or not host:
        raise ConfigError(f"host must be a name or an address, such as '127.0.0.1', but is {host!r:.80}")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not anywhere and not is_loopback(str(address[0])):
            raise ConfigError(
                f"host={host!r} can be reached from other machines; give an api_key, or trusted_network=True if "
                "everyone on the network may use the model"
            )
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


class Server:
    """A running server. `url` has no path. Closing it leaves the engine open."""

    def __init__(self, app: FastAPI, listener: socket.socket) -> None:
        self.url, self._pid = _url_of(listener), os.getpid()
        config = _Config(
            app,
            http="h11",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        self._server = _Uvicorn(config)
        self._running = in_thread(lambda: asyncio.run(self._server.serve([listener])), name="rollout-server")
        atexit.register(self.close)
        try:
            Deadline(ANSWER_SECONDS).poll(lambda: self._server.started or self._running.done(), "the server to start")
            if self._running.done():
                self._running.result()
        except BaseException:
            self.close()
            listener.close()
            raise

    def close(self) -> None:
        """Stop listening, and end the requests under way with the tokens that they have. It may be called again."""
        atexit.unregister(self.close)
        self._server.should_exit = True
        if os.getpid() == self._pid:  # a forked child has no such thread
            self._running.exception(ANSWER_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Uvicorn(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        assert sockets
        self._accepting = asyncio.create_task(accept(sockets[0], self))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.config.app.state.server.gate.shut_down()  # type: ignore[union-attr]
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown(sockets)
        for connection in list(self.server_state.connections):  # those whose clients have stopped reading
            connection.transport.abort()


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """The loggers belong to the caller, who may run a uvicorn too."""


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        return f"http://{socket.gethostname()}:{port}"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
