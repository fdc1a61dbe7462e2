"""Accepts connections without using up the file descriptors of the process, which may be a trainer's."""

import asyncio
import resource
import socket
import sys
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from .gate import SPARE

HEADER_SECONDS = 30
"""How long a new connection may stay silent. A busy client's event loop can take seconds from connecting to sending."""
_RETRY_SECONDS = 0.02


def most_connections() -> int:
    """Three quarters of the soft limit on open files."""
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft * 3 // 4


async def accept(listener: socket.socket, server: uvicorn.Server) -> None:
    """Runs until it is cancelled. Connections for which there is no room wait in the listener's backlog."""
    loop, opening = asyncio.get_running_loop(), set[asyncio.Task]()

    def protocol() -> _Protocol:
        return _Protocol(config=server.config, server_state=server.server_state, app_state=server.lifespan.state)

    listener.setblocking(False)
    while True:
        while len(server.server_state.connections) + len(opening) >= most_connections():
            await asyncio.sleep(_RETRY_SECONDS)
        try:
            connection, _ = await loop.sock_accept(listener)
        except OSError:  # the rest of the process has taken the descriptors, or the client has gone
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        opening.add(task := loop.create_task(loop.connect_accepted_socket(protocol, connection)))
        task.add_done_callback(opening.discard)


class _Protocol(H11Protocol):
    """Without a line in the log for each request."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.access_log = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._silence = self.loop.call_later(HEADER_SECONDS, transport.close)
        if len(self.connections) > most_connections() * 15 // 16:
            self.app_state = self.app_state | {SPARE: True}

    def connection_lost(self, exc: Exception | None) -> None:
        self._silence.cancel()
        super().connection_lost(exc)

    def handle_events(self) -> None:
        """When room is short, an answer ends its connection. Idle ones would keep the waiting ones out."""
        super().handle_events()
        if self.cycle:
            self._silence.cancel()
        if self.cycle and not self.cycle.response_started and len(self.connections) > most_connections() // 2:
            self.cycle.keep_alive = False
