"""A native model's sizes and settings, checked, and their division among tensor-parallel ranks."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...common import validate
from ...errors import ConfigError
from .base import Dimensions
from .family import Family
from .rotary import STATIC_ROPE, context_limit

_integer = partial(validate.integer, ConfigError)


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    context_limit: int
    tied_head: bool
    windows: tuple[int | None, ...]
    rotary: tuple[bool, ...]
    routed: tuple[int, ...]
    """The layers that have experts."""
    family: Family

    @classmethod
    def of(cls, config: Any, family: Family) -> "ModelSpec":
        if setting := unsupported_setting(config):
            raise ConfigError(
                f"the model's config has {setting}, which native families lack; try family='transformers'"
            )
        layers, limit = config.num_hidden_layers, context_limit(config)
        windows = [w if w is None else _integer("window", w, 1) for w in _per_layer("window", family.window, layers)]
        spec = cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            layers=layers,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            eps=config.rms_norm_eps,
            context_limit=limit,
            tied_head=config.tie_word_embeddings,
            windows=tuple(window if window and window < limit else None for window in windows),
            rotary=tuple(map(bool, _per_layer("rotary", family.rotary, layers))),
            routed=tuple(i for i in range(layers) if family.experts and i not in family.dense_layers),
            family=family,
        )
        if spec.heads % spec.kv_heads:
            raise ConfigError(f"{spec.heads} attention heads cannot share {spec.kv_heads} KV heads evenly")
        if spec.routed:
            _integer("experts_per_token", family.experts_per_token, 1, _integer("experts", family.experts, 1, 4096))
            _integer("expert_size", family.expert_size, 1)
        if family.layer is None and tuple(family.norms) != Family.norms:
            raise ConfigError("a family with norms of its own needs a `layer` that applies them")
        return spec

    @property
    def mlp_sizes(self) -> list[int]:
        """Of the kinds of MLP that the model has."""
        return [self.mlp_size] * (len(self.routed) < self.layers) + [self.family.expert_size] * bool(self.routed)

    def check_for(self, device: torch.device) -> None:
        if device.type == "cuda" and any(size % 8 for size in (self.hidden_size, self.head_dim, *self.mlp_sizes)):
            raise ConfigError("on a GPU, hidden_size, intermediate_size and head_dim must be multiples of 8")

    def dimensions(self, size: int) -> Dimensions:
        """Those of each of `size` tensor-parallel ranks."""

        def divides(ranks: int) -> bool:
            return self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)

        most = min(self.heads, self.vocab_size, *(width // mlp_unit(width) for width in self.mlp_sizes))
        if size > most or not divides(size):
            fitting = ", ".join(str(ranks) for ranks in range(1, most + 1) if divides(ranks))
            raise ConfigError(
                f"tensor_parallel_size={size} does not divide a model with {self.heads} attention heads, "
                f"{self.kv_heads} KV heads and an MLP of {min(self.mlp_sizes)}; these sizes do: {fitting}"
            )
        heads, kv_heads = self.heads // size, max(self.kv_heads // size, 1)
        chosen = self.family.experts_per_token if self.routed else 0
        experts = chosen * (self.family.expert_size // size + self.hidden_size) + 3 * self.family.experts
        attention = (3 * heads + 2 * kv_heads) * self.head_dim
        activations = max(self.mlp_size // size, experts) + 4 * self.hidden_size + attention
        sizes = (self.vocab_size, self.context_limit, self.layers, heads, kv_heads, self.head_dim, activations)
        return Dimensions(*sizes, routed_layers=len(self.routed), experts_per_token=chosen)


def mlp_unit(width: int) -> int:
    """An MLP is split in multiples of this, which keeps its rows aligned."""
    return math.gcd(width, 8)


def _per_layer(name: str, value: Any, layers: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * layers
    if len(values) < layers:
        raise ConfigError(f"the model has {layers} layers, but its family gives {name} for {len(values)}")
    return values[:layers]


def unsupported_setting(config: Any) -> str | None:
    """One that changes the maths and is not implemented."""
    rope = config.rope_parameters
    for name, value, supported in (
        ("hidden_act", config.hidden_act, ("silu", "swish")),
        ("is_causal", getattr(config, "is_causal", True), (True,)),
        ("rope_type", rope.get("rope_type"), STATIC_ROPE),
        ("partial_rotary_factor", rope.get("partial_rotary_factor"), (None, 1)),
    ):
        if value not in supported:
            return f"{name}={value!r}"
    return None
