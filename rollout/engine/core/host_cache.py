"""The host memory in which evicted pages are parked, and the copies to and from it. It is taken as it is needed."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from ...device.arena import Arena
from ...device.stream import Stream
from ...errors import PlacementError
from .host_pool import Transfer

_SLAB_BYTES = 64 << 20
"""The unit in which host memory is taken, and the most that is gathered on the device at once."""
_SLABS_AHEAD = 16
"""Taking memory is slower than copying into it, so threads do it beforehand."""
PARKING_BYTES = 4 * _SLAB_BYTES
"""The most that waits on the device for its copy to the host."""


class _Parking(NamedTuple):
    pages: frozenset[int]
    gathered: torch.Tensor
    wait: Callable[[], None]


class HostCache:
    def __init__(self, parts: list[torch.Tensor], pages: int, stream: Stream) -> None:
        """`parts` are the device's memory, each `[pages, any, any]` in int64. The host has room for `pages`."""
        self._parts, self._pages, self._stream = parts, pages, stream
        self._widths = [part[0].numel() for part in parts]
        self._per_slab = max(_SLAB_BYTES // (8 * sum(self._widths)), 1)
        self._most_parking = self._per_slab * PARKING_BYTES // _SLAB_BYTES
        self._parking: deque[_Parking] = deque()
        self._slabs: list[Future[torch.Tensor]] = []
        self._allocator: ThreadPoolExecutor | None = None

    def copy(self, transfer: Transfer) -> None:
        for first in range(0, len(transfer.host_pages), self._per_slab):
            some = slice(first, first + self._per_slab)
            index = self._stream.upload(transfer.device_pages[some], np.int64)
            (self._park if transfer.to_host else self._load)(index, transfer.host_pages[some])

    def map(self) -> None:
        """As an `Arena` has it. There is nothing to do until a page is parked."""

    def unmap(self) -> None:
        """Give the memory back."""
        if self._parking:
            self._stream.synchronize()
        if self._allocator:
            self._allocator.shutdown(cancel_futures=True)
        self._allocator, self._slabs = None, []
        self._parking.clear()

    def _park(self, index: torch.Tensor, pages: list[int]) -> None:
        """The device's pages are free as soon as they are gathered, and the steps go on during the copy."""
        while self._parking and sum(len(each.pages) for each in self._parking) + len(pages) > self._most_parking:
            self._parking.popleft().wait()
        gathered, runs = torch.cat([part[index].flatten(1) for part in self._parts], dim=1), list(self._runs(pages))

        def to_host() -> None:
            for rows, parked in runs:
                parked.copy_(gathered[rows], non_blocking=True)

        wait = self._stream.beside(to_host)
        if not gathered.is_cpu:  # there the copy is done, and would count against the host's memory twice
            self._parking.append(_Parking(frozenset(pages), gathered, wait))

    def _load(self, index: torch.Tensor, pages: list[int]) -> None:
        for parking in self._parking:
            if not parking.pages.isdisjoint(pages):
                parking.wait()
        gathered = self._parts[0].new_empty(len(index), sum(self._widths))
        for rows, parked in self._runs(pages):
            gathered[rows].copy_(parked, non_blocking=True)
        for part, values in zip(self._parts, gathered.split(self._widths, dim=1), strict=True):
            part[index] = values.unflatten(1, part.shape[1:])

    def _runs(self, pages: list[int]) -> Iterator[tuple[slice, torch.Tensor]]:
        """The stretches of `pages` that are contiguous in a slab."""
        numbers = np.array(pages)
        starts = np.flatnonzero((np.diff(numbers, prepend=-2) != 1) | (numbers % self._per_slab == 0)).tolist()
        for first, stop in zip(starts, [*starts[1:], len(pages)], strict=True):
            slab, row = divmod(pages[first], self._per_slab)
            yield slice(first, stop), self._slab(slab)[row : row + stop - first]

    def _slab(self, number: int) -> torch.Tensor:
        self._allocator = self._allocator or ThreadPoolExecutor(4, "rollout-host-cache")
        wanted = min((number + 1 + min(number, _SLABS_AHEAD)) * self._per_slab, self._pages)
        for first in range(len(self._slabs) * self._per_slab, wanted, self._per_slab):
            self._slabs.append(self._allocator.submit(self._allocate, min(self._per_slab, self._pages - first)))
        return self._slabs[number].result()

    def _allocate(self, pages: int) -> torch.Tensor:
        size, cpu, device = 8 * pages * sum(self._widths), torch.device("cpu"), self._stream.device
        try:
            with self._stream.active():
                arena = Arena(size, cpu, pinned_for=device)
        except PlacementError:  # copies are slower without pinning, but the scheduler has counted on these pages
            arena = Arena(size, cpu)
        return arena.bytes.view(torch.int64).view(pages, -1)
