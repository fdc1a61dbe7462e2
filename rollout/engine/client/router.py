"""Picks a job's replica: that of an equal prompt under way or of an earlier turn, else the least loaded."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..protocol import cost
from .input_processor import Job

REMEMBERED_PROMPTS = 1 << 16


@dataclass(slots=True)
class _Affinity:
    replica: int
    key: int
    jobs: int = 0


class Router:
    """Equal prompts that are under way together share a replica, and a later turn follows the turn before it.

    A later turn is a prompt that extends the whole of an answered one. Each sample of that may be followed once,
    so neither a common system prompt nor a warm-up draws all work to one replica.
    """

    def __init__(self, replicas: int) -> None:
        self._load = [0] * replicas
        self._under_way: dict[bytes, _Affinity] = {}
        self._answered: OrderedDict[int, tuple[int, int]] = OrderedDict()
        """By a prompt's key: its replica, and how many later turns may still follow it there."""

    def place(self, jobs: list[Job], candidates: Mapping[int, int]) -> list[int]:
        """`candidates` has the replicas in order of preference, each with the load from other sessions."""
        costs: Counter[bytes] = Counter()
        for job in jobs:
            costs[job.digest] += _new_tokens(job)
        unplaced = {}
        for job in {job.digest: job for job in jobs}.values():
            affinity = self._under_way.get(job.digest)
            if affinity is None or affinity.replica not in candidates:
                if affinity:
                    self._load[affinity.replica] -= len(job.prompt)
                costs[job.digest] += len(job.prompt)  # once, since equal prompts share their prefill
                *earlier, key = _prefix_keys(job.prompt) if len(self._load) > 1 else [0]
                followed = -1 if job.scoring else self._follow(earlier)  # scoring reads nothing from the cache
                affinity = self._under_way[job.digest] = _Affinity(followed, key, affinity.jobs if affinity else 0)
            if affinity.replica in candidates:
                self._load[affinity.replica] += costs[job.digest]
            else:
                unplaced[job.digest] = affinity
        # The largest groups go first, so that the small ones can even out what those leave.
        for digest in sorted(unplaced, key=costs.__getitem__, reverse=True):
            replica = unplaced[digest].replica = min(candidates, key=lambda each: self._load[each] + candidates[each])
            self._load[replica] += costs[digest]
        for job in jobs:
            self._under_way[job.digest].jobs += 1
        return [self._under_way[job.digest].replica for job in jobs]

    def release(self, job: Job, replica: int, answered: bool = True) -> None:
        self._load[replica] -= _new_tokens(job)
        affinity = self._under_way[job.digest]
        affinity.jobs -= 1
        if not affinity.jobs:
            del self._under_way[job.digest]
            self._load[affinity.replica] -= len(job.prompt)
        if answered and not job.scoring:
            before, turns = self._answered.pop(affinity.key, (replica, 0))
            self._answered[affinity.key] = replica, len(job.starts) + (turns if before == replica else 0)
            if len(self._answered) > REMEMBERED_PROMPTS:
                self._answered.popitem(last=False)

    def _follow(self, keys: list[int]) -> int:
        """The replica of the turn before, or -1."""
        if (key := next(filter(self._answered.__contains__, reversed(keys)), None)) is None:
            return -1
        replica, turns = self._answered.pop(key)
        if turns > 1:
            self._answered[key] = replica, turns - 1
        return replica


def _new_tokens(job: Job) -> int:
    return cost(job) - len(job.prompt)


def _prefix_keys(prompt: array) -> list[int]:
    """A 64-bit hash of every prefix. A collision can cost a cache hit, and nothing else."""
    factors = np.random.default_rng(0).integers(2**63, size=len(prompt))
    return ((np.asarray(prompt) + 1) * factors).cumsum().tolist()
