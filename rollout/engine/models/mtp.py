"""Qwen3.5's head for multi-token prediction: one more layer, which shares the model's embedding and logits."""

from dataclasses import replace
from typing import Any, cast

import torch

from ...kernels.fp8 import Operand
from ...kernels.kv_layout import KVSpec
from ...kernels.linear import compile_linear, linear
from ...kernels.norm import rms_norm
from ...kernels.router import new_counts
from .base import Batch, Cache
from .decoder import Decoder, Layer
from .sharding import mtp_layout


class MtpHead(Decoder):
    def __init__(self, target: Decoder) -> None:
        spec, self._target, self.tp_group = target.spec, target, target.tp_group
        mixer = KVSpec(spec.heads, spec.kv_heads, spec.head_dim)
        self.spec = replace(spec, layers=1, mixers=(mixer,), rotary=(True,), routed=(0,) if spec.routed else ())
        self.dimensions = self.spec.dimensions(self.tp_group.size)
        self.layout = mtp_layout(self.spec, self.tp_group.rank, self.tp_group.size, bool(target.layout.in_fp8))

    def attach(self, weights: dict[str, Any], max_length: int) -> None:
        """After the target's."""
        self.weights = self._biased_once(weights) | {"embedding": self._target.weights["embedding"]}
        self._head, self.cos_sin = self._target._head, self._target.cos_sin

    def predict(self, tokens: torch.Tensor, hidden: torch.Tensor, cache: Cache, batch: Batch) -> torch.Tensor:
        """From hidden states and the tokens that were drawn from them, those that the next tokens are drawn from."""
        layer, residual = self._enter(tokens, hidden, cache, batch)
        mixed = layer.attention(layer.normed("input_layernorm", residual))
        return self._norm("norm", residual, layer.mlp(layer.normed("post_attention_layernorm", residual, add=mixed)))

    def remember(self, tokens: torch.Tensor, hidden: torch.Tensor, cache: Cache, batch: Batch) -> None:
        """Caches what `predict` would. Every token comes here, so the queries' weights are left unread."""
        layer, residual = self._enter(tokens, hidden, cache, batch)
        weight, bias = self._keys_and_values()
        layer.cache(linear(layer.normed("input_layernorm", residual).for_weight(weight), weight, bias))

    def compile_matmuls(self, most_tokens: int, most_logits: int) -> None:
        super().compile_matmuls(most_tokens, most_logits)
        compile_linear(most_tokens, self.weights["fc"])
        compile_linear(most_tokens, *self._keys_and_values())

    def _enter(
        self, tokens: torch.Tensor, hidden: torch.Tensor, cache: Cache, batch: Batch
    ) -> tuple[Layer, torch.Tensor]:
        inputs = [self._norm("pre_fc_norm_embedding", self._embed(tokens)), self._norm("pre_fc_norm_hidden", hidden)]
        counts = new_counts(len(self.spec.routed), self.spec.family.experts, tokens.device)
        return Layer(self, 0, cache, batch, counts), linear(torch.cat(inputs, dim=1), self.weights["fc"])

    def _keys_and_values(self) -> tuple[Operand, torch.Tensor | None]:
        """Their part of the attention's projection."""
        (weight, bias, _), own = self.projection("0.qkv"), cast(KVSpec, self.dimensions.layers[0])
        rows = slice(-2 * own.kv_heads * own.head_dim, None)
        return weight[rows], None if bias is None else bias[rows]

    def _norm(self, key: str, x: torch.Tensor, add: torch.Tensor | None = None) -> torch.Tensor:
        return rms_norm(x, self.weights[key], self.spec.eps, add, self.spec.family.norm_offset)
