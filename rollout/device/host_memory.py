"""How much host memory a process can still take, within its node and its container."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from ..errors import PlacementError

_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}
"""By the controller, which cgroup v2 leaves unnamed: the limit, the usage, and the parts of that which are cache."""
_MOST_WORKERS = 16
"""On one node."""


def free_host_bytes() -> int:
    return max(min([psutil.virtual_memory().available, *_room_in_groups()]), 0)


def _room_in_groups() -> Iterator[int]:
    """Each control group above this process may set a limit. In a container, only the innermost are visible."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        limit, usage, caches = _FILES[controller]
        innermost = Path(path.lstrip("/"))
        for folder in (_GROUPS / controller / group for group in (innermost, *innermost.parents)):
            with suppress(OSError, ValueError):  # it is not visible, or its limit is "max"
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield room + sum(int(counters.get(name, 0)) for name in caches)


@contextmanager
def taking_host_memory(size: int, seconds: float) -> Iterator[None]:
    """For a block that takes `size` bytes to hold a sleeping worker's weights. Raises if they are not free.

    A node's workers fall asleep at the same moment, and would all count on the same free memory. So unless there is
    plenty, they take it one at a time, and each sees what the others have left.
    """
    lock = FileLock(Path(tempfile.gettempdir(), f"rollout-host-memory-{os.getuid()}.lock"))
    try:
        if _MOST_WORKERS * size > free_host_bytes():
            lock.acquire(seconds)
    except Timeout:
        raise TimeoutError("timed out waiting for the node's other workers to take their host memory") from None
    try:
        if size > (free := free_host_bytes()):
            raise PlacementError(
                f"sleeping takes {size / 2**30:.2f} GiB of host memory for a worker's weights, but its node or "
                f"container has {free / 2**30:.2f} left; try keep_weights=False"
            )
        yield
    finally:
        lock.release()
