"""The vLLM actor that OpenRLHF's trainers drive, on this engine. See docs/trainers.md."""

from .actor import LLMRayActor
from .factory import batch_vllm_engine_call, create_vllm_engines
from .requests import SamplingParams

__all__ = ["LLMRayActor", "SamplingParams", "batch_vllm_engine_call", "create_vllm_engines"]
