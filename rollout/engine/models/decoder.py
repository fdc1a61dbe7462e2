"""The dense decoder behind Llama, Qwen2 and Qwen3: where its weights lie, and its forward pass."""

import torch
from torch.nn import functional

from ...kernels.attention import attention
from ...kernels.linear import compile_linear, linear
from ...kernels.norm import rms_norm
from ...kernels.paging import Batch, LayerCache
from ...kernels.rope import HeadNorm, rope_and_cache
from ...weight_sync.manifest import Box
from ..mapper import Layout, Part
from ..team import Team, portion
from .spec import ModelSpec

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def layout(spec: ModelSpec, rank: int = 0, size: int = 1) -> Layout:
    """The weights of one of `size` tensor-parallel ranks."""

    def whole(name: str, *shape: int) -> Part:
        return Part(name, shape, Box.whole(shape))

    def split(name: str, shape: tuple[int, ...], dim: int, unit: int = 1) -> Part:
        own = portion(shape[dim] // unit, rank, size)
        first, count = own.start, len(own)
        offsets = tuple(first * unit if d == dim else 0 for d in range(len(shape)))
        return Part(name, shape, Box(offsets, tuple(count * unit if d == dim else n for d, n in enumerate(shape))))

    hidden, dim = spec.hidden_size, spec.head_dim
    stored = {
        "embedding": [split(_EMBEDDING, (spec.vocab_size, hidden), 0)],
        "norm": [whole("model.norm.weight", hidden)],
    }
    if not spec.tied_head:
        stored["head"] = [split(_HEAD, (spec.vocab_size, hidden), 0)]
    for i in range(spec.layers):
        layer = f"model.layers.{i}"
        stored[f"{i}.attention_norm"] = [whole(f"{layer}.input_layernorm.weight", hidden)]
        stored[f"{i}.mlp_norm"] = [whole(f"{layer}.post_attention_layernorm.weight", hidden)]
        for x in "qk" if spec.head_norm else "":
            stored[f"{i}.{x}_norm"] = [whole(f"{layer}.self_attn.{x}_norm.weight", dim)]
        qkv = {f"{layer}.self_attn.{x}_proj": (spec.heads if x == "q" else spec.kv_heads) * dim for x in "qkv"}
        gate_up = {f"{layer}.mlp.{x}_proj": spec.mlp_size for x in ("gate", "up")}
        for key, heights, unit, biased in (
            ("qkv", qkv, dim, spec.qkv_bias),
            ("gate_up", gate_up, spec.mlp_unit, spec.mlp_bias),
        ):
            stored[f"{i}.{key}"] = [split(f"{name}.weight", (n, hidden), 0, unit) for name, n in heights.items()]
            if biased:
                stored[f"{i}.{key}_bias"] = [split(f"{name}.bias", (n,), 0, unit) for name, n in heights.items()]
        for key, name, width, unit, biased in (
            ("output", f"{layer}.self_attn.o_proj", spec.heads * dim, dim, spec.output_bias),
            ("down", f"{layer}.mlp.down_proj", spec.mlp_size, spec.mlp_unit, spec.mlp_bias),
        ):
            stored[f"{i}.{key}"] = [split(f"{name}.weight", (hidden, width), 1, unit)]
            if biased:
                stored[f"{i}.{key}_bias"] = [whole(f"{name}.bias", hidden)]
    interleaved = frozenset(key for key in stored if "gate_up" in key)
    return Layout(stored, interleaved, tied={_HEAD: _EMBEDDING} if spec.tied_head else {})


class Decoder:
    def __init__(self, spec: ModelSpec, weights: dict[str, torch.Tensor], cos_sin: torch.Tensor, team: Team) -> None:
        """`spec` is that of one rank."""
        self.spec, self.team, self._cos_sin = spec, team, cos_sin
        # Where the ranks' products are added up, the bias must count once.
        once = ("output_bias", "down_bias") if team.rank else ()
        self._weights = {key: weight for key, weight in weights.items() if not key.endswith(once)}
        self._head = weights["embedding" if spec.tied_head else "head"]

    def forward(
        self, tokens: torch.Tensor, cache: list[LayerCache], batch: Batch, kv_only: bool = False
    ) -> torch.Tensor:
        """Cache the tokens' keys and values, and return their final hidden states unless `kv_only`."""
        weights, eps = self._weights, self.spec.eps
        residual, update = self._embed(tokens), None
        for i, pages in enumerate(cache):
            x = rms_norm(residual, weights[f"{i}.attention_norm"], eps, add=update)
            norm = HeadNorm(weights[f"{i}.q_norm"], weights[f"{i}.k_norm"], eps) if self.spec.head_norm else None
            queries = rope_and_cache(self._project(x, f"{i}.qkv"), self._cos_sin, pages, batch, norm)
            if kv_only and i == len(cache) - 1:
                return x[:0]
            update = self.team.sum(self._project(attention(queries, pages, batch).flatten(1), f"{i}.output"))
            x = rms_norm(residual, weights[f"{i}.mlp_norm"], eps, add=update)
            update = self.team.sum(self._project(self._project(x, f"{i}.gate_up"), f"{i}.down"))
        return rms_norm(residual, weights["norm"], eps, add=update)

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        if self.team.size == 1:
            return linear(hidden, self._head, out=out)
        return self.team.join_columns(linear(hidden, self._head), out)

    def compile_products(self, most_tokens: int, most_logits: int) -> None:
        for key in ("0.qkv", "0.output", "0.gate_up", "0.down"):
            compile_linear(most_tokens, *self._projection(key))
        compile_linear(most_logits, self._head)

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        table = self._weights["embedding"]
        if self.team.size == 1:
            return functional.embedding(tokens, table)
        rows = tokens - portion(self.spec.vocab_size, self.team.rank, self.team.size).start
        nearest = rows.clamp(0, len(table) - 1)
        return self.team.sum(functional.embedding(nearest, table).masked_fill_((rows != nearest)[:, None], 0))

    def _project(self, x: torch.Tensor, key: str) -> torch.Tensor:
        return linear(x, *self._projection(key))

    def _projection(self, key: str) -> tuple[torch.Tensor, torch.Tensor | None, bool]:
        return self._weights[key], self._weights.get(f"{key}_bias"), key.endswith("gate_up")
