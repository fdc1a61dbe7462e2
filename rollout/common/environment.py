"""Changes to environment variables that the caller's process must not keep."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def restoring_environment(names: Iterable[str]) -> Iterator[None]:
    """Undoes what the block does to these variables."""
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


@contextmanager
def temporary_environment(values: dict[str, str]) -> Iterator[None]:
    with restoring_environment(values):
        os.environ.update(values)
        yield
