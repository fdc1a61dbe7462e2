"""Paged causal attention in torch's ops: the CPU's path, and what the kernels are tested against."""

import functools
import math

import torch
from torch.nn import functional

from .attention_plan import PLAIN, AttentionMetadata, AttentionOptions
from .kv_layout import LayerCache

_REFERENCE_KEYS = 1 << 16
"""The most keys that are gathered at once."""


def attention_reference(
    queries: torch.Tensor,
    cache: LayerCache,
    batch: AttentionMetadata,
    options: AttentionOptions = PLAIN,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    out, attend = torch.zeros_like(queries), functools.partial(_attend_reference, cache, batch, options, sinks)
    live = (batch.positions >= 0).nonzero()[:, 0]
    decoding = live[live < (batch.decode.rows if batch.decode else 0)]
    at_once = max(_REFERENCE_KEYS // (int(batch.positions[decoding].max()) + 1), 1) if len(decoding) else 1
    width = batch.decode.width if batch.decode else 1
    sequences, counts = (decoding // width).unique_consecutive(return_counts=True)
    # A sequence's last live row stands in for those that take no part.
    lines = sequences[:, None] * width + torch.arange(width, device=live.device).minimum(counts[:, None] - 1)
    groups = [rows for rows in lines.split(at_once) if len(rows)]
    if batch.work is not None and len(rest := live[len(decoding) :]):
        runs = rest.split(batch.slots[rest].unique_consecutive(return_counts=True)[1].tolist())
        groups += [rows[None] for run in runs for rows in run.split(512)]
    for rows in groups:
        out[rows] = result = attend(queries[rows], rows)
        if rows.shape[1] > 1 and result.isnan().any():  # NaN passes through a mask, and must not reach earlier tokens
            for row in rows.view(-1, 1, 1):
                out[row] = attend(queries[row], row)
    return out


def _attend_reference(
    cache: LayerCache,
    batch: AttentionMetadata,
    options: AttentionOptions,
    sinks: torch.Tensor | None,
    queries: torch.Tensor,
    rows: torch.Tensor,
) -> torch.Tensor:
    """Attention for `rows`, `[sequences, tokens]`, in which each line belongs to one sequence."""
    _, kv_heads, page, dim = cache.keys.shape
    sequences, tokens = rows.shape
    positions = batch.positions[rows]
    oldest = (positions[:, :1] - (options.window or 2**31 - 1) + 1).clamp(min=0)
    span = oldest + torch.arange(int((positions[:, -1:] - oldest).max()) + 1, device=queries.device)
    # Padding repeats a sequence's last key, since what lies beyond it may be NaN.
    at = torch.minimum(span, positions[:, -1:])
    pages = batch.page_table[batch.slots[rows[:, :1]], at // page].long()
    heads = torch.arange(kv_heads, device=queries.device)[:, None]
    apart = cache.keys.stride(0) // dim
    index = (pages[:, None] * apart + heads * page + at[:, None] % page).flatten()
    tables = (x.as_strided(((len(x) - 1) * apart + kv_heads * page, dim), (dim, 1)) for x in (cache.keys, cache.values))
    keys, values = (x.index_select(0, index).view(sequences, kv_heads, -1, dim).float() for x in tables)
    for codes, scales in ((keys, cache.key_scales), (values, cache.value_scales)):
        if scales is not None:
            codes.mul_(scales[pages[:, None], heads, at[:, None] % page, None])

    grouped = queries.view(sequences, tokens, kv_heads, -1, dim).transpose(1, 2).float()
    last, span = positions[:, None, :, None], span[:, None, None]
    visible = (span <= last) & (span > last - options.window) if options.window else span <= last
    visible, flat = visible.repeat_interleave(grouped.shape[3], dim=2), grouped.flatten(2, 3)
    if options.cap or sinks is not None:
        scores = flat @ keys.mT * (dim**-0.5 if options.scale is None else options.scale)
        scores = (scores / options.cap).tanh() * options.cap if options.cap else scores
        scores = scores.masked_fill(~visible, -math.inf)
        total = scores.logsumexp(dim=-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.float().view(kv_heads, -1).repeat(1, tokens)[..., None])
        out = (scores - total).exp() @ values
    else:
        out = functional.scaled_dot_product_attention(flat, keys, values, attn_mask=visible, scale=options.scale)
    return out.reshape(grouped.shape).transpose(1, 2).flatten(2, 3).to(queries.dtype)
