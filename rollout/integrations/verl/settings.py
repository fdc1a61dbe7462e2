"""From verl's `RolloutConfig` to a pool's arguments. What cannot take effect is refused, unless it only tunes speed."""

from collections.abc import Iterator
from typing import Any

from ...engine.client.engine_client import TIMEOUT
from ...errors import ConfigError

_LOADERS = {"dummy": "empty", "auto": "auto", "safetensors": "auto", "hf": "auto", "pt": "auto"}
"""Random weights would be overwritten before their first use, so none are made."""
_MOST_PREFILL_TOKENS = 65_536
_SET_BY_VERL = {
    "devices": "verl's resource pools",
    "placement_group": "verl's resource pools",
    "bundles": "verl's resource pools",
    "tensor_parallel_size": "rollout.tensor_model_parallel_size",
    "seed": "rollout.seed",
}
VLLM_SPEED_OPTIONS = (
    "all2all_backend",
    "async_scheduling",
    "attention_backend",
    "block_size",
    "compilation_config",
    "cudagraph_capture_sizes",
    "disable_cascade_attn",
    "disable_custom_all_reduce",
    "disable_mm_preprocessor_cache",
    "distributed_executor_backend",
    "enable_chunked_prefill",
    "enable_flashinfer_autotune",
    "enable_prefix_caching",
    "enforce_eager",
    "gdn_prefill_backend",
    "max_cudagraph_capture_size",
    "mm_processor_cache_gb",
    "moe_backend",
    "swap_space",
)


def check_settings(config: Any) -> None:
    if problems := list(_problems(config)):
        raise ConfigError(f"rollout.name=rollout cannot run with {'; nor with '.join(problems)}")


def _problems(config: Any) -> Iterator[str]:
    for name, supported, advice in (
        ("pipeline_model_parallel_size", 1, "use tensor_model_parallel_size"),
        ("quantization_config_file", None, "leave it unset"),
        ("over_sample_rate", 0, "leave it at 0"),
        ("do_sample", True, "set temperature=0 for greedy decoding"),
    ):
        if config[name] != supported:
            yield f"rollout.{name}={config[name]} ({advice})"
    if config.quantization not in (None, "fp8"):
        yield f"rollout.quantization={config.quantization} (use fp8, or leave it unset)"
    if config.load_format not in _LOADERS:
        yield f"rollout.load_format={config.load_format} (use one of {', '.join(_LOADERS)})"
    if config.logprobs_mode not in ("processed_logprobs", "raw_logprobs", None):
        yield f"rollout.logprobs_mode={config.logprobs_mode} (use processed_logprobs)"
    elif config.logprobs_mode != "processed_logprobs" and {config.temperature, config.val_kwargs.temperature} - {0, 1}:
        yield f"rollout.logprobs_mode={config.logprobs_mode} at a temperature other than 1 (use processed_logprobs)"
    if (config.qat or {}).get("enable"):
        yield "rollout.qat.enable=True (it sends quantised weights; rollout.quantization=fp8 rounds them in the engine)"
    if config.prometheus.enable:
        yield "rollout.prometheus.enable=True (there is no HTTP server; Ray exports the engine's statistics)"
    if _profiles_the_engine(config.profiler):
        yield "rollout.profiler.enable=True and a discrete profiler (turn it off; the trainer's can stay on)"
    for name, value in _engine_kwargs(config, "vllm").items():
        if name == "kv_cache_dtype":
            if value not in ("auto", "fp8", "fp8_e4m3"):
                yield f"rollout.engine_kwargs.vllm.{name}={value} (use fp8 or auto)"
        elif name not in VLLM_SPEED_OPTIONS:
            yield f"rollout.engine_kwargs.vllm.{name}={value} (this engine's options go in engine_kwargs.rollout)"
    for name in _engine_kwargs(config, "rollout").keys() & _SET_BY_VERL.keys():
        yield f"rollout.engine_kwargs.rollout.{name} (it follows from {_SET_BY_VERL[name]})"


def _profiles_the_engine(profiler: Any) -> bool:
    """Otherwise verl profiles the trainer alone, with vLLM too."""
    if not (profiler and profiler.enable and profiler.tool in ("torch", "npu")):
        return False
    return bool(((profiler.tool_config or {}).get(profiler.tool) or {}).get("discrete"))


def _engine_kwargs(config: Any, engine: str) -> dict[str, Any]:
    """In verl, null stands for the default. For `speculation`, it is the way to have none."""
    given = (config.engine_kwargs or {}).get(engine) or {}
    return {name: value for name, value in given.items() if value is not None or name == "speculation"}


def timeout_of(config: Any) -> float:
    """The seconds that an update, a sleep or a wake may take."""
    return _engine_kwargs(config, "rollout").get("timeout", TIMEOUT)


def sleeps(config: Any) -> bool:
    return bool(config.free_cache_engine and config.enable_sleep_mode)


def sends_adapters(model_config: Any) -> bool:
    """Whether verl trains with LoRA, and leaves the merging to the engine. FSDP and Megatron each have a rank."""
    lora = model_config.get("lora") or {}
    return bool((model_config.get("lora_rank") or lora.get("rank")) and not lora.get("merge"))


def pool_options(config: Any, model_config: Any) -> dict[str, Any]:
    return {
        "tensor_parallel_size": config.tensor_model_parallel_size,
        "loader": _LOADERS[config.load_format],
        "config": model_config.hf_config,
        "tokenizer": model_config.tokenizer,
        "trust_remote_code": model_config.trust_remote_code,
        "dtype": config.dtype,
        "quantization": config.quantization,  # only the adapters of verl's own engines quantise what they send
        "kv_cache_dtype": _engine_kwargs(config, "vllm").get("kv_cache_dtype"),
        "max_model_len": config.max_model_len,
        "max_num_seqs": config.max_num_seqs,
        "max_prefill_tokens": min(config.max_num_batched_tokens, _MOST_PREFILL_TOKENS),
        "gpu_memory_utilization": config.gpu_memory_utilization,
    } | {name: value for name, value in _engine_kwargs(config, "rollout").items() if name != "timeout"}
