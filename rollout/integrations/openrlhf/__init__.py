"""`rollout openrlhf`, and the vLLM actor that other trainers have taken from OpenRLHF. See docs/openrlhf.md.

The names load on first use, since every Ray worker of the command imports this package, and some need no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

_HOMES = {
    "LLMRayActor": "actor",
    "SamplingParams": "requests",
    "batch_vllm_engine_call": "factory",
    "create_vllm_engines": "factory",
}

if TYPE_CHECKING:
    from .actor import LLMRayActor as LLMRayActor
    from .factory import batch_vllm_engine_call as batch_vllm_engine_call
    from .factory import create_vllm_engines as create_vllm_engines
    from .requests import SamplingParams as SamplingParams
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
