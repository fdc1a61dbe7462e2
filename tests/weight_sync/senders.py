"""Trainer ranks that only send, and faults to plant in them or in a worker. It imports little, to start quickly."""

import contextlib
import functools
import itertools
import os
import pickle
import pkgutil
import signal

import ray
import torch
from torch import distributed as dist

from rollout import RolloutError, WorkerDiedError
from rollout.weight_sync import transfer

from ..buckets import use_small_buckets

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}


@ray.remote(num_cpus=0)
class Process:
    def run(self, function, *arguments, **named):
        return function(*arguments, **named)


def join(rank, size, store_path, transport):
    """Forms a new default group, and returns this process's id."""
    use_small_buckets()
    transfer._IPC_FACTORS = ()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if transport == "nccl":  # so that NCCL accepts the worker's GPU twice
        os.environ["NCCL_HOSTID"] = f"trainer-{os.getpid()}"
    torch.zeros(1, device=DEVICE)
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.FileStore(store_path, size), rank=rank, world_size=size)
    return os.getpid()


@functools.cache
def handle(sealed):
    return pickle.loads(sealed)


def on_device(value):
    if isinstance(value, torch.Tensor):
        return value.to(DEVICE)
    return type(value)(value.tensor.to(DEVICE), value.offsets)


def call(sealed, method, *arguments, **named):
    """A method of the pool, with all ranks. An error is returned, so that those of all ranks can be compared."""
    try:
        return getattr(handle(sealed), method)(*arguments, group=dist.group.WORLD, **named)
    except (RolloutError, KeyboardInterrupt) as error:
        return error


def update(sealed, items, lazy=True, **named):
    def source():
        for name, value in items:
            if ON_GPU:  # as DeepSpeed's gathers do; it waits for any broadcast under way
                torch.cuda.synchronize()
            yield name, on_device(value)

    return call(sealed, "update_weights", source() if lazy else list(source()), **named)


def worker_pid(pool):
    """None while the handle reaches no worker."""
    with contextlib.suppress(WorkerDiedError):
        return (handle(pool) if isinstance(pool, bytes) else pool).workers()[0].pid


def forget_channels(sealed):
    handle(sealed)._connection()._sender.close()


def plant(where, nth, how, trace, synchronize=False):
    """The `nth` call of a method, from now on, raises or signals its own process. It first creates the file `trace`."""
    path, name = where.rsplit(".", 1)
    owner, calls = pkgutil.resolve_name(f"rollout.{path}"), itertools.count(1)
    original = getattr(owner, name)

    @functools.wraps(original)
    def faulty(*arguments):
        if next(calls) == nth:
            setattr(owner, name, original)
            if synchronize and ON_GPU:  # NCCL may have only queued the earlier calls' work
                torch.cuda.synchronize()
            trace.touch()
            if how == "interrupt":
                raise KeyboardInterrupt
            if how == "raise":
                raise RuntimeError("a planted fault")
            signal.raise_signal(SIGNALS[how])  # after `os.kill`, this thread could run on for milliseconds
        return original(*arguments)

    setattr(owner, name, faulty)
