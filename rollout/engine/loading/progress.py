"""Says how far a long load has come, in whole lines, since a bar is unreadable in Ray's logs."""

import sys
import time

INTERVAL = 10.0


class Progress:
    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._start = self._last = time.monotonic()
        self._shown = False

    def advance(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() - self._last >= INTERVAL:
            self._show(min(100 * self._done // self._total, 99))

    def finish(self) -> None:
        if self._shown:
            self._show(100)

    def _show(self, percent: int) -> None:
        self._last, self._shown = time.monotonic(), True
        print(f"{self._label}: {percent}% after {self._last - self._start:.0f} s", file=sys.stderr, flush=True)
