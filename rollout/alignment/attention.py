"""The engine's head norm, RoPE and attention as one differentiable op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import Function, once_differentiable

from ..kernels.attention import Scoring, attention, attention_reference
from ..kernels.paging import LayerCache
from ..kernels.rope import HeadNorm, rope_and_cache
from .autograd import gradients, launch
from .ops import norm_gradients
from .packing import Packing

_WIDEST_FLASH_HEAD = 128


class Attention(Function):
    """From the three projections, `[tokens, heads * head_dim]`, and the fields of a `HeadNorm` if there is one."""

    @staticmethod
    def forward(ctx: Any, packing: Packing, scoring: Scoring, *inputs: Any) -> torch.Tensor:
        projections, norm = inputs[:3], HeadNorm(*inputs[3:]) if inputs[3:] else None
        queries, cache = _rotated(torch.cat(projections, dim=1), packing.rotation, packing, norm)
        log_totals = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        out = launch(attention, queries, cache, packing.batch, scoring, log_totals)
        ctx.packing, ctx.scoring, ctx.eps = packing, scoring, norm and norm.eps
        normed = (projections[0], norm.query, projections[1], norm.key) if norm else ()
        ctx.save_for_backward(queries, *cache, out, log_totals, *normed)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        saved, packing = ctx.saved_tensors, ctx.packing
        rotated = _attention_gradients(saved[:5], packing, ctx.scoring, grad)
        for_queries, cache = _rotated(torch.cat(rotated, dim=1).flatten(1), packing.reverse_rotation, packing)
        for_keys, for_norm = cache.keys, list[Any]()
        if ctx.eps is not None:
            (for_queries, query_weight), (for_keys, key_weight) = (
                norm_gradients((x.view_as(normed), weight), ctx.eps, (True, True), normed)
                for x, weight, normed in ((*saved[5:7], for_queries), (*saved[7:], for_keys))
            )
            for_norm = [query_weight, key_weight, None]
        return None, None, for_queries.flatten(1), for_keys.flatten(1), rotated[2].flatten(1), *for_norm


def _rotated(
    qkv: torch.Tensor, table: torch.Tensor, packing: Packing, norm: HeadNorm | None = None
) -> tuple[torch.Tensor, LayerCache]:
    cache = LayerCache(qkv.new_empty(packing.cache_shape), qkv.new_empty(packing.cache_shape))
    return launch(rope_and_cache, qkv, table, cache, packing.batch, norm), cache


def _attention_gradients(saved: Sequence[torch.Tensor], packing: Packing, scoring: Scoring, grad: torch.Tensor) -> Any:
    """For the rotated queries, the rotated keys and the values, each `[tokens, heads, head_dim]`."""

    def reference(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return attention_reference(queries, LayerCache(keys[:, :, None], values[:, :, None]), packing.batch, scoring)

    queries, keys, values, out, log_totals = saved
    qkv = (queries, keys.squeeze(2), values.squeeze(2))
    if not (out.is_cuda and out.element_size() == 2 and out.shape[2] <= _WIDEST_FLASH_HEAD):
        return gradients(reference, qkv, (True, True, True), grad)
    unread = out.new_empty(2, dtype=torch.uint64)  # the state of dropout's generator
    return torch.ops.aten._flash_attention_backward.default(
        *(grad.contiguous(), *qkv, out, log_totals.t().contiguous()),
        *(packing.bounds, packing.bounds, packing.longest, packing.longest),
        dropout_p=0.0,
        is_causal=True,
        rng_state=unread,
        unused=unread,
        window_size_left=scoring.window - 1 if scoring.window else -1,
        window_size_right=0 if scoring.window else -1,
    )
