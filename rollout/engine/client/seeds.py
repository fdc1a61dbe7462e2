"""Where a sample's randomness comes from."""

import hashlib
import threading
from collections import Counter
from typing import Any

_MOST_PROMPTS = 1 << 18
_MOST_VERSIONS = 1 << 16


def stable_hash(*parts: Any) -> int:
    """A signed 64-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True)


class SeedSequence:
    """The seeds of one session's unseeded requests, under the constructor's `seed`.

    A seed follows from the weight version, the prompt, and how often that prompt has come under that version. So other
    prompts and earlier versions do not change it. The counts are dropped when the version changes or there are too
    many. If they could then repeat, the next ones get a salt that has not been used.
    """

    def __init__(self, *origin: Any) -> None:
        self._origin, self._lock = origin, threading.Lock()
        self._version: int | None = None
        self._counts: Counter[bytes] = Counter()
        self._salt = self._salts = 0
        self._used: set[int] = set()
        self._forgotten = float("-inf")
        """The highest version that has been dropped from `_used`."""

    def take(self, version: int, digest: bytes) -> int:
        with self._lock:
            if version != self._version or len(self._counts) > _MOST_PROMPTS:
                self._start_counting(version)
            self._counts[digest] += 1
            return stable_hash(self._origin, version, self._salt, digest, self._counts[digest]) % 2**63

    def _start_counting(self, version: int) -> None:
        self._salts += (used := version in self._used or version <= self._forgotten)
        self._version, self._salt, self._counts = version, self._salts if used else 0, Counter()
        if len(self._used) >= _MOST_VERSIONS:
            self._forgotten, self._used = max(self._forgotten, *self._used), set()
        self._used.add(version)
