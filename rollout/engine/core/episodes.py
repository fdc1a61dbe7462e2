"""Recognises a prompt as a later turn of an episode, by its tokens alone. Plain Python."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass

from ...kernels.kv_layout import PAGE

_MOST_MARKS = 1 << 16


@dataclass(slots=True)
class Mark:
    """What finished samples have left at one of their prefixes, which is a number of whole pages."""

    episode: int
    """The lower, the earlier it began."""
    next_turn: int
    """A prompt of this length or more goes on with the episode. A shorter one only repeats its prefix."""
    rest: bytes = b""
    """The tokens after the prefix that such a prompt is sure to repeat too."""
    turns: int = 1
    """Each sample is followed once. Otherwise all that share a short prompt's system prompt would be one episode."""
    follower: bytes = b""
    """The last prompt that went on from it. A group's samples come in a row, and count as one."""


class Episodes:
    def __init__(self) -> None:
        self._marks: OrderedDict[bytes, Mark] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._marks)

    def mark(self, prefix: bytes, mark: Mark) -> None:
        if (earlier := self._marks.pop(prefix, None)) and earlier.rest == mark.rest:
            mark.turns += earlier.turns
        self._marks[prefix] = mark
        if len(self._marks) > _MOST_MARKS:
            self._marks.popitem(last=False)

    def follow(self, tokens: array, prefixes: list[bytes]) -> tuple[int | None, int]:
        """The episode that a prompt goes on with, if any, and how many of its pages have been computed before."""
        if not (pages := next((at for at in range(len(prefixes) - 1, 0, -1) if prefixes[at] in self._marks), 0)):
            return None, 0
        mark = self._marks[prefixes[pages]]
        if len(tokens) < mark.next_turn or not tokens[pages * PAGE :].tobytes().startswith(mark.rest):
            return None, pages
        if mark.follower != prefixes[-1]:
            if not mark.turns:
                return None, pages
            mark.turns, mark.follower = mark.turns - 1, prefixes[-1]
        return mark.episode, pages

    def forget(self) -> None:
        self._marks.clear()
