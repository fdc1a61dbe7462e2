import itertools

import pytest
import ray
import torch

from . import senders


@pytest.fixture(autouse=True)
def small_buckets(small_buckets):
    """Every test here has them."""


class Trainer:
    """Two ranks that send over `transport`."""

    def __init__(self, transport, folder):
        self.transport, self._stores = transport, (str(folder / str(number)) for number in itertools.count())
        self.ranks = [senders.Process.remote() for _ in range(2)]
        self._spare = senders.Process.remote()
        self.regroup()

    def regroup(self):
        store = next(self._stores)
        self.pids = self.each(senders.join, [(rank, 2, store, self.transport) for rank in range(2)])

    def replace(self, rank):
        self.ranks[rank], self._spare = self._spare, senders.Process.remote()
        self._spare.run.remote(senders.on_device, torch.zeros(1))  # its imports run meanwhile
        self.regroup()

    def start(self, function, arguments, **named):
        return [rank.run.remote(function, *own, **named) for rank, own in zip(self.ranks, arguments, strict=False)]

    def each(self, function, arguments, **named):
        return ray.get(self.start(function, arguments, **named))


@pytest.fixture(scope="module", params=["ipc", "nccl"] if senders.ON_GPU else ["gloo"])
def trainer(request, local_ray, tmp_path_factory):
    trainer = Trainer(request.param, tmp_path_factory.mktemp("stores"))
    yield trainer
    for process in (*trainer.ranks, trainer._spare):
        ray.kill(process)
