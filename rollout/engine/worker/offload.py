"""Where one rank's weights are, and which of its memory is mapped: awake, asleep, and while an update arrives."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch

from ...device.arena import Arena
from ...device.host_memory import taking_host_memory
from ...device.stream import Stream
from ...weights.store import Weights
from ..core.host_cache import HostCache


class RankWeights(NamedTuple):
    live: Weights
    staging: Weights | None
    """For updates that arrive during generation."""
    drafter: Weights | None
    """A draft model's or an MTP head's. No update need bring them back, so they survive every sleep."""


class PreservedArena:
    """An arena whose contents wait in host memory while it is unmapped."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._saved: torch.Tensor | None = None

    def map(self) -> None:
        self.arena.map()
        if self._saved is not None:
            self.arena.bytes.copy_(self._saved)

    def commit(self) -> None:
        """Until now, `unmap` would have undone what has been written since `map`."""
        self._saved = None

    def unmap(self) -> None:
        if self._saved is None:
            self._saved = self.arena.bytes.to("cpu", copy=True)
        self.arena.unmap()


class WeightOffloader:
    """Its methods run on the thread that has made `stream` active. Those that move weights need the loop paused."""

    def __init__(self, weights: RankWeights, working: Iterable[Arena | HostCache], stream: Stream) -> None:
        """`working` is the memory that generating needs beside the weights. Its contents need not be kept."""
        (self._live, self._staging, drafter), self._stream = weights, stream
        staged = (self._staging, self._staging and self._staging.optional)
        self._working = [*working, *(each.arena for each in staged if each)]
        self._drafter = PreservedArena(drafter.arena) if drafter else None
        self.location: Literal["device", "host", "nowhere"] = "device"
        self._host: Arena | None = None
        self._keeps_host = False
        """Pinning takes about a second for every 2 GB, so memory that a sleep has used is kept for the next."""

    def target(self, partial: bool, staged: bool) -> Weights:
        """Where an update is to be written."""
        if self._staging and staged:
            if partial:
                _copy(self._staging.arena, self._live.arena)
            _copy_optional(self._staging, self._live)
            return self._staging
        self._map_weights(with_values=partial)
        return self._live

    def commit(self, staged: bool, asleep: bool) -> None:
        """What an update or `restore` has put on the device becomes the weights."""
        if self._staging and staged:
            _copy(self._live.arena, self._staging.arena)
            _copy_optional(self._live, self._staging)
        if self._drafter:
            self._drafter.commit()
        self.location = "device"
        self.release_unused(asleep)

    def reserve_host_memory(self, seconds: float) -> None:
        if self.location == "device" and not self._host:
            with taking_host_memory(size := len(self._live.arena.bytes), seconds):
                self._host = Arena(size, torch.device("cpu"), pinned_for=self._stream.device)
                if self._stream.device.type == "cpu":  # pages that are not pinned count only once they are touched
                    self._host.bytes.zero_()

    def offload(self, keep_weights: bool, memory_is_short: bool) -> None:
        """If host `memory_is_short`, the weights give theirs back when they wake."""
        if not keep_weights:
            self.location = "nowhere"
        elif self.location == "device" and self._host:
            _copy(self._host, self._live.arena)
            self.location, self._keeps_host = "host", self._stream.device.type == "cuda" and not memory_is_short
        for arena in self._working:  # while that copy runs
            arena.unmap()
        self.release_unused(asleep=True)

    def restore(self) -> None:
        self._map_weights(with_values=True)
        for arena in self._working:  # while the weights are copied
            arena.map()
        self._stream.synchronize()

    def release_unused(self, asleep: bool) -> None:
        self._stream.synchronize()
        if self.location != "host" and not self._keeps_host:
            self._host = None
        if asleep:
            for arena in self._working + ([] if self.location == "device" else [self._live.arena]):
                arena.unmap()
            if self._drafter:
                self._drafter.unmap()
            if self._stream.device.type == "cuda":
                torch.cuda.empty_cache()

    def close(self) -> None:
        for arena in (self._live.arena, *self._working, *([self._drafter.arena] if self._drafter else [])):
            arena.unmap()
        self._host = self._drafter = None

    def _map_weights(self, with_values: bool) -> None:
        self._live.arena.map()
        if self._drafter:
            self._drafter.map()
        if with_values and self._host and self.location == "host":
            _copy(self._live.arena, self._host)


def _copy_optional(target: Weights, source: Weights) -> None:
    if target.optional and source.optional:
        _copy(target.optional.arena, source.optional.arena)


def _copy(target: Arena, source: Arena) -> None:
    target.bytes.copy_(source.bytes, non_blocking=True)
