"""Tells a worker that a client's process has died, and never takes a busy one for dead.

The client listens on a port, and the worker connects to it. The client's kernel keeps that connection up without any
Python code running, and resets it when the process ends. It is never accepted, and carries no data.
"""

import os
import socket
import weakref
from contextlib import suppress

from .network import listen

_CONNECT_SECONDS = 3
_KEEPALIVE = {socket.TCP_KEEPIDLE: 4, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 4}
"""A node that has gone resets nothing. These notice that in 12 s."""
_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def open_lifeline(host: str) -> socket.socket:
    """The client's end."""
    _listeners.add(listener := listen(host))
    return listener


def _close_inherited() -> None:
    """A forked child, such as a data loader's, must not keep its dead parent's connections up."""
    for listener in list(_listeners):
        listener.close()


os.register_at_fork(after_in_child=_close_inherited)


def connect_lifeline(address: tuple[str, int]) -> socket.socket | None:
    """The worker's end, or None if it cannot reach the client, as may be over `ray://`."""
    try:
        connected = socket.create_connection(address, _CONNECT_SECONDS)
    except OSError:
        return None
    connected.settimeout(None)
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connected.setsockopt(socket.IPPROTO_TCP, option, value)
    return connected


def await_death(connected: socket.socket) -> None:
    with connected, suppress(OSError):
        connected.recv(1)
