"""A rollout engine for RL trainers. Importing it touches neither torch, CUDA nor Ray: names load on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import (
    ConfigError,
    InvalidRequestError,
    LoadError,
    NotReadyError,
    PlacementError,
    RolloutError,
    WeightSyncError,
    WorkerDiedError,
)

if TYPE_CHECKING:
    from .alignment.align import align
    from .alignment.logprobs.token_logprobs import token_logprobs
    from .cluster.local_ray import start_local_ray
    from .cluster.placement import Device
    from .engine.engine import Engine
    from .engine.loading.loaders import LoadContext
    from .engine.models.family import Family
    from .engine.outputs import Completion, RequestOutput, to_tensors
    from .engine.params import SamplingParams
    from .engine.protocol import WorkerInfo
    from .pool import RolloutPool
    from .weight_sync.sender import UpdateReport
    from .weights.manifest import Shard

    RolloutActor: Any  # type checkers do not see the `remote` and `options` that Ray gives the class
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'rollout' has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


_HOMES = {
    "Completion": "engine.outputs",
    "Device": "cluster.placement",
    "Engine": "engine.engine",
    "Family": "engine.models.family",
    "LoadContext": "engine.loading.loaders",
    "RequestOutput": "engine.outputs",
    "RolloutActor": "actor",
    "RolloutPool": "pool",
    "SamplingParams": "engine.params",
    "Shard": "weights.manifest",
    "UpdateReport": "weight_sync.sender",
    "WorkerInfo": "engine.protocol",
    "align": "alignment.align",
    "start_local_ray": "cluster.local_ray",
    "to_tensors": "engine.outputs",
    "token_logprobs": "alignment.logprobs.token_logprobs",
}

__all__ = [
    "Completion",
    "ConfigError",
    "Device",
    "Engine",
    "Family",
    "InvalidRequestError",
    "LoadContext",
    "LoadError",
    "NotReadyError",
    "PlacementError",
    "RequestOutput",
    "RolloutActor",
    "RolloutError",
    "RolloutPool",
    "SamplingParams",
    "Shard",
    "UpdateReport",
    "WeightSyncError",
    "WorkerDiedError",
    "WorkerInfo",
    "align",
    "start_local_ray",
    "to_tensors",
    "token_logprobs",
]


def __dir__() -> list[str]:
    return __all__
