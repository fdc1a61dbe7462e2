"""The engine's head norm, RoPE and attention as one differentiable op."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.function import Function, once_differentiable

from ..kernels.attention import attention
from ..kernels.attention_plan import AttentionMetadata, AttentionOptions
from ..kernels.attention_reference import attention_reference
from ..kernels.fp8 import FP8
from ..kernels.kv_layout import SCALE_DTYPE, LayerCache
from ..kernels.rope import HeadNorm, rope_and_cache
from .ops import gradients, launch, norm_gradients
from .packing import Packing

_FLASH_HEADS = (*range(8, 193, 8), 256)
"""The sizes for which FlashAttention has a backward pass on every chip."""


class Attention(Function):
    """From the three projections, with a row for each token, and the fields of a `HeadNorm` if there is one.

    With an FP8 cache, the gradients pass straight through the rounding of the keys and the values.
    """

    @staticmethod
    def forward(ctx: Any, packing: Packing, options: AttentionOptions, rotary: bool, *inputs: Any) -> torch.Tensor:
        projections, norm = inputs[:3], HeadNorm(*inputs[3:]) if inputs[3:] else None
        heads = [x.view(len(x), -1, packing.head_dim) for x in projections]
        rows = packing.rank_rows if norm else packing.batch
        queries, cache = _rotated(heads, packing.rotation if rotary else None, rows, norm, packing.fp8_cache)
        log_totals = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        out = launch(attention, queries, cache, packing.batch, options, log_totals)
        ctx.packing, ctx.options, ctx.rotary, ctx.norm = packing, options, rotary, inputs[5:]
        ctx.shapes = [x.shape for x in projections]
        normed = (*heads[:2], norm.query, norm.key) if norm else ()
        ctx.save_for_backward(queries, *cache, out, log_totals, *normed)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        packing, (queries, keys, values, key_scales, value_scales, out, log_totals, *normed) = (
            ctx.packing,
            ctx.saved_tensors,
        )
        qkv = (queries, _widened(keys, key_scales, out.dtype), _widened(values, value_scales, out.dtype))
        for_qkv, for_norm = _attention_gradients(qkv, out, log_totals, packing, ctx.options, grad), []
        if ctx.rotary:
            for_queries, cache = _rotated(for_qkv, packing.reverse_rotation, packing.batch)
            for_qkv = [for_queries, cache.keys.squeeze(2), cache.values.squeeze(2)]
        if normed:
            (queries, keys, query_weight, key_weight), (eps, offset) = normed, ctx.norm
            back = partial(norm_gradients, eps=eps, wanted=(True, True), offset=offset)
            for_queries, for_query_weight = back((queries.contiguous(), query_weight), grad=for_qkv[0])
            for_keys, for_key_weight = back((keys, key_weight), grad=for_qkv[1])
            for_qkv, for_norm = [for_queries, for_keys, for_qkv[2]], [for_query_weight, for_key_weight, None, None]
        return None, None, None, *map(torch.reshape, for_qkv, ctx.shapes), *for_norm


def _widened(cached: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    return cached.squeeze(2) if scales is None else cached.squeeze(2).to(dtype).mul_(scales)


def _rotated(
    qkv: Sequence[torch.Tensor],
    table: torch.Tensor | None,
    rows: AttentionMetadata,
    norm: HeadNorm | None = None,
    fp8: bool = False,
) -> tuple[torch.Tensor, LayerCache]:
    """`qkv` is `[tokens, heads, head_dim]` thrice. `rows` may have a row for each rank of each token.

    The kernel is then the one that a rank has, whose norm may add in another order than one for more heads does.
    """
    (tokens, kv_heads, dim), count = qkv[1].shape, len(rows.positions)
    copies = max(count // tokens // kv_heads, 1)
    if copies > 1:
        qkv = [qkv[0], *(x.repeat_interleave(copies, dim=1) for x in qkv[1:])]
    if count > tokens:
        qkv = [x.reshape(count, -1, dim) for x in qkv]
    joined = torch.cat(tuple(qkv), dim=1).flatten(1)
    shape = (count, tokens * kv_heads * copies // count, 1, dim)
    parts = [joined.new_empty(shape, dtype=FP8 if fp8 else joined.dtype) for _ in range(2)]
    parts += [joined.new_empty(shape[:-1], dtype=SCALE_DTYPE) for _ in range(2 * fp8)]
    queries = launch(rope_and_cache, joined, table, LayerCache(*parts), rows, norm)
    if count > tokens:
        queries = queries.view(tokens, -1, dim)
        parts = [x.view(tokens, -1, *x.shape[2:])[:, ::copies].contiguous() for x in parts]
    return queries, LayerCache(*parts)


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

    if not (out.is_cuda and out.element_size() == 2 and out.shape[2] in _FLASH_HEADS):
        return gradients(reference, qkv, (True, True, True), grad)
    unread = out.new_empty(2, dtype=torch.uint64)  # the state of dropout's generator
    return torch.ops.aten._flash_attention_backward.default(
        *(grad.contiguous(), *qkv, out, log_totals.t().contiguous()),
        *(packing.bounds, packing.bounds, packing.longest, packing.longest),
        dropout_p=0.0,
        is_causal=True,
        rng_state=unread,
        unused=unread,
        scale=options.scale,
        window_size_left=options.window - 1 if options.window else -1,
        window_size_right=0 if options.window else -1,
    )
