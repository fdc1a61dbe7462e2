"""Decides which evicted blocks are parked in host memory, and where. Plain Python: it only lists the copies to make."""

from collections.abc import Hashable
from typing import NamedTuple

from .page_pool import PagePool


class HostPages(NamedTuple):
    most: int = 0
    on_trial: bool = False
    """Whether parking stops if the cache is forgotten before any episode has needed it. A later turn resumes it."""


class Transfer(NamedTuple):
    to_host: bool
    device_pages: list[int]
    host_pages: list[int]


class HostPool:
    """A block keeps its key there, and its copy stays after it has been loaded again, until the room is needed."""

    def __init__(self, limits: HostPages) -> None:
        self.pool, self._most = PagePool(limits.most), limits.most
        self.is_wanted, self._on_trial = True, limits.on_trial
        self.parked_pages = self.loaded_pages = 0
        self._transfers: list[Transfer] = []

    def saw_later_turn(self) -> None:
        self.is_wanted, self._on_trial = True, False

    def park(self, key: Hashable, pages: list[int]) -> None:
        if (block := self.pool.cached.get(key)) is not None:
            self.pool.share([block])
        elif self.is_wanted and len(pages) <= self.pool.available:
            self.pool.publish(key, block := self.pool.take(len(pages)))
            self._list(True, pages, block)
            self.parked_pages += len(pages)
        else:
            return
        self.pool.release([block])

    def load(self, device: PagePool, keys: list[Hashable]) -> None:
        """Take blocks of the device for these keys. The caller becomes their user."""
        parked = [self.pool.cached[key] for key in keys]
        self.pool.share(parked)  # making room on the device parks other blocks
        blocks = [device.take(len(self.pool.pages(each))) for each in parked]
        for key, block, source in zip(keys, blocks, parked, strict=True):
            device.publish(key, block)
            self._list(False, device.pages(block), source)
            self.loaded_pages += len(device.pages(block))
        self.pool.release(parked)

    def take_transfers(self) -> list[Transfer]:
        """They must be made in this order, and before the step that has been scheduled."""
        transfers, self._transfers = self._transfers, []
        return transfers

    def forget(self) -> None:
        if self.parked_pages:  # a new pool takes its lowest pages first again
            self.pool, self.parked_pages, self._transfers = PagePool(self.pool.size), 0, []
            self.is_wanted = not self._on_trial

    def close(self) -> None:
        self.pool = PagePool(0)

    def reopen(self) -> None:
        if self.pool.size < self._most:
            self.pool = PagePool(self._most)

    def _list(self, to_host: bool, pages: list[int], block: int) -> None:
        if not self._transfers or self._transfers[-1].to_host != to_host:
            self._transfers.append(Transfer(to_host, [], []))
        self._transfers[-1].device_pages.extend(pages)
        self._transfers[-1].host_pages.extend(self.pool.pages(block))
