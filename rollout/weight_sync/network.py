"""Listening on one address alone, and finding the address by which peers reach this process."""

import socket

from torch import distributed as dist

LOOPBACK = "127.0.0.1"
ONE_NODE = ""
"""Stands for the host of a group whose members share a node, and so keep to loopback."""


def listen(host: str) -> socket.socket:
    """On a free port of `host` alone."""
    return socket.create_server((host or LOOPBACK, 0), family=_family(host), backlog=socket.SOMAXCONN)


def open_store(host: str) -> dist.TCPStore:
    """Left to itself, a store would listen on every interface."""
    listener = listen(host)
    host, port = host or LOOPBACK, listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def own_address_towards(host: str, port: int) -> str:
    with socket.socket(_family(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # looks up the route, and sends nothing
        return probe.getsockname()[0]
