"""Trainer ranks as Ray actors."""

import contextlib
import os
import sys
from datetime import timedelta

import ray
import torch
from torch import distributed as dist

from ..buckets import use_small_buckets, use_small_checksum_rows


def become_rank(rank, size, store_path):
    """Gives this process a default process group, and what DeepSpeed looks for in the environment."""
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]  # for ninja
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size), PATH=path)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_HOSTID=f"trainer-{rank}")  # so that the ranks and a worker may share a GPU
    use_small_buckets()
    backend, store = "nccl" if torch.cuda.is_available() else "gloo", dist.FileStore(store_path, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(minutes=3))


@ray.remote(num_cpus=0)
class Rank:
    """Runs the functions that it is given."""

    def __init__(self, rank, size, store_path):
        become_rank(rank, size, store_path)
        use_small_checksum_rows()

    def run(self, function, *arguments, **named):
        return function(*arguments, **named)


@contextlib.contextmanager
def two_ranks(actor_class, folder):
    ranks = [actor_class.remote(rank, 2, str(folder / "store")) for rank in range(2)]
    try:
        yield ranks
    finally:
        for rank in ranks:
            ray.kill(rank)
