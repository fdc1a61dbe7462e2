"""`rollout serve`: a server in a process that owns its pool. `rollout/__main__.py` has the flags."""

import os
import resource
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from typing import Any

from ..cluster.connect import ensure_ray
from ..cluster.local_ray import start_local_ray
from ..cluster.placement import Device, PlacementArgs
from ..cluster.reservation import Reservation
from ..engine.options import Options
from ..errors import ConfigError, RolloutError
from ..pool import RolloutPool
from .app import create_app
from .background import Server, listen
from .options import ServerOptions

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_INTERFACE = "NCCL_SOCKET_IFNAME"
_OPEN_FILES = 1 << 17


def run(model: str, host: str, port: int, **flags: Any) -> int:
    """Serves until SIGTERM or Ctrl-C, and returns the exit status. `flags` has the names of the Python options."""
    try:
        with ExitStack() as stack:
            try:
                print(f"Serving {model} at {_start(stack, model, host, port, flags).url}", flush=True)
                threading.Event().wait()
            except (KeyboardInterrupt, SystemExit):  # while Ray starts, its own handler of SIGTERM raises the second
                for number in _SIGNALS:  # another must not cut the closing short
                    signal.signal(number, signal.SIG_IGN)
    except RolloutError as error:
        print(f"rollout serve: {error}", file=sys.stderr)
        return 1
    return 0


def _start(stack: ExitStack, model: str, host: str, port: int, flags: dict[str, Any]) -> Server:
    """What can be wrong with the flags or the port shows before the model is loaded."""
    server_options = {"model_name": model} | _take(flags, ServerOptions)
    engine_options = _take(flags, Options)
    parsed = ServerOptions.parse(server_options)
    Options.parse(model, engine_options)
    ranks, replicas = flags.pop("tensor_parallel_size"), flags.pop("data_parallel_size", None)
    devices = [_device(name) for name in flags.pop("devices", ())]
    if devices and replicas and len(devices) != ranks * replicas:
        raise ConfigError(f"{replicas} replicas of {ranks} workers need {ranks * replicas} devices, not {len(devices)}")
    listener = stack.enter_context(listen(host, port, anywhere=bool(parsed.api_key or parsed.trusted_network)))

    _allow_many_connections()
    _connect_to_ray()
    if not devices and replicas and replicas > 1:
        devices = [device for _ in range(replicas) for device in _reserve_replica(stack, ranks)]
    pool = RolloutPool(model, devices=devices or None, tensor_parallel_size=ranks, **flags, **engine_options)
    return stack.enter_context(Server(create_app(stack.enter_context(pool), **server_options), listener))


def _take(flags: dict[str, Any], kind: Any) -> dict[str, Any]:
    return {name: flags.pop(name) for name in kind.__dataclass_fields__ if name in flags}


def _device(name: str) -> Device:
    gpu, _, node = name.partition("@")
    return Device(int(gpu) if gpu.isdecimal() else gpu, node or None)


def _allow_many_connections() -> None:
    """Each takes a file descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES) if hard > 0 else _OPEN_FILES, hard))


def _connect_to_ray() -> None:
    """A local Ray keeps NCCL to loopback, unless the operator names the interface that leads to the trainer."""
    if os.environ.get(_INTERFACE) and os.environ.get("RAY_ADDRESS", "local") in ("", "local"):
        start_local_ray(runtime_env={"env_vars": {_INTERFACE: os.environ[_INTERFACE]}})
    ensure_ray()
    for number in _SIGNALS:  # Ray has taken SIGTERM, and a script's background job starts with SIGINT ignored
        signal.signal(number, signal.default_int_handler)


def _reserve_replica(stack: ExitStack, ranks: int) -> list[Device]:
    """By itself a pool would reserve the GPUs of one replica only."""
    stack.callback((reservation := Reservation()).holders.clear)  # they hold the GPUs while their handles live
    (placements,) = PlacementArgs(tensor_parallel_size=ranks).plan(reservation)
    return [Device(placement.gpu, placement.node) for placement in placements]
