"""The settings of NCCL that a trainer and its workers must get right. NCCL reads each once per process."""

import contextlib
import os
import re
from pathlib import Path

CUMEM = "NCCL_CUMEM_ENABLE"
"""Whether NCCL shares its buffers through CUDA's virtual memory API. Peers that differ hang or crash."""
GRAPH_REGISTER = "NCCL_GRAPH_REGISTER"
"""Whether NCCL registers the buffers that a CUDA graph captures. On NVLink that fails with `expandable_segments`."""


def setting(name: str) -> str | None:
    """As NCCL finds it: in the environment, or else in its configuration files."""
    if name in os.environ:
        return os.environ[name] or None
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            if found := re.search(f"^{name}=(.*)", Path(path).read_text(errors="replace"), re.MULTILINE):
                return found[1] or None
    return None


def settings_for_workers() -> dict[str, str]:
    """Those of this process that the workers which it starts take over."""
    return {name: value for name in (CUMEM, GRAPH_REGISTER) if (value := setting(name))}


def cumem_conflict(values: dict[str, str | None]) -> str | None:
    """What keeps these processes, by their names, from forming a group."""
    (first, expected), *others = values.items()
    for other, value in others:
        if _enables_cumem(value) != _enables_cumem(expected):
            return (
                f"{CUMEM} is {expected or 'unset'} in {first} and {value or 'unset'} in {other}, so NCCL would hang or "
                "crash. Give both the same value before they start; for an actor of your own, in its runtime_env"
            )
    return None


def _enables_cumem(value: str | None) -> bool:
    """The default, -2, means wherever the GPU has that API, which the engine needs too. NCCL reads a word as 0."""
    number = re.match(r"\s*[+-]?\d+", value or "-2")
    return number is not None and (int(number[0]) > 0 or int(number[0]) == -2)
