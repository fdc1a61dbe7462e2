"""Every private name of Ray that we use. Each is looked up when it is needed, so a rename costs only its feature."""

import functools
import logging
import pkgutil
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from operator import attrgetter
from typing import Any

import ray

from ..errors import RolloutError

_KV = "ray.experimental.internal_kv:_internal_kv"
_warn_once = functools.cache(logging.getLogger("rollout").warning)


def _look_up(name: str, owner: Any) -> Any:
    return pkgutil.resolve_name(name) if owner is None else attrgetter(name)(owner)


def _get(name: str, feature: str, owner: Any = None, *, required: bool = True) -> Any:
    """`module:attribute`, or an attribute of `owner`. If it is gone and not `required`, warns and returns None."""
    try:
        return _look_up(name, owner)
    except Exception:  # Ray's client raises a bare one for a name that it lacks
        message = f"{feature} needs {name}, which Ray {ray.__version__} lacks; upgrade rollout, or install an older Ray"
    if required:
        raise RolloutError(message)
    _warn_once(message)
    return None


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray reads `RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER` on import, so this process needs the constant changed."""
    module, feature = "ray._private.ray_constants", "keeping a local Ray on loopback"
    before, constants = _get(f"{module}:ENABLE_RAY_CLUSTER", feature), _get(module, feature)
    constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = before


def ensure_auth_token() -> None:
    name = "ray._private.authentication.authentication_token_setup:ensure_token_if_auth_enabled"
    if ensure := _get(name, "making a token for RAY_AUTH_MODE=token", required=False):
        ensure()


def shutdown_lock() -> AbstractContextManager:
    """While it is held, no other thread can shut Ray down."""
    name = "ray._private.worker:_connect_or_shutdown_lock"
    return _get(name, "calling ray.shutdown() while a pool is in use", required=False) or nullcontext()


def mute_sigterm_warning() -> None:
    """Off the main thread, `ray.init` warns that it cannot handle SIGTERM."""
    logging.getLogger("ray._private.worker").addFilter(lambda record: "SIGTERM" not in record.getMessage())


def is_client() -> bool:
    """Whether this process has joined over `ray://`, where object references have a class of their own."""
    if connected := _get("ray.util.client:ray.is_connected", "a quick test for ray://", required=False):
        return connected()
    return ray.is_initialized() and type(ray.put(None)) is not ray.ObjectRef


def client_address() -> str:
    feature = "pickling a pool over ray://"
    return "ray://" + _get("client_worker._conn_str", feature, _get("ray.util.client:ray.get_context", feature)())


def actor_id(actor: Any) -> str:
    """A handle has no public attribute for it, but prints it."""
    return re.findall("[0-9a-f]{32}", repr(actor))[-1]


def ready_method(actor: Any) -> Any:
    """The method that every actor answers once its process runs, or None."""
    return _get("__ray_ready__", "an early error for a worker that Ray cannot schedule", actor, required=False)


def call_method(actor: Any) -> Any:
    """The method by which any actor runs a function, to which it passes its instance."""
    return _get("__ray_call__", "asking a trainer's worker for its GPU", actor)


def kv_functions(*, required: bool) -> tuple[Any, Any]:
    """`put` and `get` of the cluster's key-value store. Neither is of use without the other."""
    put, get = (_get(f"{_KV}_{verb}", "restarting a replica", required=required) for verb in ("put", "get"))
    return (put, get) if put and get else (None, None)


def kv_delete(prefix: bytes, namespace: str) -> None:
    if delete := _get(f"{_KV}_del", "erasing a closed pool's records", required=False):
        delete(prefix, del_by_prefix=True, namespace=namespace)


def nccl_communicators(group_name: str) -> Iterator[Any]:
    feature = "aborting a group of ray.util.collective"
    group = _get("ray.util.collective:get_group_handle", feature)(group_name)
    return chain(*_get("_dev_comm_map", feature, group).values())
