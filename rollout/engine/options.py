"""The options that `Engine`, `RolloutActor` and `RolloutPool` share."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..common import validate
from ..errors import ConfigError

DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "half", "float32", "float")}
"""By the names that vLLM takes."""
_DTYPE_HINTS = {"fp8": "use quantization='fp8' for the weights, and kv_cache_dtype='fp8' for the cache"}
DRAFTERS = ("auto", "ngram", "mtp")
_HINTS = {
    "load_format": "it is called 'loader' here",
    "hf_overrides": "it is called 'config' here",
    "max_num_batched_tokens": "it is called 'max_prefill_tokens' here",
    "kv_cache_memory_bytes": "it is called 'kv_cache_bytes' here",
    "speculative_config": "use 'speculation' here",
    "swap_space": "host_cache_bytes bounds the host memory for the KV cache",
}
"""For options of vLLM."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/api.md gives each option's meaning."""

    model: str
    loader: str | Callable[..., Any] = "auto"
    loader_options: Mapping[str, Any] | None = None
    family: str | Callable[..., Any] = "auto"
    config: Any = None
    tokenizer: Any = None
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: str | torch.dtype = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    speculation: str | None = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 512
    max_prefill_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_bytes: int | None = None
    host_cache_bytes: int | None = None
    stage_updates: bool = False
    seed: int | None = None

    @classmethod
    def parse(cls, model: Any, given: Mapping[str, Any]) -> "Options":
        validate.known(ConfigError, "option", given, cls.__dataclass_fields__, _HINTS)
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise ConfigError(f"model must be a hub name or a folder, but is {model!r:.80}")
        values = {name: value for name, value in given.items() if value is not None}
        for name, low, high in (
            ("max_model_len", 2, 2**31 - 1),
            ("max_num_seqs", 1, 16_384),
            ("max_prefill_tokens", 1, 65_536),
            ("kv_cache_bytes", 1, 2**63 - 1),
            ("host_cache_bytes", 0, 2**63 - 1),
        ):
            if name in values:
                value = values[name]
                number = int(value) if isinstance(value, float) and value.is_integer() else value  # such as 8e9
                values[name] = validate.integer(ConfigError, name, number, low, high)
        values["seed"] = validate.seed(ConfigError, values.get("seed"))
        if (name := "gpu_memory_utilization") in values:
            values[name] = validate.real(ConfigError, name, values[name], 0, 1, above=True)
        for name in ("config", "tokenizer"):
            if isinstance(values.get(name), str | os.PathLike):
                values[name] = _anchored(values[name])
        if "speculation" in given:
            values["speculation"] = _drafter(given["speculation"])
        if values.get("kv_cache_dtype") == "fp8_e4m3":  # vLLM's other name for it
            values["kv_cache_dtype"] = "fp8"
        for name, choices in (("quantization", ["fp8"]), ("kv_cache_dtype", ["auto", "fp8"])):
            validate.known(ConfigError, name, [values[name]] if name in values else [], choices)

        options = cls(model=_anchored(model), **values)
        for name in ("trust_remote_code", "stage_updates"):
            validate.boolean(ConfigError, name, getattr(options, name))
        if options.dtype not in DTYPES.values():
            validate.known(ConfigError, "dtype", [options.dtype], ["auto", *DTYPES], _DTYPE_HINTS)
        for name in ("loader", "family"):
            if not (isinstance(value := getattr(options, name), str) or callable(value)):
                raise ConfigError(f"{name} must be a name or a callable, but is a {type(value).__name__}")
        if not isinstance(options.loader_options, Mapping | None):
            raise ConfigError(f"loader_options must be a mapping, but is a {type(options.loader_options).__name__}")
        if options.loader in ("dummy", "empty") and options.loader_options:
            given_names = ", ".join(map(repr, options.loader_options))
            raise ConfigError(f"the loader {options.loader!r} takes no options, but got {given_names}")
        return options


def _drafter(given: Any) -> str | None:
    if given is None or (isinstance(given, str) and given in DRAFTERS):
        return given
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        choices = f"None, {', '.join(map(repr, DRAFTERS))}, or the hub name or folder of a draft model"
        raise ConfigError(f"speculation must be {choices}, but is {given!r:.80}")
    return _anchored(given)


def _anchored(name: str | os.PathLike) -> str:
    """A path that exists here is made absolute, since a worker may run in another directory.

    Any other is left for the worker, whose node may have it.
    """
    path = os.path.expanduser(os.fspath(name))
    return os.path.abspath(path) if os.path.exists(path) else os.fspath(name)
