"""The allocator of pages, which keeps those that nobody uses as a cache. Plain Python: a page is a number."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable


class PagePool:
    """A block is one or more pages that are taken and given back together. It goes by the number of its first page.

    A block is used by sequences, or idle: unused, but kept under its key until its room is needed.
    """

    def __init__(self, size: int, on_evict: Callable[[Hashable, list[int]], None] | None = None) -> None:
        self._on_evict = on_evict
        self.size = self.available = size
        """Free pages and those of idle blocks are available."""
        self.cached: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self._users = [0] * size
        self._free = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._large: dict[int, list[int]] = {}

    def pages(self, block: int) -> list[int]:
        return self._large.get(block) or [block]

    def take(self, count: int = 1) -> int:
        """A block of `count` pages, which must be available. The blocks that have been idle longest make room."""
        while len(self._free) < count:
            evicted, _ = self._idle.popitem(last=False)
            key = self._keys.pop(evicted)
            del self.cached[key]
            if self._on_evict:
                self._on_evict(key, self.pages(evicted))
            self._dissolve(evicted)
        block = self._free.pop()
        if count > 1:
            self._large[block] = [block, *(self._free.pop() for _ in range(count - 1))]
        self._users[block] = 1
        self.available -= count
        return block

    def idle_among(self, blocks: Iterable[int]) -> int:
        return sum(map(self._idle.__contains__, blocks))

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._users[block]:
                del self._idle[block]
                self.available -= len(self.pages(block))
            self._users[block] += 1

    def publish(self, key: Hashable, block: int) -> None:
        """Offer a block under a key, unless another has that key."""
        if key not in self.cached:
            self.cached[key], self._keys[block] = block, key

    def release(self, blocks: Iterable[int]) -> None:
        """Of those that become idle, the first is evicted first."""
        for block in blocks:
            self._users[block] -= 1
            if not self._users[block]:
                self.available += len(self.pages(block))
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._dissolve(block)

    def evict_first(self, keys: Iterable[Hashable]) -> None:
        """The idle blocks that have these keys make room before any other."""
        for key in keys if self._idle else ():
            if (block := self.cached.get(key, -1)) in self._idle:
                self._idle.move_to_end(block, last=False)

    def forget(self) -> None:
        for block in self._idle:
            self._dissolve(block)
        self._idle.clear()
        self._keys.clear()
        self.cached.clear()

    def _dissolve(self, block: int) -> None:
        self._free += self._large.pop(block, [block])
