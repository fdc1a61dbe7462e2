"""The forward pass of all native families."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch.nn import functional

from ...distributed.tensor_parallel import TPGroup, shard_range
from ...kernels.activation import sigmoid_gated
from ...kernels.attention import attention
from ...kernels.attention_plan import AttentionOptions
from ...kernels.convolution import convolve
from ...kernels.delta_blocks import Gates
from ...kernels.delta_rule import delta_rule
from ...kernels.experts import compile_experts, experts
from ...kernels.fp8 import Operand, Quantised
from ...kernels.kv_layout import KVSpec
from ...kernels.linear import compile_linear, linear
from ...kernels.norm import gated_norm, quantised_rms_norm, rms_norm
from ...kernels.rope import HeadNorm, rope_and_cache
from ...kernels.router import new_counts, route
from ...kernels.state_layout import StateSpec
from .base import Batch, Cache, Model
from .family import Family
from .rotary import rotary_table
from .sharding import layout
from .spec import ModelSpec

_PROJECTIONS = {"qkv", "output", "in_proj", "gates", "out_proj", "gate_up", "down", "router"}
_PROJECTIONS |= {"shared.gate_up", "shared.down"}


class Decoder(Model):
    def __init__(self, config: Any, family: Family, device: torch.device, tp_group: TPGroup, fp8: bool) -> None:
        spec = self.spec = ModelSpec.of(config, family)
        self.dimensions = spec.dimensions(tp_group.size)
        spec.check_for(device)
        self.layout, self.tp_group, self._config = layout(spec, tp_group.rank, tp_group.size, fp8), tp_group, config
        comparable = replace(spec, family=replace(family, layer=None))  # a function's repr has its address
        self.fingerprint = repr((comparable, sorted(config.rope_parameters.items())))

    def attach(self, weights: dict[str, Any], max_length: int) -> None:
        self.weights = self._biased_once(weights)
        self._head = weights["embedding" if self.spec.tied_head else "head"]
        self.cos_sin = rotary_table(self._config, self.spec.head_dim, max_length).to(self._head.device)

    def forward(self, tokens: torch.Tensor, cache: Cache, batch: Batch, cache_only: bool = False) -> torch.Tensor:
        spec, residual, update = self.spec, self._embed(tokens), None
        counts = new_counts(len(spec.routed), spec.family.experts, tokens.device)
        for i in range(spec.layers):
            layer = Layer(self, i, cache, batch, counts)
            if spec.family.layer:
                residual = spec.family.layer(layer, residual).contiguous()
                continue
            x = layer.normed("input_layernorm", residual, add=update)
            if cache_only and i == spec.layers - 1 and i not in spec.routed:
                residual = residual[: batch.rows.decode.rows if batch.rows.decode else 0]
            mixed = layer.attention(x, rows=len(residual))
            if not len(residual):
                return mixed
            update = layer.mlp(layer.normed("post_attention_layernorm", residual, add=mixed))
        return rms_norm(residual, self.weights["norm"], spec.eps, update, spec.family.norm_offset)

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        if self.tp_group.size == 1:
            return linear(hidden, self._head, out=out)
        return self.tp_group.all_gather(linear(hidden, self._head), out)

    def compile_matmuls(self, most_tokens: int, most_logits: int) -> None:
        keys = {key.partition(".")[2]: key for key in self.weights}
        for name in _PROJECTIONS & keys.keys():
            compile_linear(most_tokens, *self.projection(keys[name]))
        if self.spec.routed:
            weights = (self.weights[keys["experts.gate_up"]], self.weights[keys["experts.down"]])
            compile_experts(most_tokens, self.spec.family.experts_per_token, *weights)
        compile_linear(most_logits, self._head)

    def projection(self, key: str) -> tuple[Any, torch.Tensor | None, bool]:
        return self.weights[key], self.weights.get(f"{key}_bias"), key.endswith("gate_up")

    def _biased_once(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Where the ranks' matmuls are added up, only the first has the bias."""
        once = ("output_bias", "down_bias") if self.tp_group.rank else ()
        return {key: weight for key, weight in weights.items() if not key.endswith(once)}

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        table = self.weights["embedding"]
        if self.tp_group.size == 1:
            return functional.embedding(tokens, table)
        rows = tokens - shard_range(self.spec.vocab_size, self.tp_group.rank, self.tp_group.size).start
        nearest = rows.clamp(0, len(table) - 1)
        embedded = functional.embedding(nearest, table).masked_fill_((rows != nearest)[:, None], 0)
        return self.tp_group.all_reduce(embedded)


class Input(NamedTuple):
    """What projections read."""

    values: torch.Tensor
    quantised: Quantised | None = None
    """The same in FP8, if the kernel that made the values has made that too."""

    @classmethod
    def of(cls, x: "torch.Tensor | Input") -> "Input":
        return x if isinstance(x, Input) else cls(x.contiguous())

    def for_weight(self, weight: Operand) -> Operand:
        return self.values if self.quantised is None or isinstance(weight, torch.Tensor) else self.quantised


class Layer:
    """The steps of one layer in one pass. Each maps `[tokens, hidden_size]` to the same, whole on every rank.

    A family's own `layer` may use `index`, `norm`, `attention` and `mlp`.
    """

    def __init__(self, model: Decoder, index: int, cache: Cache, batch: Batch, counts: torch.Tensor) -> None:
        self.index, self._model, self._spec, self._family = index, model, model.spec, model.spec.family
        self._cache, self._batch = cache.layers[index], batch.layers[index]
        self._routes, self._rows, self._counts = cache.routes, batch.rows, counts

    def norm(self, name: str, x: torch.Tensor, add: torch.Tensor | None = None) -> torch.Tensor:
        return self.normed(name, x, add).values

    def normed(self, name: str, x: torch.Tensor, add: torch.Tensor | None = None) -> Input:
        arguments = (x.contiguous(), self._weight(name), self._spec.eps, add, self._family.norm_offset)
        return Input(*quantised_rms_norm(*arguments)) if self._model.layout.in_fp8 else Input(rms_norm(*arguments))

    def attention(self, x: torch.Tensor | Input, rows: int | None = None) -> torch.Tensor:
        """The layer's mixer, of either kind. It caches all rows, but `rows` may cut its result to the decoding ones."""
        x, is_recurrent = Input.of(x), isinstance(self._spec.mixers[self.index], StateSpec)
        mixed = self._delta_net(x)[:rows] if is_recurrent else self._attend(x, len(x.values) if rows is None else rows)
        if not len(mixed):
            return x.values[:0]
        return self._model.tp_group.all_reduce(self._project(mixed, "out_proj" if is_recurrent else "output"))

    def mlp(self, x: torch.Tensor | Input) -> torch.Tensor:
        x = Input.of(x)
        if self.index not in self._spec.routed:
            return self._model.tp_group.all_reduce(self._project(self._project(x, "gate_up"), "down"))
        nth, has_shared = self._spec.routed.index(self.index), bool(self._family.shared_expert_size)
        logits, kept = self._project(x, "router"), (self._routes[nth], self._counts[nth])
        choice = route(logits, self._family.renormalise, self._rows, *kept, has_shared)
        shared = self._project(self._project(x, "shared.gate_up"), "shared.down") if has_shared else None
        gate_up, down = self._weight("experts.gate_up"), self._weight("experts.down")
        mixture = experts(x.for_weight(gate_up), gate_up, down, choice, self._rows.positions, shared)
        return self._model.tp_group.all_reduce(mixture)

    def cache(self, qkv: torch.Tensor) -> torch.Tensor:
        """Stores an attention layer's projected keys and values. Gives the rotated queries, if there are any."""
        spec, family, norm = self._spec, self._family, None
        if family.head_norm:
            norm = HeadNorm(self._weight("q_norm"), self._weight("k_norm"), spec.eps, family.norm_offset)
        cos_sin = self._model.cos_sin if spec.rotary[self.index] else None
        return rope_and_cache(qkv, cos_sin, self._cache, self._batch, norm, family.attention_gate)

    def _attend(self, x: Input, rows: int) -> torch.Tensor:
        spec, family = self._spec, self._family
        queries = self.cache(qkv := self._project(x, "qkv"))
        if not rows:
            return qkv[:0]
        batch = self._batch if rows == len(qkv) else self._batch._replace(work=None)
        options = AttentionOptions(family.attention_scale, cast(KVSpec, spec.mixers[self.index]).window)
        mixed = attention(queries, self._cache, batch, options)[:rows]
        if family.attention_gate:
            mixed = sigmoid_gated(mixed, qkv.view(len(qkv), -1, mixed.shape[2])[:rows, 1 : 2 * mixed.shape[1] : 2])
        return mixed.flatten(1)

    def _delta_net(self, x: Input) -> torch.Tensor:
        projected, spec = self._project(x, "in_proj"), self._cache.spec
        output_gate, inputs = projected[:, spec.channels :].tensor_split([spec.value_heads * spec.value_dim], dim=1)
        inputs = self._project(x, "gates") if self._model.layout.in_fp8 else inputs
        gates = Gates(inputs, self._weight("A_log"), self._weight("dt_bias"))
        qkv = projected.new_empty(len(projected), spec.heads, spec.width)
        mixed = projected.new_empty(len(projected), spec.value_heads, spec.width, dtype=torch.float32)
        for batch, wave in self._batch:
            convolve(projected, self._weight("conv").view(spec.taps, -1), self._cache, batch, wave, qkv)
            delta_rule(qkv, gates, self._cache, batch, wave, mixed)
        return gated_norm(mixed, output_gate, self._weight("output_norm"), self._spec.eps)

    def _weight(self, key: str) -> Any:
        return self._model.weights[f"{self.index}.{key}"]

    def _project(self, x: torch.Tensor | Input, key: str) -> torch.Tensor:
        weight, bias, gated = self._model.projection(f"{self.index}.{key}")
        return linear(Input.of(x).for_weight(weight), weight, bias, gated)
