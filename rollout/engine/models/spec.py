"""A native model's sizes and settings, checked, and their division among tensor-parallel ranks."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...common import validate
from ...errors import ConfigError
from ...kernels.kv_layout import PAGE, KVSpec
from ...kernels.state_layout import StateSpec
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
    mixers: tuple[KVSpec | StateSpec, ...]
    """How each layer mixes tokens: by attention, or by Gated DeltaNet."""
    rotary: tuple[bool, ...]
    routed: tuple[int, ...]
    """The layers that have experts."""
    family: Family

    @classmethod
    def of(cls, config: Any, family: Family) -> "ModelSpec":
        if setting := unsupported_setting(config, family):
            recurrent = any(_per_layer("linear_attention", family.linear_attention, config.num_hidden_layers))
            remedy = "change the setting with the config option" if recurrent else "try family='transformers'"
            raise ConfigError(
                f"the model's config has {setting}, which its native family lacks; if the family option is set, check "
                f"it, and otherwise {remedy}"
            )
        layers, limit = config.num_hidden_layers, context_limit(config)
        windows = [w if w is None else _integer("window", w, 1) for w in _per_layer("window", family.window, layers)]
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        mixers = (
            _delta_net(config) if linear else KVSpec(heads, kv_heads, head_dim, w if w and w < limit else None)
            for linear, w in zip(_per_layer("linear_attention", family.linear_attention, layers), windows, strict=True)
        )
        routed = tuple(i for i in range(layers) if family.experts and i not in family.dense_layers)
        spec = cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size if len(routed) < layers else 0,
            layers=layers,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            eps=config.rms_norm_eps,
            context_limit=limit,
            tied_head=config.tie_word_embeddings,
            mixers=tuple(mixers),
            rotary=tuple(map(bool, _per_layer("rotary", family.rotary, layers))),
            routed=routed,
            family=family,
        )
        if spec.heads % spec.kv_heads:
            raise ConfigError(f"{spec.heads} attention heads cannot share {spec.kv_heads} KV heads evenly")
        if spec.routed:
            _integer("experts_per_token", family.experts_per_token, 1, _integer("experts", family.experts, 1, 4096))
            _integer("expert_size", family.expert_size, 1)
            _integer("shared_expert_size", family.shared_expert_size, 0)
        if family.layer is None and tuple(family.norms) != Family.norms:
            raise ConfigError("a family with norms of its own needs a `layer` that applies them")
        return spec

    @property
    def mlp_sizes(self) -> list[int]:
        """Of the kinds of MLP that the model has."""
        experts = (self.family.expert_size, self.family.shared_expert_size) if self.routed else ()
        return [size for size in (self.mlp_size, *experts) if size]

    def check_for(self, device: torch.device) -> None:
        heads = (mixer.head_dim if isinstance(mixer, KVSpec) else mixer.value_dim for mixer in self.mixers)
        if device.type == "cuda" and any(size % 8 for size in (self.hidden_size, *heads, *self.mlp_sizes)):
            raise ConfigError("on a GPU, hidden_size, intermediate_size and the heads' sizes must be multiples of 8")

    def dimensions(self, size: int) -> Dimensions:
        """Those of each of `size` tensor-parallel ranks."""
        counts = {(m.heads, m.kv_heads) if isinstance(m, KVSpec) else (m.value_heads, m.key_heads) for m in self.mixers}

        def divides(ranks: int) -> bool:
            return all(n % ranks == 0 and (shared % ranks == 0 or ranks % shared == 0) for n, shared in counts)

        most = min(min(counts)[0], self.vocab_size, *(width // mlp_unit(width) for width in self.mlp_sizes))
        if size > most or not divides(size):
            fitting = ", ".join(str(ranks) for ranks in range(1, most + 1) if divides(ranks))
            linear = {f", {m.value_heads} linear attention heads" for m in self.mixers if isinstance(m, StateSpec)}
            raise ConfigError(
                f"tensor_parallel_size={size} does not divide a model with {self.heads} attention heads, "
                f"{self.kv_heads} KV heads{''.join(linear)} and an MLP of {min(self.mlp_sizes)}; "
                f"these sizes do: {fitting}"
            )
        mixers = tuple(_share(mixer, size) for mixer in self.mixers)
        chosen = self.family.experts_per_token if self.routed else 0
        experts = chosen * (self.family.expert_size // size + self.hidden_size) + 3 * self.family.experts
        experts += self.family.shared_expert_size // size + self.hidden_size * bool(self.family.shared_expert_size)
        mixing = max(
            ((3 + 2 * self.family.attention_gate) * mixer.heads + 2 * mixer.kv_heads) * mixer.head_dim
            if isinstance(mixer, KVSpec)
            else (2 * mixer.heads + 5 * mixer.value_heads + 1) * mixer.width
            for mixer in mixers
        )
        activations = max(self.mlp_size // size, experts) + 4 * self.hidden_size + mixing
        return Dimensions(self.vocab_size, self.context_limit, mixers, activations, len(self.routed), chosen)


def _delta_net(config: Any) -> StateSpec:
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    if heads[1] % heads[0]:
        raise ConfigError(f"{heads[1]} value heads of linear attention cannot share {heads[0]} key heads evenly")
    keys, values = (_integer(x, getattr(config, x), 1, 256) for x in ("linear_key_head_dim", "linear_value_head_dim"))
    return StateSpec(*heads, keys, values, _integer("linear_conv_kernel_dim", config.linear_conv_kernel_dim, 2, PAGE))


def _share(mixer: KVSpec | StateSpec, size: int) -> KVSpec | StateSpec:
    """If there are fewer key heads than ranks, several ranks have the same one."""
    if isinstance(mixer, KVSpec):
        return mixer._replace(heads=mixer.heads // size, kv_heads=max(mixer.kv_heads // size, 1))
    return mixer._replace(value_heads=mixer.value_heads // size, key_heads=max(mixer.key_heads // size, 1))


def mlp_unit(width: int) -> int:
    """An MLP is split in multiples of this, which keeps its rows aligned."""
    return math.gcd(width, 8)


def _per_layer(name: str, value: Any, layers: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * layers
    if len(values) < layers:
        raise ConfigError(f"the model has {layers} layers, but its family gives {name} for {len(values)}")
    return values[:layers]


def unsupported_setting(config: Any, family: Family) -> str | None:
    """One that changes the maths and is not implemented."""
    rope = config.rope_parameters
    for name, value, supported in (
        ("hidden_act", config.hidden_act, ("silu", "swish")),
        ("is_causal", getattr(config, "is_causal", True), (True,)),
        ("rope_type", rope.get("rope_type"), STATIC_ROPE),
        ("partial_rotary_factor", None if family.partial_rotary else rope.get("partial_rotary_factor"), (None, 1)),
    ):
        if value not in supported:
            return f"{name}={value!r}"
    return None
