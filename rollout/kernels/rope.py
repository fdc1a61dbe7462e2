"""Rotary embedding, fused with the per-head norm before it and the KV write after it."""

from typing import NamedTuple

import torch

from . import backend
from .attention_plan import AttentionMetadata
from .attention_tiles import FP8_LIMIT
from .backend import jit, load_hot, pdl_wait, power_of_two, tl
from .fp8 import quantise_reference, scale_for, to_codes
from .kv_layout import LayerCache
from .norm import normalised


class HeadNorm(NamedTuple):
    """Qwen3's RMS norm over each query and key head."""

    query: torch.Tensor
    key: torch.Tensor
    eps: float
    offset: float = 0.0
    """What is added to the weights."""


def rope_and_cache(
    qkv: torch.Tensor,
    cos_sin: torch.Tensor | None,
    cache: LayerCache,
    batch: AttentionMetadata,
    norm: HeadNorm | None = None,
    gated: bool = False,
) -> torch.Tensor:
    """Store the rotated keys and the values, and return the rotated queries, `[rows, heads, head_dim]`.

    A row of `qkv` holds the query, key and value heads, in that order. If `gated`, each query head is followed by its
    gate. A row of `cos_sin` (fp32) holds one position's cosines and then its sines. As many of a head's first elements
    are rotated as that row has, and none without it. There may be no query heads.
    """
    if not backend.use_triton(qkv):
        return rope_and_cache_reference(qkv, cos_sin, cache, batch, norm, gated)
    _, kv_heads, _, dim = cache.keys.shape
    rows, heads = len(qkv), (qkv.shape[1] // dim - 2 * kv_heads) >> gated
    queries = qkv.new_empty(rows, heads, dim)
    backend.launch(
        _rope_and_cache,
        (rows, 2),
        *(qkv, cos_sin, queries, *cache),
        *(batch.page_table, batch.page_table.stride(0), batch.slots, batch.positions),
        *(norm or (None, None, 0.0, 0.0)),
        GATED=gated,
        HEADS=heads,
        HEADS_PADDED=power_of_two(heads),
        KV_HEADS=kv_heads,
        KV_HEADS_PADDED=power_of_two(kv_heads),
        DIM=dim,
        HALF_PADDED=power_of_two(dim // 2),
        ROTATED=dim if cos_sin is None else cos_sin.shape[1],
        **cache.geometry(),
    )
    return queries


def rope_and_cache_reference(
    qkv: torch.Tensor,
    cos_sin: torch.Tensor | None,
    cache: LayerCache,
    batch: AttentionMetadata,
    norm: HeadNorm | None = None,
    gated: bool = False,
) -> torch.Tensor:
    _, kv_heads, page, dim = cache.keys.shape
    all_heads = qkv.view(len(qkv), -1, dim)
    queries, keys, values = all_heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    queries, keys = queries[:, :: 1 + gated].float(), keys.float()
    if norm:
        queries = normalised(queries, norm.query.float() + norm.offset, norm.eps)
        keys = normalised(keys, norm.key.float() + norm.offset, norm.eps)
    x = torch.cat([queries, keys], dim=1)
    if cos_sin is not None:
        cos, sin = cos_sin[batch.positions, None].chunk(2, dim=-1)
        low, high, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
        x = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)

    live = (batch.positions >= 0).nonzero()[:, 0]
    positions = batch.positions[live]
    pages = batch.page_table[batch.slots[live], positions // page]
    for new, table, scales in zip((x[live, -kv_heads:], values[live]), cache[:2], cache[2:], strict=True):
        assert table is not None
        if scales is not None:
            quantised = quantise_reference(new, short_scales=True)
            new, scales[pages, :, positions % page] = quantised.codes, quantised.scales[..., 0].to(scales.dtype)
        table[pages, :, positions % page] = new.to(table.dtype)
    return x[:, :-kv_heads].to(qkv.dtype).contiguous()


@jit
def _store_heads(low_at, high_at, scales, low, high, inside):
    """If there are `scales`, one for each head, they are stored too, and the heads in FP8.

    Attention reads no code as NaN, so a head that holds one gets NaN for its scale.
    """
    if scales is not None:
        low, high = low.to(tl.float32), high.to(tl.float32)
        fits = (tl.abs(low) < FP8_LIMIT) & (tl.abs(high) < FP8_LIMIT)
        sizes = tl.where(fits, tl.maximum(tl.abs(low), tl.abs(high)), float("inf"))
        scale = scale_for(tl.max(tl.where(inside, sizes, 0.0), axis=1))[:, None]
        scale = (scale.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        scale = tl.where(scale < float("inf"), scale, float("nan"))
        tl.store(scales, scale, mask=tl.max(inside.to(tl.int32), axis=1)[:, None] > 0)
        low, high = to_codes(low, scale), to_codes(high, scale)
    tl.store(low_at, low, mask=inside)
    tl.store(high_at, high, mask=inside)


@jit
def _rotate(
    source, target, scales, inside, sound, columns, cos_sin, position, weight, eps,
    OFFSET: tl.constexpr, DIM: tl.constexpr, ROTATED: tl.constexpr,
):  # fmt: skip
    """Rotate the heads at `source` into those at `target`, as pairs of elements. NaN where not `sound`."""
    lows, highs = columns, columns + DIM // 2
    if ROTATED < DIM:  # the other elements are paired too, and turn by no angle
        turning = columns < ROTATED // 2
        lows, highs = columns + tl.where(turning, 0, ROTATED // 2), columns + tl.where(turning, ROTATED // 2, DIM // 2)
    low = tl.load(source + lows, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(source + highs, mask=inside, other=0.0).to(tl.float32)
    if cos_sin is not None:
        angles = cos_sin + position * ROTATED + columns
        cos = load_hot(angles, mask=columns < ROTATED // 2, other=1.0)
        sin = load_hot(angles + ROTATED // 2, mask=columns < ROTATED // 2, other=0.0)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / DIM + eps)[:, None]
        low = low * scale * (load_hot(weight + lows, mask=columns < DIM // 2).to(tl.float32) + OFFSET)
        high = high * scale * (load_hot(weight + highs, mask=columns < DIM // 2).to(tl.float32) + OFFSET)
    if cos_sin is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    _store_heads(target + lows, target + highs, scales, tl.where(sound, low, float("nan")), high, inside)


@jit
def _rope_and_cache(
    qkv, cos_sin, queries, keys, values, key_scales, value_scales, page_table, table_width, slots, positions,
    query_norm, key_norm, eps,
    OFFSET: tl.constexpr, GATED: tl.constexpr, HEADS: tl.constexpr, HEADS_PADDED: tl.constexpr, KV_HEADS: tl.constexpr,
    KV_HEADS_PADDED: tl.constexpr, DIM: tl.constexpr, HALF_PADDED: tl.constexpr, ROTATED: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, SCALE_STRIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    position = load_hot(positions + row)
    slot = load_hot(slots + row)
    if position < 0:
        return
    columns = tl.arange(0, HALF_PADDED)[None, :]
    step: tl.constexpr = 2 * DIM if GATED else DIM
    source = qkv + row * (HEADS * step + 2 * KV_HEADS * DIM)
    if tl.program_id(1) == 0:
        heads = tl.arange(0, HEADS_PADDED)[:, None]
        is_query = (heads < HEADS) & (columns < DIM // 2)
        query, target = source + heads * step, queries + (row * HEADS + heads) * DIM
        _rotate(query, target, None, is_query, True, columns, cos_sin, position, query_norm, eps, OFFSET, DIM, ROTATED)
    else:
        kv_heads = tl.arange(0, KV_HEADS_PADDED)[:, None]
        inside = (kv_heads < KV_HEADS) & (columns < DIM // 2)
        page = load_hot(page_table + slot * table_width + position // PAGE).to(tl.int64)
        at = page * PAGE_STRIDE + (kv_heads * PAGE + position % PAGE) * DIM
        key = source + HEADS * step + kv_heads * DIM
        value = key + KV_HEADS * DIM + columns
        low, high = tl.load(value, mask=inside), tl.load(value + DIM // 2, mask=inside)
        # Attention hides a key by selection, but a value only by a zero weight, through which NaN would reach
        # earlier tokens and their cached pages. So a value that is not finite hands its fault to the key.
        limit: tl.constexpr = float("inf") if value_scales is None else FP8_LIMIT
        sound = (tl.abs(low).to(tl.float32) < limit) & (tl.abs(high).to(tl.float32) < limit)
        place = page * SCALE_STRIDE + kv_heads * PAGE + position % PAGE
        for_keys = None if key_scales is None else key_scales + place
        for_values = None if value_scales is None else value_scales + place
        _rotate(
            key, keys + at, for_keys, inside, sound, columns, cos_sin, position, key_norm, eps, OFFSET, DIM, ROTATED
        )
        low, high, low_at = tl.where(sound, low, 0.0), tl.where(sound, high, 0.0), values + at + columns
        _store_heads(low_at, low_at + DIM // 2, for_values, low, high, inside)
