"""Refuses weights that arrive quantised, by each sign that they give: in a config, a checkpoint, a module or a tensor.

The exceptions are checkpoints that are widened as they load: gpt-oss's, whose experts are in MXFP4, and those in FP8.
An engine with `quantization="fp8"` takes the same weights as any other, and rounds them itself.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..common.failures import BadWeightError
from ..errors import ConfigError

FP8_SCALES = "_scale_inv"
"""What is appended to a weight's name."""
_INSTEAD = "an engine with quantization='fp8' rounds the weights itself"
_STORED_NAMES = {
    "GPTQ or AWQ": re.compile(r"\.(qweight|qzeros|g_idx)$"),
    "bitsandbytes": re.compile(r"\.(absmax|quant_map|SCB|quant_state\.\w+)$"),
    "compressed-tensors or a like format": re.compile(r"\.(weight_scale|weight_packed)$"),
}


def method_of(settings: Any) -> Any:
    """That of a `quantization_config`."""
    return settings.get("quant_method") if isinstance(settings, Mapping) else getattr(settings, "quant_method", None)


def is_widened(config: Any) -> bool:
    method = method_of(getattr(config, "quantization_config", None))
    return method == "fp8" or (config.model_type, method) == ("gpt_oss", "mxfp4")


def refuse_in_config(config: Any) -> None:
    if (settings := getattr(config, "quantization_config", None)) and not is_widened(config):
        raise ConfigError(
            f"the model's config.json has quantization_config={settings!r:.200}, but such quantised weights are not "
            f"supported; use a release of the model in bf16 or FP8 ({_INSTEAD})"
        )


def refuse_in_checkpoint(names: Collection[str]) -> None:
    for method, pattern in _STORED_NAMES.items():
        if name := next(filter(pattern.search, names), None):
            raise BadWeightError(f"it is quantised with {method}, which is not supported (it holds {name})")


def refuse_in_module(module: torch.nn.Module) -> None:
    """The parameters of bitsandbytes, torchao and ZeRO-3 can report an ordinary dtype."""
    if vars(module).get("is_quantized") or any(
        type(parameter).__module__.startswith(("bitsandbytes.", "torchao."))
        or hasattr(getattr(parameter, "ds_tensor", None), "ds_quant_scale")
        for parameter in module._parameters.values()
    ):
        raise BadWeightError(f"the trainer's {type(module).__name__} is quantised, which is not supported")


def refuse_in_tensor(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        raise BadWeightError(f"{name} has dtype {tensor.dtype}; quantised tensors are not accepted ({_INSTEAD})")
