"""The engine's head norm, RoPE and attention, made differentiable. Tensors are `[tokens, heads, head_dim]`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.function import Function, once_differentiable

from ..kernels.attention import Scoring, attention, attention_reference
from ..kernels.paging import LayerCache
from ..kernels.rope import HeadNorm, rope_and_cache
from .autograd import gradients, launch
from .ops import torch_norm
from .packing import Packing

_WIDEST_FLASH_HEAD = 128


def attend(qkv: Sequence[torch.Tensor], norm: HeadNorm | None, packing: Packing, window: int | None) -> torch.Tensor:
    queries, keys = _Rotation.apply(packing, *qkv[:2], *(norm or (None, None, 0.0)))
    return _Attention.apply(packing, Scoring(window=window), queries, keys, qkv[2].contiguous())


def _as_cache(keys: torch.Tensor, values: torch.Tensor) -> LayerCache:
    return LayerCache(keys[:, :, None], values[:, :, None])


def _rotated(
    queries: torch.Tensor, keys: torch.Tensor, table: torch.Tensor, packing: Packing, norm: HeadNorm | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel also copies values, for which the keys stand in."""
    joined, rotated = torch.cat([queries, keys, keys], dim=1).flatten(1), keys.new_empty(keys.shape)
    cache = _as_cache(rotated, torch.empty_like(rotated))
    return launch(rope_and_cache, joined, table, cache, packing.batch, norm), rotated


class _Rotation(Function):
    @staticmethod
    def forward(ctx: Any, packing: Packing, queries: torch.Tensor, keys: torch.Tensor, *fields: Any) -> tuple[Any, ...]:
        norm = None if fields[0] is None else HeadNorm(*fields)
        ctx.packing, ctx.eps = packing, fields[2]
        if norm:
            ctx.save_for_backward(queries, norm.query, keys, norm.key)
        return _rotated(queries, keys, packing.rotation, packing, norm)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        for_queries, for_keys = _rotated(grads[0], grads[1], ctx.packing.reverse_rotation, ctx.packing)
        if not (saved := ctx.saved_tensors):
            return None, for_queries, for_keys, None, None, None
        norm, wanted = partial(torch_norm, ctx.eps), ctx.needs_input_grad
        queries, query_weight = gradients(norm, saved[:2], wanted[1:5:2], for_queries)
        keys, key_weight = gradients(norm, saved[2:], wanted[2:5:2], for_keys)
        return None, queries, keys, query_weight, key_weight, None


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, packing: Packing, scoring: Scoring, *qkv: torch.Tensor) -> torch.Tensor:
        queries, keys, values = qkv
        log_totals = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        with torch.autocast(queries.device.type, enabled=False):  # or the CPU's reference would lose its fp32
            out = launch(attention, queries, _as_cache(keys, values), packing.batch, scoring, log_totals)
        ctx.packing, ctx.scoring = packing, scoring
        ctx.save_for_backward(*qkv, out, log_totals)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        (*qkv, out, log_totals), packing, window = ctx.saved_tensors, ctx.packing, ctx.scoring.window

        def reference(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            return attention_reference(queries, _as_cache(keys, values), packing.batch, ctx.scoring)

        if not (out.is_cuda and out.element_size() == 2 and out.shape[2] <= _WIDEST_FLASH_HEAD):
            return None, None, *gradients(reference, qkv, ctx.needs_input_grad[2:], grad)
        no_dropout = out.new_empty(2, dtype=torch.uint64)  # the state of its generator, which is not read
        found = torch.ops.aten._flash_attention_backward(
            *(grad.contiguous(), *qkv, out, log_totals.T.contiguous()),
            *(packing.bounds, packing.bounds, packing.longest, packing.longest),
            dropout_p=0.0,
            is_causal=True,
            rng_state=no_dropout,
            unused=no_dropout,
            window_size_left=window - 1 if window else -1,
            window_size_right=0 if window else -1,
        )
        return None, None, *found
