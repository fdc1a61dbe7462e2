"""Listening on one address alone, and finding the address by which peers reach this process."""

import socket
from collections.abc import Callable
from typing import Any, TypeVar

from torch import distributed as dist

LOOPBACK = "127.0.0.1"
ONE_NODE = ""
"""Stands for the host of a group whose members share a node, and so keep to loopback."""

_Result = TypeVar("_Result")


def bare(host: str) -> str:
    """The host as sockets take it: an IPv6 address loses its brackets."""
    return host.strip("[]") or LOOPBACK


def listen(host: str, port: int = 0) -> socket.socket:
    """On `host` alone. Port 0 is any free one."""
    return _try_each(host, port, lambda family, at: socket.create_server(at, family=family, backlog=socket.SOMAXCONN))


def is_own(host: str) -> bool:
    """Whether it is an address or a name of this machine."""
    try:
        listen(host).close()
    except ConnectionError:
        return False
    return True


def open_store(host: str, port: int = 0) -> dist.TCPStore:
    """Left to itself, a store would listen on every interface."""
    listener = listen(host, port)
    host, port = _own_address(listener), listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def own_address_towards(host: str, port: int) -> str:
    def look_up_route(family: socket.AddressFamily, address: Any) -> str:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # sends nothing
            return _own_address(probe)

    return _try_each(host, port, look_up_route)


def _own_address(bound: socket.socket) -> str:
    """With the scope, which a link-local address needs."""
    return socket.getnameinfo(bound.getsockname(), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0]


def _try_each(host: str, port: int, use: Callable[[socket.AddressFamily, Any], _Result]) -> _Result:
    """Uses the first address of `host` that works. IPv4 goes first, so that all peers choose the same family."""
    try:
        found = socket.getaddrinfo(bare(host), port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise ConnectionError(f"cannot resolve the host name {host!r}: {error}") from error
    failures = []
    for family, *_, address in sorted(found, key=lambda entry: entry[0] != socket.AF_INET):
        try:
            return use(family, address)
        except OSError as error:
            failures.append(f"{address[0]}: {error}")
    raise ConnectionError(f"cannot use any address of {bare(host)}: {'; '.join(failures)}")
