"""What the families have in common, and how each one's config maps onto it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...errors import ConfigError

_FAMILIES: dict[str, Callable[[Any], dict[str, bool]]] = {
    "llama": lambda c: {"qkv_bias": c.attention_bias, "output_bias": c.attention_bias, "mlp_bias": c.mlp_bias},
    "qwen2": lambda c: {"qkv_bias": True},
    "qwen3": lambda c: {"qkv_bias": c.attention_bias, "output_bias": c.attention_bias, "head_norm": True},
}
# The other kinds change with the length of the sequence, so cached keys would go stale.
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")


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
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False

    @classmethod
    def from_config(cls, config: Any) -> "ModelSpec":
        _refuse_unsupported(config)
        spec = cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            eps=config.rms_norm_eps,
            context_limit=config.max_position_embeddings,
            tied_head=config.tie_word_embeddings,
            **_FAMILIES[config.model_type](config),
        )
        if spec.heads % spec.kv_heads:
            raise ConfigError(f"{spec.heads} attention heads cannot share {spec.kv_heads} KV heads evenly")
        return spec

    def of_one_rank(self, size: int) -> "ModelSpec":
        """The heads and the MLP that each of `size` tensor-parallel ranks has, at most."""

        def divides(ranks: int) -> bool:
            return self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)

        most = min(self.heads, self.mlp_size // self.mlp_unit, self.vocab_size)
        if size > most or not divides(size):
            sizes = ", ".join(str(ranks) for ranks in range(1, most + 1) if divides(ranks))
            raise ConfigError(
                f"tensor_parallel_size={size} does not divide a model with {self.heads} attention heads, "
                f"{self.kv_heads} KV heads and an MLP of {self.mlp_size}; these sizes do: {sizes}"
            )
        mlp_size = -(-self.mlp_size // self.mlp_unit // size) * self.mlp_unit
        return replace(self, heads=self.heads // size, kv_heads=max(self.kv_heads // size, 1), mlp_size=mlp_size)

    @property
    def mlp_unit(self) -> int:
        """The MLP is split in multiples of this, which keeps its rows aligned."""
        return math.gcd(self.mlp_size, 8)


def _refuse_unsupported(config: Any) -> None:
    """A setting that changes the maths and is not implemented is an error."""
    if config.model_type not in _FAMILIES:
        raise ConfigError(f"model_type {config.model_type!r} is not supported; these are: {', '.join(_FAMILIES)}")
    rope = config.rope_parameters
    window = (
        getattr(config, "sliding_window", None) if "sliding_attention" in getattr(config, "layer_types", ()) else None
    )
    for name, value, supported in (
        ("hidden_act", config.hidden_act, config.hidden_act in ("silu", "swish")),
        ("rope_type", rope.get("rope_type"), rope.get("rope_type") in _STATIC_ROPE),
        ("partial_rotary_factor", rope.get("partial_rotary_factor"), rope.get("partial_rotary_factor") in (None, 1)),
        ("sliding_window", window, window is None or window >= config.max_position_embeddings),
        (
            "quantization_config",
            getattr(config, "quantization_config", None),
            not getattr(config, "quantization_config", None),
        ),
    ):
        if not supported:
            raise ConfigError(f"the model's config has {name}={value!r}, which is not supported")


def rotary_table(config: Any, head_dim: int, length: int) -> torch.Tensor:
    """Each position's cosines and then its sines, in fp32 on the CPU, so that all devices get the same bits."""
    cpu, rope = torch.device("cpu"), config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device=cpu) / head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.arange(length, dtype=torch.float32, device=cpu)[:, None] * frequencies.to(cpu)
    # When several threads share a process's first cosines, MKL now and then gets one thread's part wrong by 1e-4.
    torch.zeros(1, dtype=torch.float32, device=cpu).cos()
    return torch.cat([angles.cos(), angles.sin()], dim=1) * scale
