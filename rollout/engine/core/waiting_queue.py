"""The order in which sequences are admitted. Plain Python."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")
_MOST_OVERTAKES = 64


class WaitingQueue(Generic[Item]):
    """The lowest priority goes first, and among equals the one that came first.

    So that none starves, the one that has waited longest goes after so many others have overtaken it.
    """

    def __init__(self) -> None:
        self._arrivals: OrderedDict[Item, int] = OrderedDict()
        self._heap: list[tuple[int, int, Item]] = []
        """It may also hold items that have been removed."""
        self._numbers, self._overtakes = itertools.count(), 0

    def __len__(self) -> int:
        return len(self._arrivals)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._arrivals)

    def add(self, item: Item, priority: int) -> None:
        self._arrivals[item] = number = next(self._numbers)
        heapq.heappush(self._heap, (priority, number, item))

    def head(self) -> Item:
        return next(iter(self)) if self._overtakes >= _MOST_OVERTAKES else self._heap[0][2]

    def pop(self) -> None:
        item = self.head()
        self._overtakes = 0 if item is next(iter(self)) else self._overtakes + 1
        self.remove(item)

    def remove(self, item: Item) -> None:
        self._arrivals.pop(item, None)
        while self._heap and self._arrivals.get(self._heap[0][2]) != self._heap[0][1]:
            heapq.heappop(self._heap)
