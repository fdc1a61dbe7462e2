"""Picks the replica for each job: one whose cache holds its prompt, else the one with the least to do."""

from array import array
from collections import OrderedDict
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from .jobs import Job

Replica = TypeVar("Replica", bound=Hashable)

REMEMBERED_PROMPTS = 1 << 16


@dataclass(slots=True)
class _Home(Generic[Replica]):
    replica: Replica
    key: int
    jobs: int = 0


class Router(Generic[Replica]):
    """Equal prompts that are under way together share a replica, and a later turn follows the turn before it.

    A later turn is a prompt that extends the whole of an answered one. Each sample of that may be followed once,
    so neither a common system prompt nor a warm-up draws all work to one replica.
    """

    def __init__(self, replicas: Collection[Replica]) -> None:
        self._load = dict.fromkeys(replicas, 0)
        self._under_way: dict[bytes, _Home[Replica]] = {}
        self._answered: OrderedDict[int, tuple[Replica, int]] = OrderedDict()
        """By a prompt's key: its replica, and how many later turns may still follow it there."""

    def place(self, job: Job, alive: Collection[Replica]) -> Replica:
        home = self._under_way.get(job.digest)
        if home is None or home.replica not in alive:
            *earlier, key = _prefix_keys(job.prompt) if len(self._load) > 1 else [0]
            replica = None if job.scoring else self._follow(earlier)  # scoring reads nothing from the cache
            if replica is None or replica not in alive:
                replica = min(alive, key=self._load.__getitem__)
            home = self._under_way[job.digest] = _Home(replica, key, home.jobs if home else 0)
        home.jobs += 1
        self._load[home.replica] += _cost(job)
        return home.replica

    def release(self, job: Job, replica: Replica) -> None:
        self._load[replica] -= _cost(job)
        home = self._under_way[job.digest]
        home.jobs -= 1
        if not home.jobs:
            del self._under_way[job.digest]
        if not job.scoring:
            before, turns = self._answered.pop(home.key, (replica, 0))
            self._answered[home.key] = replica, len(job.starts) + (turns if before == replica else 0)
            if len(self._answered) > REMEMBERED_PROMPTS:
                self._answered.popitem(last=False)

    def _follow(self, keys: list[int]) -> Replica | None:
        if (key := next(filter(self._answered.__contains__, reversed(keys)), None)) is None:
            return None
        replica, turns = self._answered.pop(key)
        if turns > 1:
            self._answered[key] = replica, turns - 1
        return replica


def _cost(job: Job) -> int:
    return len(job.prompt) + len(job.starts) * (job.max_length - len(job.prompt))


def _prefix_keys(prompt: array) -> list[int]:
    """A 64-bit hash of every prefix. A collision can cost a cache hit, and nothing else."""
    factors = np.random.default_rng(0).integers(2**63, size=len(prompt))
    return ((np.asarray(prompt) + 1) * factors).cumsum().tolist()
