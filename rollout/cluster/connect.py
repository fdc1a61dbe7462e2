"""Joining a Ray cluster, and handing its address and actors to other processes."""

import ipaddress
import logging
import os
import socket
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import ray
from ray import cloudpickle

from ..distributed.network import ONE_NODE, own_address_towards
from ..errors import PlacementError
from .local_ray import STARTING, kept_local, start_local_ray
from .nodes import SCHEDULING_SECONDS, live_nodes, own_node, ray_context
from .ray_internals import client_address, is_client

_CONNECT_SECONDS = 30


def ensure_ray(address: str | None = None, **options: Any) -> None:
    """Keep the caller's Ray; else join the one at `address` or `RAY_ADDRESS`; else start a local one.

    `options` go to `ray.init`.
    """
    with STARTING:
        if ray.is_initialized():
            return
        if not (address := address or os.environ.get("RAY_ADDRESS")) or address == "local":
            start_local_ray(**options)
            return
        try:
            if endpoint := _endpoint(address):  # Ray would try a closed port for minutes
                socket.create_connection(endpoint, _CONNECT_SECONDS).close()
            with kept_local() if is_loopback(address) else nullcontext():
                ray.init(address, logging_level=logging.WARNING, **options)
        except OSError as error:
            raise PlacementError(f"cannot reach the Ray cluster at {address}: {error}") from error


def _endpoint(address: str) -> tuple[str, int] | None:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    return (host.strip("[]"), int(port)) if host and port.isdecimal() and int(port) < 1 << 16 else None


def is_loopback(address: str) -> bool:
    """Whether a cluster at this `host:port` is out of other machines' reach."""
    try:
        return ipaddress.ip_address((_endpoint(address) or [""])[0]).is_loopback
    except ValueError:
        return False


def own_cluster() -> str:
    """The address by which a process like this one joins."""
    return client_address() if is_client() else ray_context().gcs_address


def address_for(nodes: set[str]) -> str:
    """The address at which these nodes reach this process, or `ONE_NODE` if it is on the only one."""
    others = nodes if is_client() else nodes - {own_node()}
    if not others:
        return ONE_NODE
    addresses = [entry["NodeManagerAddress"] for node, entry in live_nodes().items() if node in others]
    return own_address_towards(addresses[0], 1) if addresses else ONE_NODE


def seal(actors: list[Any]) -> bytes:
    return _in_cluster(cloudpickle.dumps, actors)


def unseal(sealed: bytes) -> list[Any]:
    return _in_cluster(cloudpickle.loads, sealed)


def _in_cluster(function: Callable[[Any], Any], argument: Any) -> Any:
    """A `ray://` client has only stand-ins for actor handles."""
    if not is_client():
        return function(argument)
    task: Any = ray.remote(lambda value: function(value)).options(num_cpus=0)
    return ray.get(task.remote(argument), timeout=SCHEDULING_SECONDS)
