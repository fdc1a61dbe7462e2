"""What a replica must still know after Ray has restarted it. It is kept in the cluster's own key-value store."""

import json
from typing import Any

import ray

from .ray_internals import kv_delete, kv_functions

_NAMESPACE = "rollout"


class RecoveryStore:
    """Each actor has one, named by its id."""

    def __init__(self, name: str) -> None:
        self._name = name

    def keep(self, topic: str, value: Any) -> bool:
        """Returns False if this Ray has no store that we can use."""
        put, _ = kv_functions(required=False)
        if put:
            put(f"{self._name}/{topic}".encode(), json.dumps(value).encode(), namespace=_NAMESPACE)
        return put is not None

    def recall(self, topic: str) -> Any:
        """For actors only. With no store, a restarted one cannot know if its weights are old, so it gets an error."""
        _, get = kv_functions(required=False)
        if not get and ray.get_runtime_context().was_current_actor_reconstructed:
            kv_functions(required=True)
        return get and json.loads(get(f"{self._name}/{topic}".encode(), namespace=_NAMESPACE) or "null")

    def erase(self) -> None:
        if ray.is_initialized():
            kv_delete(f"{self._name}/".encode(), _NAMESPACE)
