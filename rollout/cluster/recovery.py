"""What a replica must still know after Ray has restarted it. It is kept in the cluster's own key-value store."""

import json
from typing import Any

import ray
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put

_NAMESPACE = "rollout"


class RecoveryStore:
    """Each actor has one, named by its id. The replicas that a pool starts also share one, and use that to restart."""

    def __init__(self, name: str) -> None:
        self._name = name

    def keep(self, topic: str, value: Any) -> None:
        _internal_kv_put(f"{self._name}/{topic}".encode(), json.dumps(value).encode(), namespace=_NAMESPACE)

    def recall(self, topic: str) -> Any:
        return json.loads(_internal_kv_get(f"{self._name}/{topic}".encode(), namespace=_NAMESPACE) or "null")

    def erase(self) -> None:
        if ray.is_initialized():
            _internal_kv_del(f"{self._name}/".encode(), del_by_prefix=True, namespace=_NAMESPACE)
