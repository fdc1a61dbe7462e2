"""Rotary embedding, fused with the per-head norm before it and the KV write after it."""

from typing import NamedTuple

import torch

from . import backend
from .attention_plan import AttentionMetadata
from .backend import jit, load_hot, pdl_wait, power_of_two, tl
from .kv_layout import LayerCache
from .norm import normalised


class HeadNorm(NamedTuple):
    """Qwen3's RMS norm over each query and key head."""

    query: torch.Tensor
    key: torch.Tensor
    eps: float


def rope_and_cache(
    qkv: torch.Tensor,
    cos_sin: torch.Tensor | None,
    cache: LayerCache,
    batch: AttentionMetadata,
    norm: HeadNorm | None = None,
) -> torch.Tensor:
    """Store the rotated keys and the values, and return the rotated queries, `[rows, heads, head_dim]`.

    A row of `qkv` holds the query, key and value heads, in that order. A row of `cos_sin` (fp32) holds one
    position's cosines and then its sines. Without it, nothing is rotated.
    """
    if not backend.use_triton(qkv):
        return rope_and_cache_reference(qkv, cos_sin, cache, batch, norm)
    _, kv_heads, page, dim = cache.keys.shape
    rows, heads = len(qkv), qkv.shape[1] // dim - 2 * kv_heads
    queries = qkv.new_empty(rows, heads, dim)
    backend.launch(
        _rope_and_cache,
        (rows, 2),
        *(qkv, cos_sin, queries, cache.keys, cache.values),
        *(batch.page_table, batch.page_table.stride(0), batch.slots, batch.positions),
        *(norm or (None, None, 0.0)),
        HEADS=heads,
        HEADS_PADDED=power_of_two(heads),
        KV_HEADS=kv_heads,
        KV_HEADS_PADDED=power_of_two(kv_heads),
        DIM=dim,
        HALF_PADDED=power_of_two(dim // 2),
        PAGE=page,
    )
    return queries


def rope_and_cache_reference(
    qkv: torch.Tensor,
    cos_sin: torch.Tensor | None,
    cache: LayerCache,
    batch: AttentionMetadata,
    norm: HeadNorm | None = None,
) -> torch.Tensor:
    _, kv_heads, page, dim = cache.keys.shape
    all_heads = qkv.view(len(qkv), -1, dim)
    x, values = all_heads[:, :-kv_heads].float(), all_heads[:, -kv_heads:]
    if norm:
        queries, keys = x[:, :-kv_heads], x[:, -kv_heads:]
        x = torch.cat([normalised(queries, norm.query, norm.eps), normalised(keys, norm.key, norm.eps)], dim=1)
    if cos_sin is not None:
        cos, sin = cos_sin[batch.positions, None].chunk(2, dim=-1)
        low, high = x.chunk(2, dim=-1)
        x = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    rotated = x.to(qkv.dtype)

    live = (batch.positions >= 0).nonzero()[:, 0]
    positions = batch.positions[live]
    pages = batch.page_table[batch.slots[live], positions // page]
    cache.keys[pages, :, positions % page] = rotated[live, -kv_heads:]
    cache.values[pages, :, positions % page] = values[live]
    return rotated[:, :-kv_heads].contiguous()


@jit
def _rotate(source, target, inside, sound, columns, cos_sin, position, weight, eps, DIM: tl.constexpr):
    """Rotate a block of heads. `source` and `target` point at their first halves. NaN where not `sound`."""
    half: tl.constexpr = DIM // 2
    low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(source + half, mask=inside, other=0.0).to(tl.float32)
    if cos_sin is not None:
        cos = load_hot(cos_sin + position * DIM + columns, mask=columns < half)
        sin = load_hot(cos_sin + position * DIM + half + columns, mask=columns < half)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / DIM + eps)[:, None]
        low = low * scale * load_hot(weight + columns, mask=columns < half).to(tl.float32)
        high = high * scale * load_hot(weight + half + columns, mask=columns < half).to(tl.float32)
    if cos_sin is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(target, tl.where(sound, low, float("nan")), mask=inside)
    tl.store(target + half, high, mask=inside)


@jit
def _rope_and_cache(
    qkv, cos_sin, queries, keys, values, page_table, table_width, slots, positions, query_norm, key_norm, eps,
    HEADS: tl.constexpr, HEADS_PADDED: tl.constexpr, KV_HEADS: tl.constexpr, KV_HEADS_PADDED: tl.constexpr,
    DIM: tl.constexpr, HALF_PADDED: tl.constexpr, PAGE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    position = load_hot(positions + row)
    slot = load_hot(slots + row)
    if position < 0:
        return
    columns = tl.arange(0, HALF_PADDED)[None, :]
    source = qkv + row * (HEADS + 2 * KV_HEADS) * DIM + columns
    if tl.program_id(1) == 0:
        heads = tl.arange(0, HEADS_PADDED)[:, None]
        is_query = (heads < HEADS) & (columns < DIM // 2)
        target = queries + (row * HEADS + heads) * DIM + columns
        _rotate(source + heads * DIM, target, is_query, True, columns, cos_sin, position, query_norm, eps, DIM)
    else:
        kv_heads = tl.arange(0, KV_HEADS_PADDED)[:, None]
        inside = (kv_heads < KV_HEADS) & (columns < DIM // 2)
        page = load_hot(page_table + slot * table_width + position // PAGE).to(tl.int64)
        at = ((page * KV_HEADS + kv_heads) * PAGE + position % PAGE) * DIM + columns
        value = source + (HEADS + KV_HEADS + kv_heads) * DIM
        low, high = tl.load(value, mask=inside), tl.load(value + DIM // 2, mask=inside)
        # Attention hides a key by selection, but a value only by a zero weight, through which NaN would reach
        # earlier tokens and their cached pages. So a value that is not finite hands its fault to the key.
        sound = (tl.abs(low) < float("inf")) & (tl.abs(high) < float("inf"))
        key = source + (HEADS + kv_heads) * DIM
        _rotate(key, keys + at, inside, sound, columns, cos_sin, position, key_norm, eps, DIM)
        tl.store(values + at, tl.where(sound, low, 0.0), mask=inside)
        tl.store(values + at + DIM // 2, tl.where(sound, high, 0.0), mask=inside)
