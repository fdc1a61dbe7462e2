"""Recognises a prompt as a later turn of an episode, by its tokens alone. Plain Python."""

from collections import OrderedDict
from typing import NamedTuple

_MOST_MARKS = 1 << 16


class Mark(NamedTuple):
    """What a finished sample has left at one of its prefixes."""

    episode: int
    """The lower, the earlier it began."""
    next_turn: int
    """A prompt of this length or more goes on with the episode. A shorter one only repeats its prefix."""


class Episodes:
    def __init__(self) -> None:
        self._marks: OrderedDict[bytes, Mark] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._marks)

    def mark(self, prefix: bytes, mark: Mark) -> None:
        self._marks[prefix] = mark
        self._marks.move_to_end(prefix)
        if len(self._marks) > _MOST_MARKS:
            self._marks.popitem(last=False)

    def find(self, prefixes: list[bytes], length: int) -> tuple[int | None, int]:
        """The episode that a prompt goes on with, if any, and how many of its pages have been computed before."""
        for pages in range(len(prefixes) - 1, 0, -1):
            if mark := self._marks.get(prefixes[pages]):
                return mark.episode if length >= mark.next_turn else None, pages
        return None, 0

    def forget(self) -> None:
        self._marks.clear()
