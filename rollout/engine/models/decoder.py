"""The forward pass of all native families."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from ...distributed.tensor_parallel import TPGroup, shard_range
from ...kernels.attention import AttentionOptions, attention
from ...kernels.attention_plan import AttentionMetadata
from ...kernels.experts import compile_experts, experts
from ...kernels.linear import compile_linear, linear
from ...kernels.norm import rms_norm
from ...kernels.rope import HeadNorm, rope_and_cache
from ...kernels.router import new_counts, route
from .base import Cache, Model
from .family import Family
from .rotary import rotary_table
from .sharding import layout
from .spec import ModelSpec


class Decoder(Model):
    def __init__(self, config: Any, family: Family, device: torch.device, tp_group: TPGroup) -> None:
        spec = self.spec = ModelSpec.of(config, family)
        self.dimensions = spec.dimensions(tp_group.size)
        spec.check_for(device)
        self.layout, self.tp_group, self._config = layout(spec, tp_group.rank, tp_group.size), tp_group, config
        comparable = replace(spec, family=replace(family, layer=None))  # a function's repr has its address
        self.fingerprint = repr((comparable, sorted(config.rope_parameters.items())))

    def attach(self, weights: dict[str, torch.Tensor], max_length: int) -> None:
        # Where the ranks' matmuls are added up, the bias must count once.
        once = ("output_bias", "down_bias") if self.tp_group.rank else ()
        self.weights = {key: weight for key, weight in weights.items() if not key.endswith(once)}
        self._head = weights["embedding" if self.spec.tied_head else "head"]
        self.cos_sin = rotary_table(self._config, self.spec.head_dim, max_length).to(self._head.device)

    def forward(
        self, tokens: torch.Tensor, cache: Cache, batch: AttentionMetadata, cache_only: bool = False
    ) -> torch.Tensor:
        spec, residual, update = self.spec, self._embed(tokens), None
        counts = new_counts(len(spec.routed), spec.family.experts, tokens.device)
        for i in range(spec.layers):
            layer = Layer(self, i, cache, batch, counts)
            if spec.family.layer:
                residual = spec.family.layer(layer, residual).contiguous()
                continue
            x = layer.norm("input_layernorm", residual, add=update)
            if cache_only and i == spec.layers - 1 and i not in spec.routed:
                return layer.queries(x)[:0]
            update = layer.mlp(layer.norm("post_attention_layernorm", residual, add=layer.attention(x)))
        return rms_norm(residual, self.weights["norm"], spec.eps, add=update)

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        if self.tp_group.size == 1:
            return linear(hidden, self._head, out=out)
        return self.tp_group.all_gather(linear(hidden, self._head), out)

    def compile_matmuls(self, most_tokens: int, most_logits: int) -> None:
        spec, keys = self.spec, ["0.qkv", "0.output"]
        for i in [i for i in range(spec.layers) if i not in spec.routed][:1]:
            keys += [f"{i}.gate_up", f"{i}.down"]
        for i in spec.routed[:1]:
            keys.append(f"{i}.router")
            weights = (self.weights[f"{i}.gate_up"], self.weights[f"{i}.down"])
            compile_experts(most_tokens, spec.family.experts_per_token, *weights)
        for key in keys:
            compile_linear(most_tokens, *self.projection(key))
        compile_linear(most_logits, self._head)

    def projection(self, key: str) -> tuple[torch.Tensor, torch.Tensor | None, bool]:
        return self.weights[key], self.weights.get(f"{key}_bias"), key.endswith("gate_up")

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        table = self.weights["embedding"]
        if self.tp_group.size == 1:
            return functional.embedding(tokens, table)
        rows = tokens - shard_range(self.spec.vocab_size, self.tp_group.rank, self.tp_group.size).start
        nearest = rows.clamp(0, len(table) - 1)
        embedded = functional.embedding(nearest, table).masked_fill_((rows != nearest)[:, None], 0)
        return self.tp_group.all_reduce(embedded)


class Layer:
    """The steps of one layer in one pass. Each maps `[tokens, hidden_size]` to the same, whole on every rank.

    A family's own `layer` may use `index`, `norm`, `attention` and `mlp`.
    """

    def __init__(
        self, model: Decoder, index: int, cache: Cache, batch: AttentionMetadata, counts: torch.Tensor
    ) -> None:
        self.index, self._model, self._spec = index, model, model.spec
        self._cache, self._batch, self._counts = cache, batch, counts

    def norm(self, name: str, x: torch.Tensor, add: torch.Tensor | None = None) -> torch.Tensor:
        return rms_norm(x.contiguous(), self._weight(name), self._spec.eps, add)

    def attention(self, x: torch.Tensor) -> torch.Tensor:
        options = AttentionOptions(self._spec.family.attention_scale, self._spec.windows[self.index])
        mixed = attention(self.queries(x), self._cache.layers[self.index], self._batch, options)
        return self._model.tp_group.all_reduce(self._project(mixed.flatten(1), "output"))

    def queries(self, x: torch.Tensor) -> torch.Tensor:
        """Also caches the keys and values."""
        spec = self._spec
        norm = HeadNorm(self._weight("q_norm"), self._weight("k_norm"), spec.eps) if spec.family.head_norm else None
        cos_sin = self._model.cos_sin if spec.rotary[self.index] else None
        return rope_and_cache(self._project(x, "qkv"), cos_sin, self._cache.layers[self.index], self._batch, norm)

    def mlp(self, x: torch.Tensor) -> torch.Tensor:
        if self.index not in self._spec.routed:
            return self._model.tp_group.all_reduce(self._project(self._project(x, "gate_up"), "down"))
        nth, batch = self._spec.routed.index(self.index), self._batch
        logits = self._project(x, "router")
        choice = route(logits, self._spec.family.renormalise, batch, self._cache.routes[nth], self._counts[nth])
        mixed = experts(x.contiguous(), self._weight("gate_up"), self._weight("down"), choice, batch.positions)
        return self._model.tp_group.all_reduce(mixed)

    def _weight(self, key: str) -> torch.Tensor:
        return self._model.weights[f"{self.index}.{key}"]

    def _project(self, x: torch.Tensor, key: str) -> torch.Tensor:
        return linear(x.contiguous(), *self._model.projection(f"{self.index}.{key}"))
