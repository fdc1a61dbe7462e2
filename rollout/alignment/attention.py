"""The engine's head norm, RoPE and attention as one differentiable op."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.function import Function, once_differentiable

from ..kernels.attention import AttentionOptions, attention, attention_reference
from ..kernels.kv_layout import LayerCache
from ..kernels.rope import HeadNorm, rope_and_cache
from .ops import gradients, launch, norm_gradients
from .packing import Packing

_WIDEST_FLASH_HEAD = 128


class Attention(Function):
    """From the three projections, `[tokens, heads * head_dim]`, and the fields of a `HeadNorm` if there is one."""

    @staticmethod
    def forward(ctx: Any, packing: Packing, options: AttentionOptions, *inputs: Any) -> torch.Tensor:
        projections, norm = inputs[:3], HeadNorm(*inputs[3:]) if inputs[3:] else None
        queries, cache = _rotated(torch.cat(projections, dim=1), packing.rotation, packing, norm)
        log_totals = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        out = launch(attention, queries, cache, packing.batch, options, log_totals)
        ctx.packing, ctx.options, ctx.eps = packing, options, norm and norm.eps
        normed = (*projections[:2], norm.query, norm.key) if norm else ()
        ctx.save_for_backward(queries, *cache, out, log_totals, *normed)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        packing, (queries, keys, values, out, log_totals, *normed) = ctx.packing, ctx.saved_tensors
        qkv = (queries, keys.squeeze(2), values.squeeze(2))
        for_qkv = torch.cat(_attention_gradients(qkv, out, log_totals, packing, ctx.options, grad), dim=1).flatten(1)
        for_queries, (for_keys, for_values) = _rotated(for_qkv, packing.reverse_rotation, packing)
        for_norm = []
        if normed:
            queries, keys, query_weight, key_weight = normed
            back = partial(norm_gradients, eps=ctx.eps, wanted=(True, True))
            for_queries, for_query_weight = back((queries.view_as(for_queries), query_weight), grad=for_queries)
            for_keys, for_key_weight = back((keys.view_as(for_keys), key_weight), grad=for_keys)
            for_norm = [for_query_weight, for_key_weight, None]
        return None, None, for_queries.flatten(1), for_keys.flatten(1), for_values.flatten(1), *for_norm


def _rotated(
    qkv: torch.Tensor, table: torch.Tensor, packing: Packing, norm: HeadNorm | None = None
) -> tuple[torch.Tensor, LayerCache]:
    cache = LayerCache(qkv.new_empty(packing.cache_shape), qkv.new_empty(packing.cache_shape))
    return launch(rope_and_cache, qkv, table, cache, packing.batch, norm), cache


def _attention_gradients(
    qkv: Sequence[torch.Tensor],
    out: torch.Tensor,
    log_totals: torch.Tensor,
    packing: Packing,
    options: AttentionOptions,
    grad: torch.Tensor,
) -> Any:
    """For the rotated queries, the rotated keys and the values, each `[tokens, heads, head_dim]`."""

    def reference(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return attention_reference(queries, LayerCache(keys[:, :, None], values[:, :, None]), packing.batch, options)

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
        window_size_left=options.window - 1 if options.window else -1,
        window_size_right=0 if options.window else -1,
    )
