"""How each native family differs from Llama, and which family a model belongs to."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...common.plugins import Plugins
from ...errors import ConfigError

_PLUGINS = Plugins("rollout.families")
NEEDS_REMOTE_CODE = (
    "it needs remote code (its config has auto_map), which the engine never runs for a model, even with "
    "trust_remote_code=True; use a release of the model or of transformers that needs none, or add a family for it"
)


@dataclass(frozen=True, kw_only=True)
class Family:
    """How a model differs from Llama. docs/models.md gives each field's meaning."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False
    attention_scale: float | None = None
    window: int | Sequence[int | None] | None = None
    rotary: bool | Sequence[bool] = True
    experts: int = 0
    experts_per_token: int = 0
    expert_size: int = 0
    renormalise: bool = True
    dense_layers: Collection[int] = ()
    renames: Mapping[str, str] = field(default_factory=dict)
    norms: Sequence[str] = ("input_layernorm", "post_attention_layernorm")
    norm_offset: float = 0.0
    partial_rotary: bool = False
    attention_gate: bool = False
    linear_attention: bool | Sequence[bool] = False
    shared_expert_size: int = 0
    mtp_head: bool = False
    layer: Callable[[Any, torch.Tensor], torch.Tensor] | None = None


Describe = Callable[[Any], Family]
"""From a transformers config."""


def _llama(config: Any) -> Family:
    return Family(qkv_bias=config.attention_bias, output_bias=config.attention_bias, mlp_bias=config.mlp_bias)


def _windows(config: Any) -> list[int | None]:
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def _mistral(config: Any) -> Family:
    return Family(window=_windows(config))


def _qwen2(config: Any) -> Family:
    return Family(qkv_bias=True, window=_windows(config))


def _qwen3(config: Any) -> Family:
    return replace(_qwen2(config), qkv_bias=config.attention_bias, output_bias=config.attention_bias, head_norm=True)


def _qwen3_moe(config: Any) -> Family:
    layers = range(config.num_hidden_layers)
    return Family(
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        head_norm=True,
        window=config.sliding_window,
        experts=config.num_experts,
        experts_per_token=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        renormalise=config.norm_topk_prob,
        dense_layers=[i for i in layers if i in config.mlp_only_layers or (i + 1) % config.decoder_sparse_step],
    )


def _mixtral(config: Any) -> Family:
    return Family(
        window=config.sliding_window,
        experts=config.num_local_experts,
        experts_per_token=config.num_experts_per_tok,
        expert_size=config.intermediate_size,
        renames={"block_sparse_moe": "mlp", r"\bw1\b": "gate_proj", r"\bw2\b": "down_proj", r"\bw3\b": "up_proj"},
    )


def _qwen3_5_text(config: Any) -> Family:
    return Family(
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        head_norm=True,
        norm_offset=1.0,
        partial_rotary=True,
        attention_gate=True,
        linear_attention=[kind == "linear_attention" for kind in config.layer_types],
        mtp_head=True,
    )


def _qwen3_5_moe_text(config: Any) -> Family:
    return replace(
        _qwen3_5_text(config),
        experts=config.num_experts,
        experts_per_token=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        shared_expert_size=config.shared_expert_intermediate_size,
    )


_BUILT_IN = {
    each.__name__[1:]: each
    for each in (_llama, _mistral, _qwen2, _qwen3, _qwen3_moe, _mixtral, _qwen3_5_text, _qwen3_5_moe_text)
}


def find_family(name: str) -> Describe | None:
    """By a `model_type` or as `package.module:attribute`. Gives None for a type that no family is known for."""
    if not _PLUGINS.has(name):
        return _BUILT_IN.get(name)
    try:
        return _PLUGINS.load(name)
    except Exception as error:
        raise ConfigError(f"cannot import family {name!r}: {type(error).__name__}: {error}") from error


def family_names() -> list[str]:
    return sorted({*_BUILT_IN, *_PLUGINS.installed})
