"""Finds stop strings, which may span tokens or end inside one."""

from collections.abc import Sequence

from ..detokenizer import REPLACEMENT, TextStream


class StopChecker:
    """Follows the text of one sample. Only its end is stored, so the cost does not grow with its length."""

    def __init__(self, stream: TextStream, stops: Sequence[str]) -> None:
        self._stream, self._stops, self._longest = stream, stops, max(map(len, stops))
        self._settled, self._unsettled_length = "", 0

    def step(self, token: int) -> str | None:
        """The first stop string that this token completes."""
        searched, settled = len(self._settled) + self._unsettled_length, self._settled + self._stream.step(token)
        text = settled + self._stream.preview().rstrip(REPLACEMENT)
        self._settled, self._unsettled_length = settled[-self._longest :], len(text) - len(settled)
        found = [(text.find(stop, max(searched - len(stop) + 1, 0)), stop) for stop in self._stops if stop in text]
        ends = [(at + len(stop), at, stop) for at, stop in found if at >= 0]
        return min(ends)[2] if ends else None
