"""Keeps torch's CPU ops fast in a process where two threads run them alternately.

GNU OpenMP gives each thread helpers of its own, and keeps them. Once a process has more of them than cores, they all
sleep between ops instead of spinning. On two cores that made generation 1.4 times as slow, and slowed the caller too.
"""

import ctypes
import functools
import os
from typing import Any

import torch

_PAUSE_SOFT = 1


def dismiss_helpers() -> None:
    """End the calling thread's helpers. Its next parallel op starts new ones."""
    # A thread that is held to one may be in a forked child, where waiting for its parent's helpers would never end.
    if (pause := _pause_function()) and torch.get_num_threads() > 1:
        pause(_PAUSE_SOFT)


@functools.cache
def _pause_function() -> Any:
    """That of GNU OpenMP, if torch has loaded it and it can pause."""
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):
        return None
