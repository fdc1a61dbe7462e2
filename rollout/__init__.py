"""A rollout engine for RL trainers. Importing it touches neither torch, CUDA nor Ray: names load on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import ConfigError as ConfigError
from .errors import DeadEndError as DeadEndError
from .errors import InvalidRequestError as InvalidRequestError
from .errors import LoadError as LoadError
from .errors import NotReadyError as NotReadyError
from .errors import PlacementError as PlacementError
from .errors import RolloutError as RolloutError
from .errors import WeightSyncError as WeightSyncError
from .errors import WorkerDiedError as WorkerDiedError

_HOMES = {
    "Completion": "engine.outputs",
    "Delta": "engine.outputs",
    "Device": "cluster.placement",
    "Engine": "engine.engine",
    "Family": "engine.models.family",
    "LoadContext": "engine.loading.loaders",
    "LoraSource": "weight_sync.lora_source",
    "RequestOutput": "engine.outputs",
    "RolloutActor": "actor",
    "RolloutPool": "pool",
    "SamplingParams": "engine.params",
    "Shard": "weights.manifest",
    "UpdateReport": "weight_sync.sender",
    "WorkerInfo": "engine.protocol",
    "align": "alignment.align",
    "episodes_to_tensors": "engine.tensors",
    "start_local_ray": "cluster.local_ray",
    "to_tensors": "engine.tensors",
    "token_logprobs": "alignment.logprobs.token_logprobs",
}

if TYPE_CHECKING:
    from .alignment.align import align as align
    from .alignment.logprobs.token_logprobs import token_logprobs as token_logprobs
    from .cluster.local_ray import start_local_ray as start_local_ray
    from .cluster.placement import Device as Device
    from .engine.engine import Engine as Engine
    from .engine.loading.loaders import LoadContext as LoadContext
    from .engine.models.family import Family as Family
    from .engine.outputs import Completion as Completion
    from .engine.outputs import Delta as Delta
    from .engine.outputs import RequestOutput as RequestOutput
    from .engine.params import SamplingParams as SamplingParams
    from .engine.protocol import WorkerInfo as WorkerInfo
    from .engine.tensors import episodes_to_tensors as episodes_to_tensors
    from .engine.tensors import to_tensors as to_tensors
    from .pool import RolloutPool as RolloutPool
    from .weight_sync.lora_source import LoraSource as LoraSource
    from .weight_sync.sender import UpdateReport as UpdateReport
    from .weights.manifest import Shard as Shard

    RolloutActor: Any  # type checkers do not see the `remote` and `options` that Ray gives the class
else:
    __all__ = sorted([*_HOMES, *(name for name in dir() if name.endswith("Error"))])

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'rollout' has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return __all__
