"""PEFT's LoRA layers in an aligned model. They hand their factors to the module inside, which merges them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ..errors import ConfigError, InvalidRequestError
from ..weights import peft_layers
from . import leaves
from .leaves import Adapter
from .wrappers import inside

_MERGING = (leaves.linear, leaves.embedding, leaves.experts)


def take_over_adapters(modules: list[nn.Module]) -> None:
    """Give PEFT's layers in these modules our forward pass, and refuse the active adapters that it cannot merge."""
    for layer in _tuner_layers(modules):
        _check(layer)
        if "forward" not in vars(layer):
            layer.forward = partial(lora, layer)


def _tuner_layers(modules: list[Any]) -> Iterator[Any]:
    """It is on the path of every call, so it leaves the adapters' own modules out."""
    while modules:
        if (module := modules.pop()) is not None and module._modules:
            if peft_layers.TUNER_LAYER in peft_layers.class_names(module):
                yield module
                modules.append(module.base_layer)
            else:
                modules.extend(module._modules.values())


def _active(layer: Any) -> list[str]:
    """The adapters that the layer adds to what its base layer computes."""
    if layer.disable_adapters or layer.merged:
        return []
    holders = [layer._modules.get(name, ()) for name in layer.adapter_layer_names]
    return [name for name in layer.active_adapters if any(name in holder for holder in holders)]


def _check(layer: Any) -> None:
    kind = peft_layers.class_names(layer)[0]
    for name in _active(layer):
        if kind not in peft_layers.MERGEABLE:
            raise ConfigError(f"an aligned model merges LoRA on linears, embeddings and experts, but not a {kind}")
        if feature := peft_layers.unmergeable_feature(layer, name):
            raise ConfigError(f"the adapter {name!r} uses {feature}, but an aligned model merges only plain LoRA")
        if getattr(vars(base := inside(layer)[0]).get("forward"), "func", None) not in _MERGING:
            raise ConfigError(
                f"an aligned model cannot merge the adapter {name!r} into its {type(base).__name__}; "
                "if that module is new, call align again"
            )
        if (dropout := layer.lora_dropout[name]).training and getattr(dropout, "p", 0):
            raise ConfigError(
                f"the adapter {name!r} has lora_dropout={dropout.p}, which is active in training mode and which the "
                "engine lacks, so the logprobs would differ; set lora_dropout=0"
            )


@torch.compiler.disable
def lora(layer: Any, /, x: torch.Tensor, *others: Any, adapters: Sequence[Adapter] = (), **named: Any) -> Any:
    """`adapters` are those of a layer around this one."""
    if named.pop("adapter_names", None) is not None:
        raise InvalidRequestError("an aligned model runs the same adapters on all rows, so it takes no adapter_names")
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    if adapters := (
        *(Adapter(layer, layer.scaling[name], *_factors(layer, name, x)) for name in _active(layer)),
        *adapters,
    ):
        named["adapters"] = adapters
    return layer.base_layer(x, *others, **named)


def _factors(layer: Any, name: str, x: torch.Tensor) -> list[torch.Tensor]:
    if name in layer.lora_embedding_A:
        return [layer.lora_embedding_A[name].clone(), layer.lora_embedding_B[name].clone()]
    modules = layer.lora_A[name], layer.lora_B[name]
    for linear in (inside(module)[0] for module in modules):
        if "forward" not in vars(linear):
            linear.forward = partial(leaves.lender, linear)
    return [module(x, weight_only=True) for module in modules]
