"""What is known of PEFT's layers, which are told by name so that PEFT need not be installed."""

import functools
from typing import Any

_LINEAR, EMBEDDING, _PARAMETER = (f"peft.tuners.lora.layer.{name}" for name in ("Linear", "Embedding", "ParamWrapper"))
MERGEABLE = (_LINEAR, EMBEDDING, _PARAMETER)
TUNER_LAYER = "peft.tuners.tuners_utils.BaseTunerLayer"


def class_names(module: Any) -> tuple[str, ...]:
    """That of its class, and then of the bases. FSDP2 gives a module a subclass of its own, which is left out."""
    return _names(module.__class__)


@functools.lru_cache(maxsize=256)
def _names(kind: Any) -> tuple[str, ...]:
    return tuple(f"{c.__module__}.{c.__name__}" for c in kind.__mro__ if not hasattr(c, "_get_fsdp_state"))


def adapted_parameter(layer: Any) -> str:
    """Its name in the module that the layer wraps."""
    return vars(layer).get("parameter_name", "weight")


def is_transposed(layer: Any, ndim: int) -> bool:
    """Whether PEFT sees the weight, which has `ndim` dimensions, as (in, out)."""
    if ndim == 3:  # PEFT takes an expert's rows for its inputs, unless it has swapped the two
        return not vars(layer).get("_did_swap_in_out_features")
    return EMBEDDING in class_names(layer) or vars(layer).get("fan_in_fan_out", False)


def unmergeable_feature(layer: Any, adapter: str) -> str | None:
    if variant := layer.lora_variant.get(adapter):
        return type(variant).__name__
    return "lora_bias" if layer.lora_bias.get(adapter) else None
