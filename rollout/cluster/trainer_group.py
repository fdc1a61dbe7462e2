"""One pool for all ranks of a trainer: rank 0 starts it, and the others get copies."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
import torch
from torch import distributed as dist

from ..common.deadline import Deadline
from ..distributed.rank_sync import RankSync
from ..engine.client.session import ClientSession
from ..engine.protocol import ReplicaApi
from ..errors import ConfigError, PlacementError, RolloutError
from ..weight_sync.transports import gpu_uuid
from .connect import ensure_ray, is_loopback, own_cluster
from .nodes import own_node
from .placement import Device
from .startup import within_start_timeout

PATIENCE_SECONDS = 30
"""For how long rank 0's `close` waits for ranks that neither close nor generate."""


def on_all_ranks(group: dist.ProcessGroup, deadline: Deadline, step: Callable[[], Any]) -> list[Any]:
    """Every rank's result of `step`, or the same error on all."""

    def guarded() -> Any:
        try:
            return step()
        except RolloutError:
            raise
        except Exception as error:
            raise PlacementError(f"cannot start the pool: {type(error).__name__}: {error}") from error

    with within_start_timeout():
        return RankSync(group, "RolloutPool", deadline).hold(guarded)


def require_same_arguments(described: list[str]) -> None:
    for rank, other in enumerate(described):
        if other != described[0]:
            raise ConfigError(f"all ranks must ask for the same pool, but 0 has {described[0]}, and {rank} has {other}")


def join_one_cluster(group: dist.ProcessGroup, deadline: Deadline) -> list[Device]:
    """Brings all ranks into the Ray of rank 0, and returns the device of each."""

    def host() -> tuple[str, str] | None:
        if group.rank():
            return None
        ensure_ray()
        return own_cluster(), socket.gethostname()

    def join(address: str, host_name: str) -> tuple[str, str]:
        if is_loopback(address) and not ray.is_initialized() and socket.gethostname() != host_name:
            raise PlacementError(
                f"rank 0 has a Ray of its own on {host_name}, which {socket.gethostname()} cannot reach; "
                "start a Ray cluster on all of the trainer's nodes, and set RAY_ADDRESS"
            )
        ensure_ray(address)
        return _own_gpu(group) or "cpu", own_node()

    first = on_all_ranks(group, deadline, host)[0]
    return [Device(*place) for place in on_all_ranks(group, deadline, partial(join, *first))]


def await_other_ranks(session: ClientSession, others: list[str]) -> None:
    """Rank 0 may finish first, and must not take the workers from the other ranks' sessions."""
    patience = Deadline(PATIENCE_SECONDS)
    with contextlib.suppress(RolloutError):
        while patience.left and not session.forked:
            answers = session.replicas.ask(lambda client: client.call(ReplicaApi.session_status, others))
            departed, busy = zip(*answers.values(), strict=True)
            if not set(others).difference(*departed):
                return
            patience = Deadline(PATIENCE_SECONDS) if any(busy) else patience
            time.sleep(0.05)


def _own_gpu(group: dist.ProcessGroup) -> str | None:
    if not torch.cuda.is_available():
        return None
    if group.bound_device_id is not None:
        return gpu_uuid(group.bound_device_id)
    if torch.cuda.is_initialized():
        return gpu_uuid(torch.device("cuda", torch.cuda.current_device()))
    return gpu_uuid(torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()))
