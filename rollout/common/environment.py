"""Changes to environment variables that the caller's process must not keep."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager


@contextmanager
def restoring_environment(names: Collection[str] | None = None) -> Iterator[None]:
    """Undoes what the block does to these variables, or to any."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in {*before, *os.environ} if names is None else names:
            if name not in before:
                os.environ.pop(name, None)
            elif os.environ.get(name) != before[name]:
                os.environ[name] = before[name]


@contextmanager
def temporary_environment(values: dict[str, str]) -> Iterator[None]:
    with restoring_environment(values):
        os.environ.update(values)
        yield
