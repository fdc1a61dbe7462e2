"""Which modules of a transformers model get which forward pass."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from torch import nn

from ..engine.models.family import find_family
from ..engine.models.spec import ModelSpec, unsupported_setting
from ..errors import ConfigError
from ..kernels.attention import AttentionOptions
from ..kernels.kv_layout import KVSpec
from . import forwards
from .body import Body
from .packing import Packer
from .wrappers import language_model

_CLASS_PREFIXES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}

Wrapped = TypeVar("Wrapped")


def align(model: Wrapped) -> Wrapped:
    """Make this Llama, Qwen2 or Qwen3 instance compute with the engine's arithmetic, and return it.

    It may already be inside PEFT, DDP, DeepSpeed or FSDP. No class, parameter or buffer changes.
    """
    causal_lm = language_model(model)
    try:
        replacements = list(_replacements(causal_lm))
    except ConfigError as error:
        raise ConfigError(f"cannot align {type(causal_lm).__name__}: {error}") from None
    for module, forward in replacements:
        module.forward = forward
    return model


def check_head(causal_lm: Any) -> None:
    """`resize_token_embeddings` makes a new head, which would silently round in its own way."""
    if _is_aligned(causal_lm.base_model) and not any(map(_is_aligned, causal_lm.get_output_embeddings().modules())):
        raise ConfigError(f"the head of {type(causal_lm).__name__} has been replaced since align; call align again")


def _is_aligned(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return isinstance(forward, Body) or (isinstance(forward, partial) and forward.func.__module__ == forwards.__name__)


def _replacements(causal_lm: Any) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """Each weight is read in the forward pass of its own module, which is when ZeRO-3 and FSDP have it gathered."""
    config, spec = causal_lm.config, _spec(causal_lm.config)
    stock = sys.modules.get(f"transformers.models.{config.model_type}.modeling_{config.model_type}")

    def parts(within: nn.Module, kind: str, count: int) -> list[Any]:
        name = _CLASS_PREFIXES[config.model_type] + kind
        found = [module for module in within.modules() if isinstance(module, getattr(stock, name, ()))]
        if len(found) < count:
            raise ConfigError(f"it has {len(found)} of transformers' {name} where {count} belong")
        for module in found:
            _check_unchanged(module, getattr(stock, name))
        return found

    (body,) = parts(causal_lm, "Model", 1)
    parts(body, "DecoderLayer", spec.layers)  # only checked, since they keep their forward pass
    yield body, Body(body, Packer(config, spec))
    for norm in parts(body, "RMSNorm", 1 + spec.layers * (4 if spec.family.head_norm else 2)):
        yield norm, partial(forwards.norm, norm)
    projections = [causal_lm.get_output_embeddings()]
    for attention in parts(body, "Attention", spec.layers):
        mixer = spec.mixers[attention.layer_idx]
        assert isinstance(mixer, KVSpec)
        options = AttentionOptions(window=mixer.window)
        yield attention, partial(forwards.attention, attention, spec, options)
        projections += [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    for mlp in parts(body, "MLP", spec.layers):
        yield mlp, partial(forwards.mlp, mlp)
        projections += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    for projection in projections:
        for linear in _base_layers(projection):
            yield linear, partial(forwards.linear, linear)


def _spec(config: Any) -> ModelSpec:
    describe = find_family(config.model_type) if config.model_type in _CLASS_PREFIXES else None
    if describe is None:
        raise ConfigError(f"its model_type is {config.model_type!r}, and not one of {', '.join(_CLASS_PREFIXES)}")
    if config.attention_dropout:
        raise ConfigError(f"its config has attention_dropout={config.attention_dropout}, which the engine lacks")
    if setting := unsupported_setting(config, family := describe(config)):
        raise ConfigError(f"its config has {setting}, which the engine's own arithmetic lacks")
    return ModelSpec.of(config, family)


def _base_layers(projection: nn.Module) -> list[nn.Linear]:
    """The projection itself, or what PEFT or FSDP has wrapped. LoRA's factors stay as they are."""
    found = [m for name, m in projection.named_modules() if isinstance(m, nn.Linear) and "lora_" not in name]
    if not found:
        raise ConfigError(f"one of its projections is a {type(projection).__name__}, not a Linear")
    for linear in found:
        _check_unchanged(linear, nn.Linear)
    return found


def _check_unchanged(module: nn.Module, stock: type[nn.Module]) -> None:
    """FSDP2 makes a subclass for each module that it shards, and transformers may wrap the inherited method."""
    name = type(module).__name__
    if inspect.unwrap(type(module).forward) is not inspect.unwrap(stock.forward):
        raise ConfigError(f"its {name} has a forward pass of its own, unlike {stock.__name__}")
    if "forward" in vars(module) and not _is_aligned(module):
        raise ConfigError(f"the forward pass of its {name} has been replaced, as by device_map or a kernel library")
