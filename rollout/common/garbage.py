"""Holds Python's garbage collector off, for code that other objects' finalisers would disturb."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_turn = threading.RLock()


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Threads take turns, since they share the collector."""
    with _turn:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()
