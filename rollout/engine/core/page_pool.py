"""The allocator of KV pages, and the prefix cache. Plain Python: a page is a number."""

import itertools
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from ...kernels.backend import cdiv
from ...kernels.kv_layout import PAGE


@dataclass(slots=True)
class PageTable:
    """One sequence's pages. The first `published` of them are full, and spell the prefix that `node` names."""

    node: int
    pages: list[int] = field(default_factory=list)
    published: int = 0


class PagePool:
    """A page is free, used by sequences, or idle: unused, but cached until its room is needed.

    The cache is a trie. A page is filed under the node of the prefix before it and its own tokens, so a hit
    is exact. Node numbers are never reused, and each set of weights starts from a root of its own.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        self._free = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._trie: dict[tuple[int, bytes], tuple[int, int]] = {}
        self._keys: dict[int, tuple[int, bytes]] = {}
        self._nodes = itertools.count()
        self._root = next(self._nodes)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def acquire(self, tokens: array, reusable: int, spare: int) -> PageTable | None:
        """Pages for `tokens`, the first `reusable` from the cache if it has them; None unless `spare` would remain."""
        table = PageTable(self._root)
        for start in range(0, reusable - PAGE + 1, PAGE):
            if (hit := self._trie.get((table.node, tokens[start : start + PAGE].tobytes()))) is None:
                break
            table.pages.append(hit[0])
            table.node = hit[1]
        table.published = len(table.pages)
        revived = [page for page in table.pages if not self._users[page]]
        if cdiv(len(tokens), PAGE) - table.published + len(revived) + spare > self.available:
            return None
        for page in revived:
            del self._idle[page]
        for page in table.pages:
            self._users[page] += 1
        self.grow(table, len(tokens))
        return table

    def grow(self, table: PageTable, length: int) -> bool:
        """Make room for `length` tokens, if there is any."""
        lacking = cdiv(length, PAGE) - len(table.pages)
        if lacking > self.available:
            return False
        for _ in range(lacking):
            if self._free:
                page = self._free.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                del self._trie[self._keys.pop(page)]
            self._users[page] = 1
            table.pages.append(page)
        return True

    def publish(self, table: PageTable, tokens: array, computed: int) -> None:
        """Offer the full pages among the first `computed` tokens to later sequences."""
        while (table.published + 1) * PAGE <= computed:
            start = table.published * PAGE
            key = (table.node, tokens[start : start + PAGE].tobytes())
            if key not in self._trie:
                page = table.pages[table.published]
                self._trie[key], self._keys[page] = (page, next(self._nodes)), key
            table.node = self._trie[key][1]
            table.published += 1

    def release(self, table: PageTable) -> None:
        for page in reversed(table.pages):  # so that the end of a prefix is evicted before its start
            self._users[page] -= 1
            if not self._users[page]:
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def forget(self) -> None:
        """Start anew after a change of weights. What running sequences go on to publish hangs off the old root."""
        self._free += self._idle
        self._idle.clear()
        self._trie.clear()
        self._keys.clear()
        self._root = next(self._nodes)
