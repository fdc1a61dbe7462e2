"""Registers the engine with verl, which imports this module in each of its processes, whatever engine they use.

verl hides a plugin's errors. So the release is checked, and the rest imported, only once verl asks for this engine.
"""

import logging
from typing import Any

import verl

from ...errors import ConfigError

NAME = "rollout"
_RELEASE = "0.9.1"


def check_release(version: str) -> None:
    if version != _RELEASE:
        raise ConfigError(
            f"rollout.name={NAME} relies on private parts of verl, and does not support verl {version}; "
            f"install verl=={_RELEASE}"
        )


def _replica_class() -> type:
    check_release(verl.__version__)
    from .replica import Replica

    return Replica


def __getattr__(name: str) -> Any:
    if name != "ServerAdapter":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_release(verl.__version__)
    from .server_adapter import ServerAdapter

    return ServerAdapter


try:
    from verl.workers.rollout.base import _ROLLOUT_REGISTRY
    from verl.workers.rollout.replica import RolloutReplicaRegistry

    _ROLLOUT_REGISTRY[NAME, "async"] = f"{__name__}.ServerAdapter"
    RolloutReplicaRegistry.register(NAME, _replica_class)
except Exception as error:
    logging.getLogger("rollout").warning(
        "rollout.name=%s is not available with verl %s: %r", NAME, verl.__version__, error
    )
