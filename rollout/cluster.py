"""Starting a Ray that keeps to itself, or joining the caller's."""

import atexit
import ipaddress
import logging
import os
import shutil
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

from .errors import PlacementError
from .nodes import SCHEDULING_SECONDS, live_nodes, own_node, ray_context
from .weight_sync.transports import ONE_NODE, own_address_towards, temporary_environment

_STARTING = threading.RLock()
_CONNECT_SECONDS = 30


def start_local_ray(**options: Any) -> Any:
    """Like `ray.init`, but the new cluster listens on loopback only and contacts nothing outside.

    By default Ray listens on every interface, and its head probes cloud metadata addresses even with usage
    statistics off. The caller's environment is left as it was.
    """
    runtime_env = dict(options.pop("runtime_env", None) or {})
    runtime_env["env_vars"] = {"HOME": str(Path.home()), **runtime_env.get("env_vars", {})}
    options = {"include_dashboard": False, "logging_level": logging.WARNING, **options}
    with kept_local():
        return _on_a_lasting_thread(partial(ray.init, "local", runtime_env=runtime_env, **options))


@contextmanager
def kept_local() -> Iterator[None]:
    """Ray's processes that start in here, and this process if it connects, keep to loopback."""
    # The head skips its probes if its home has a cluster config, so it gets a home of its own that has one.
    home, head_home = Path.home(), Path(tempfile.mkdtemp(prefix="rollout-ray-"))
    atexit.register(shutil.rmtree, head_home, ignore_errors=True)
    (head_home / "ray_bootstrap_config.yaml").write_text("{}")
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = {
        "HOME": str(head_home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    ensure_token_if_auth_enabled()  # in the real home, where other processes that join will look for it
    if (token := home / ".ray" / "auth_token").exists():
        environment["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(token))

    with _STARTING, temporary_environment(environment):
        # This process read the variable when it imported Ray.
        before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        try:
            yield
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = before


def _on_a_lasting_thread(start: Callable[[], Any]) -> Any:
    """Linux kills Ray's processes when the thread that started them ends."""
    if threading.current_thread() is threading.main_thread():
        return start()
    started: Future = Future()

    def run() -> None:
        try:
            started.set_result(start())
        except BaseException as error:
            started.set_exception(error)
        else:
            threading.Event().wait()

    threading.Thread(target=run, name="rollout-ray", daemon=True).start()
    return started.result()


def ensure_ray(address: str | None = None) -> None:
    """Keep the caller's Ray; else join the one at `address` or `RAY_ADDRESS`; else start a local one."""
    with _STARTING:
        if ray.is_initialized():
            return
        if not (address := address or os.environ.get("RAY_ADDRESS")) or address == "local":
            start_local_ray()
            return
        try:
            if endpoint := _endpoint(address):  # Ray would try a closed port for minutes
                socket.create_connection(endpoint, _CONNECT_SECONDS).close()
            with kept_local() if is_loopback(address) else nullcontext():
                ray.init(address, logging_level=logging.WARNING)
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


def is_client() -> bool:
    return ray.util.client.ray.is_connected()


def own_cluster() -> str:
    """The address by which a process like this one joins."""
    if is_client():
        return f"ray://{ray.util.client.ray.get_context().client_worker._conn_str}"
    return ray_context().gcs_address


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
