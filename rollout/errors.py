"""The errors that `rollout` raises. Each keeps its type across Ray."""

from typing import Any


class RolloutError(Exception):
    """The base of every error of this package."""

    outputs: list[Any] | None = None
    """If only samples have failed: each prompt's output, in which those have `finish_reason="error"`.

    For scoring, it has each sequence's result, with `None` for those that failed.
    """


class InvalidRequestError(RolloutError, ValueError):
    """A prompt or a sampling parameter cannot be served."""


class DeadEndError(RolloutError):
    """A request's own constraints have left one of its samples no token to go on with."""


class ConfigError(RolloutError, ValueError):
    """An option, or the model's configuration, cannot be served."""


class PlacementError(RolloutError):
    """A worker cannot run where it was asked to."""


class LoadError(RolloutError):
    """A loader failed, or its tensors do not make up the model."""


class WeightSyncError(RolloutError):
    """A weight update failed."""


class NotReadyError(RolloutError):
    """The engine has no weights that it can vouch for, or has been closed."""


class WorkerDiedError(RolloutError):
    """A worker is gone or has stopped answering."""


def fresh_copy(error: RolloutError | None) -> RolloutError:
    """An exception that is raised again and again keeps every frame that it has passed through."""
    assert error is not None
    fresh = type(error)(*error.args)
    fresh.__cause__ = error.__cause__
    return fresh
