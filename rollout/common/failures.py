"""How a failure on the way of the weights becomes a public error."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import RolloutError


class BadWeightError(Exception):
    """Becomes a `LoadError` or a `WeightSyncError`, depending on where the weight came from."""


class StepError(RolloutError):
    """Why a replica cannot go on with a transaction. Callers get it through `failing_as`."""


def describe(error: BaseException) -> str:
    ours = isinstance(error, RolloutError | BadWeightError | TimeoutError | ConnectionError)
    return str(error) if ours and str(error) else f"{type(error).__name__}: {error}"


@contextmanager
def failing_as(kind: type[RolloutError], what: str) -> Iterator[None]:
    """Turns whatever is not yet a public error into one of this `kind`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RolloutError) and not isinstance(error, StepError):
            raise
        raise kind(f"{what} failed: {describe(error)}") from error
