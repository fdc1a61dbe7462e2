"""Paged causal attention, with one arithmetic for prefill, decode and shared prefixes.

Keys are cut into chunks at fixed absolute positions. `_attend` reduces one chunk to an fp32 partial
result, and `_fold` merges partial results from left to right. Prefill does both in one program.
Decode spreads the chunks over programs, each serving all the rows that share its chunk, and folds in a
second kernel. A large batch with drafts needs no such split, and takes the prefill's kernel. Keys that a
row may not see add exact zeros, so every path gives the same bits.

FP8 keys and values are widened as they are read, since sums of FP8 products are too short for a long context.
"""

import math
from typing import Any

import torch

from . import backend
from .attention_plan import CHUNK, PLAIN, STRIDE, AttentionMetadata, AttentionOptions, query_tiles
from .attention_reference import attention_reference
from .attention_tiles import in_order, in_parts, in_words, load_scales, side_by_side, times_keys, times_values
from .backend import jit, load_hot, pdl_start_next, pdl_wait, power_of_two, store_hot, tl
from .kv_layout import LayerCache

_TILE_BYTES = 1 << 14
_FP8_KEYS = 32
"""On an H200, decode over FP8 is fastest with this tile, one warp and five stages."""
_THIRD_OF_REGISTERS = 168


def attention(
    queries: torch.Tensor,
    cache: LayerCache,
    batch: AttentionMetadata,
    options: AttentionOptions = PLAIN,
    log_totals: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend from `queries`, `[rows, heads, head_dim]`, to the cached tokens up to each row's own.

    The prefill kernel fills `log_totals`, `[rows, heads]` in fp32, with each query's log-sum-exp of its scores. It
    writes nothing for rows that take no part.
    `sinks` gives each head one more score, which has no value. Pages behind a row's window may hold anything.
    """
    if not backend.use_triton(queries):
        return attention_reference(queries, cache, batch, options, sinks)
    heads, kv_heads = queries.shape[1], cache.keys.shape[1]
    out = torch.empty_like(queries)
    paged = (queries, *in_words(cache), batch.page_table, batch.page_table.stride(0), batch.positions)
    meta, fp8 = _constants(queries, cache, options), cache.key_scales is not None
    narrow, wide = query_tiles(heads // kv_heads * (batch.decode.width if batch.decode else 1))
    chip, row_bytes = backend.chip(queries.device), meta["DIM_PADDED"] * queries.element_size()

    def stages(deep: bool) -> int:
        """Each holds a tile of keys and one of values in shared memory, beside the queries."""
        most = 5 if deep and chip.hopper else 2
        return max(min(most, (chip.shared_memory // row_bytes - wide - 1) // (2 * meta["KEYS"])), 1)

    def prefill(work: torch.Tensor, beside: bool, **tiles: Any) -> None:
        others = (work, batch.slots, sinks, out, log_totals)
        backend.launch(_prefill, (len(work) * kv_heads,), *paged, *others, **meta, **tiles, BESIDE=beside)

    if batch.decode and batch.decode.unsplit is not None:
        # Over FP8, the fewest warps whose registers hold the tile are the fastest.
        warps = min(max(narrow * meta["DIM_PADDED"] // (16 * 128), 1), 4) if fp8 and narrow < 64 else 4
        prefill(batch.decode.unsplit, False, QUERIES=narrow, num_warps=warps, num_stages=stages(deep=fp8))
        return out

    # A graph fixes a grid but not the amount of work, so the decoding programs loop over the work items.
    decode, both = batch.decode, batch.decode is not None and batch.work is not None
    planned = (*paged, decode.work, decode.partial_starts, decode.partials) if decode else ()
    # A wide tile of FP8 mostly waits, so a multiprocessor should hold three such programs.
    threefold = fp8 and chip.wgmma and wide * meta["DIM_PADDED"] == 64 * 128
    wide_tile = {"QUERIES": wide} | ({"maxnreg": _THIRD_OF_REGISTERS} if threefold else {})
    if decode and decode.wide:
        tiles = wide_tile | {"DRAFTS": False, "num_stages": stages(deep=True)}
        grid = ((6 if threefold else 4) * chip.multiprocessors,)
        backend.launch(_decode, grid, *planned, **meta, **tiles, WIDE=True, BESIDE=False)
    # Prefill is bound by arithmetic and the narrow items by memory, so they run side by side.
    if batch.work is not None:
        prefill(batch.work, both, **wide_tile, num_stages=stages(deep=both or fp8))
    if decode:
        rows, sizes = decode.rows, {name: meta[name] for name in ("WINDOW", "DIM", "DIM_PADDED", "CHUNK")}
        tasks = rows // decode.width * kv_heads
        grid = (min(max(4 * tasks, (64 if fp8 else 8) * chip.multiprocessors), 64 * tasks),)
        if narrow == 16 and (tasks > 32 if fp8 else rows > 16 and meta["KEYS"] == 32):
            meta["num_warps"] = 1 if fp8 and meta["DIM_PADDED"] <= 128 else 2
        meta["num_stages"] = stages(deep=False) if narrow > 32 else max(stages(deep=fp8), 2)
        tiles = {"QUERIES": narrow, "DRAFTS": decode.width > 1}
        backend.launch(_decode, grid, *planned, **meta, **tiles, WIDE=False, BESIDE=both)
        partials = (decode.partial_starts, decode.partials)
        backend.launch(_merge, (heads, rows), batch.positions, *partials, sinks, out, **sizes, num_warps=1)
    return out


def _constants(queries: torch.Tensor, cache: LayerCache, options: AttentionOptions) -> dict[str, Any]:
    heads, (_, kv_heads, _, dim) = queries.shape[1], cache.keys.shape
    least_dim, most_keys = (16, STRIDE) if cache.key_scales is None else (32, _FP8_KEYS)  # a dot sums 16 terms or more
    padded = max(power_of_two(dim), least_dim)
    return {
        **cache.geometry(),
        "SCALE": math.log2(math.e) * (dim**-0.5 if options.scale is None else options.scale),
        "CAP": math.log2(math.e) * (options.cap or 0.0),
        "WINDOW": options.window or 0,
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "DIM": dim,
        "DIM_PADDED": padded,
        # The key tile is part of the arithmetic: it may depend on the model, but never on the batch.
        "KEYS": max(min(_TILE_BYTES // (padded * queries.element_size()), most_keys), 16),
        "CHUNK": CHUNK,
        "WGMMA": backend.chip(queries.device).wgmma,
    }


@jit
def _nothing(ROWS: tl.constexpr, DIM_PADDED: tl.constexpr):
    """The partial result of no keys. Its top score is finite so that differences of tops are never NaN."""
    top = tl.full([ROWS], -1e30, tl.float32)
    return top, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, DIM_PADDED], tl.float32)


@jit
def _beginning(sinks, query_head, DIM_PADDED: tl.constexpr):
    """The partial result that the chunks' are folded into."""
    top, total, weighted = _nothing(query_head.shape[0], DIM_PADDED)
    if sinks is not None:
        top, total = load_hot(sinks + query_head).to(tl.float32) * 1.4426950408889634, total + 1.0
    return top, total, weighted


@jit
def _fold(top, total, weighted, next_top, next_total, next_weighted):
    new_top = tl.maximum(top, next_top)
    left, right = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    return new_top, total * left + next_total * right, weighted * left[:, None] + next_weighted * right[:, None]


@jit
def _load_partial(partial, present, DIM: tl.constexpr, DIM_PADDED: tl.constexpr):
    dims = tl.arange(0, DIM_PADDED)[None, :]
    weighted = tl.load(partial[:, None] + dims, mask=present[:, None] & (dims < DIM), other=0.0)
    return tl.load(partial + DIM, present, other=-1e30), tl.load(partial + DIM + 1, present, other=0.0), weighted


@jit
def _normalise(total, weighted):
    """A total is at least 1, the weight of the top score, except in a row that takes no part."""
    return weighted * tl.div_rn(1.0, tl.maximum(total, 1.0))[:, None]


@jit
def _oldest_chunk(position, WINDOW: tl.constexpr, CHUNK: tl.constexpr):
    """The first chunk with a key that a query at `position` sees."""
    return tl.maximum(position - WINDOW + 1, 0) // CHUNK if WINDOW else 0


@jit
def _pages_from(pages, first, KEYS: tl.constexpr, PAGE: tl.constexpr, SINGLY: tl.constexpr):
    """The page of each key of a tile. Loading them `SINGLY` saves work on addresses, but takes more registers."""
    keys = tl.arange(0, KEYS)
    if PAGE == 1 or not SINGLY:
        return load_hot(pages + (first + keys) // PAGE)
    else:
        page = tl.full([KEYS], load_hot(pages + first // PAGE), tl.int32)
        for nth in tl.static_range(1, KEYS // PAGE):
            page = tl.where(keys // PAGE == nth, load_hot(pages + first // PAGE + nth), page)
        return page


@jit
def _attend(
    so_far, query, position, earliest, keys, values, key_scales, value_scales, pages, head, start, stop,
    SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, SCALE_STRIDE: tl.constexpr, WGMMA: tl.constexpr, FULL: tl.constexpr,
):  # fmt: skip
    """Add to a chunk's partial result the keys from `start` to `stop`. If `FULL`, none comes after any query.

    The result's weighted values have their parts side by side.
    """
    CODES: tl.constexpr = 1 if key_scales is None else 2  # in each element that is loaded
    WIDE: tl.constexpr = WGMMA and query.shape[0] >= 64
    dims, width = tl.arange(0, query.shape[1] // CODES)[None, :], DIM // CODES
    top, total, weighted = so_far
    query, weighted = in_parts(query, CODES, WIDE), in_parts(weighted, CODES, WIDE)
    for first in range(start, stop, KEYS):
        at = first + tl.arange(0, KEYS)
        page = _pages_from(pages, first, KEYS, PAGE, CODES == 2).to(tl.int64)
        place = head * PAGE + (tl.arange(0, KEYS) if CODES == 2 else at) % PAGE
        offsets = (page * (PAGE_STRIDE // CODES) + place * width)[:, None] + dims
        # In FP8, what else a page holds is read as finite codes, and gets a weight of 0.
        present = dims < width if FULL or (CODES == 2 and PAGE > 1) else (at < stop)[:, None] & (dims < width)
        if WINDOW:
            present &= (at > earliest - WINDOW)[:, None]
        key = tl.load(keys + offsets, mask=present, other=0)
        value = tl.load(values + offsets, mask=present, other=0)
        key_scale, value_scale = None, None
        if CODES == 2:
            places = page * SCALE_STRIDE + place
            stored = (at < stop) & (at > earliest - WINDOW) if WINDOW else at < stop
            read = stored if PAGE == 1 else at // PAGE >= (earliest - WINDOW + 1) // PAGE if WINDOW else None
            key_scale = load_scales(key_scales, places, read, PAGE > 1 and not WIDE)
            value_scale = load_scales(value_scales, places, read, PAGE > 1 and not WIDE)
            if WINDOW or not FULL:
                value_scale = tl.where(stored, value_scale, 0.0)

        scores = times_keys(query, key, key_scale, SCALE)
        if CAP != 0:
            scores = CAP - 2 * CAP / (tl.exp(scores * (2 / CAP)) + 1)
        if WINDOW:
            scores = tl.where(at[None, :] > position[:, None] - WINDOW, scores, float("-inf"))
        if not FULL:
            scores = tl.where(at[None, :] <= position[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_top[:, None])
        decay = tl.exp2(top - new_top)
        # The compiler picks the order of a float sum. Adding 1 leaves a weight's fixed-point value in the
        # mantissa, and integers sum the same in any order.
        fixed = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
        total = total * decay + tl.sum(fixed, axis=1).to(tl.float32) * 2.0**-23
        weighted = times_values(weights, value, value_scale, weighted, decay[:, None], query[0].dtype)
        top = new_top
    return top, total, side_by_side(weighted)


@jit
def _tile(positions, first, count, head, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, QUERIES: tl.constexpr):
    """The row, query head and position of each query of a tile. Unused queries get position -1."""
    index = tl.arange(0, QUERIES)
    row = first + index // GROUP
    position = load_hot(positions + row, mask=index < count * GROUP, other=-1)
    return row.to(tl.int64), head * GROUP + index % GROUP, position


@jit
def _prefill(
    queries, keys, values, key_scales, value_scales, page_table, table_width, positions, work, slots, sinks, out,
    log_totals, SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, SCALE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_PADDED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, CHUNK: tl.constexpr,
    WGMMA: tl.constexpr, BESIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    pdl_start_next(PDL and BESIDE)
    item, head = work + 2 * (tl.program_id(0) // KV_HEADS), tl.program_id(0) % KV_HEADS
    first, count = load_hot(item), load_hot(item + 1)
    row, query_head, position = _tile(positions, first, count, head, KV_HEADS, GROUP, QUERIES)
    dims = tl.arange(0, DIM_PADDED)[None, :]
    at = ((row * KV_HEADS * GROUP + query_head) * DIM)[:, None] + dims
    used = (position >= 0)[:, None] & (dims < DIM)
    query = tl.load(queries + at, mask=used, other=0.0)
    pages = page_table + tl.load(slots + first) * table_width
    length = tl.max(position) + 1

    nothing = _nothing(QUERIES, DIM_PADDED)
    top, total, weighted = _beginning(sinks, query_head, DIM_PADDED)
    earliest = tl.maximum(load_hot(positions + first, mask=count > 0, other=0), 0)
    oldest, before_all = _oldest_chunk(earliest, WINDOW, CHUNK) * CHUNK, earliest // CHUNK * CHUNK
    for FULL in tl.static_range(1, -1, -1):  # the chunks that need no causal mask, then the others
        for start in range(oldest if FULL else before_all, before_all if FULL else length, CHUNK):
            stop = start + CHUNK if FULL else tl.minimum(start + CHUNK, length)
            a, b, c = _attend(
                nothing, query, position, earliest, keys, values, key_scales, value_scales, pages, head, start, stop,
                SCALE, CAP, WINDOW, DIM, KEYS, PAGE, PAGE_STRIDE, SCALE_STRIDE, WGMMA, FULL,
            )  # fmt: skip
            top, total, weighted = _fold(top, total, weighted, a, b, c)
    result = _normalise(total, weighted).to(out.dtype.element_ty)
    tl.store(out + at, in_order(result, key_scales is not None), mask=used)
    if log_totals is not None:
        natural = (top + tl.log2(total)) * 0.6931471805599453  # the scores are in base 2
        tl.store(log_totals + row * KV_HEADS * GROUP + query_head, natural, mask=position >= 0)


@jit
def _decode(
    queries, keys, values, key_scales, value_scales, page_table, table_width, positions, work, partial_starts, partials,
    SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, SCALE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_PADDED: tl.constexpr,
    QUERIES: tl.constexpr, WIDE: tl.constexpr, KEYS: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr, WGMMA: tl.constexpr, DRAFTS: tl.constexpr, BESIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`BESIDE` a prefill, which has waited for all that came before, it only has to end after that prefill."""
    pdl_wait(PDL and not BESIDE)
    begin = 0 if WIDE else load_hot(work)
    end = load_hot(work if WIDE else work + 1)
    for task in range(begin * KV_HEADS + tl.program_id(0), end * KV_HEADS, tl.num_programs(0)):
        item, head = work + 5 * (task // KV_HEADS + 1), task % KV_HEADS
        first, count, pages = load_hot(item), load_hot(item + 1), page_table + load_hot(item + 2) * table_width
        start, stop = load_hot(item + 3), load_hot(item + 4)
        row, query_head, position = _tile(positions, first, count, head, KV_HEADS, GROUP, QUERIES)
        real = tl.arange(0, QUERIES) < count * GROUP
        dims = tl.arange(0, DIM_PADDED)[None, :]
        inside = real[:, None] & (dims < DIM)
        query = tl.load(queries + ((row * KV_HEADS * GROUP + query_head) * DIM)[:, None] + dims, inside, other=0.0)
        index = load_hot(partial_starts + row, mask=real, other=0).to(tl.int64) + start // CHUNK
        partial = partials + (index * KV_HEADS * GROUP + query_head) * (DIM + 4)

        so_far = _nothing(QUERIES, DIM_PADDED)
        if not WIDE:
            # Shared keys are all there. A sequence's own end where its last row stands.
            if DRAFTS:
                stop = tl.minimum(stop, tl.max(position) + 1)
            else:
                stop = tl.where(count > 1, stop, tl.minimum(stop, load_hot(positions + first) + 1))
            if start % CHUNK:
                so_far = _load_partial(partial, real, DIM, DIM_PADDED)
        earliest = tl.min(tl.where(position < 0, 1 << 30, position)) if WINDOW else 0
        if WINDOW:  # layers share the plan, which so holds chunks that this one has left behind
            stop = tl.where(start // CHUNK < _oldest_chunk(earliest, WINDOW, CHUNK), start, stop)
        top, total, weighted = _attend(
            so_far, query, position, earliest, keys, values, key_scales, value_scales, pages, head, start, stop,
            SCALE, CAP, WINDOW, DIM, KEYS, PAGE, PAGE_STRIDE, SCALE_STRIDE, WGMMA, WIDE,
        )  # fmt: skip
        # With an `if` in place of these masks, Triton 3.6 cannot compile the wide kernel for sm_100 or sm_103.
        has_keys = tl.full([QUERIES], start, tl.int32) < stop
        store_hot(partial[:, None] + dims, in_order(weighted, key_scales is not None), inside & has_keys[:, None])
        store_hot(partial + DIM, top, real & has_keys)
        store_hot(partial + DIM + 1, total, real & has_keys)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        pdl_wait(PDL and BESIDE)


@jit
def _merge(
    positions, partial_starts, partials, sinks, out,
    WINDOW: tl.constexpr, DIM: tl.constexpr, DIM_PADDED: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    head, heads, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    position, first = load_hot(positions + row), load_hot(partial_starts + row).to(tl.int64)
    if first < 0:  # the row prefills
        return
    chunks = (position + CHUNK) // CHUNK
    top, total, weighted = _beginning(sinks, head + tl.arange(0, 1), DIM_PADDED)
    for base in range(_oldest_chunk(position, WINDOW, CHUNK), chunks, 8):
        for offset in tl.static_range(8):  # unrolled, so that eight chunks' loads are in flight at once
            chunk = base + offset + tl.arange(0, 1)
            partial = partials + ((first + chunk) * heads + head) * (DIM + 4)
            a, b, c = _load_partial(partial, chunk < chunks, DIM, DIM_PADDED)
            top, total, weighted = _fold(top, total, weighted, a, b, c)
    dims = tl.arange(0, DIM_PADDED)[None, :]
    tl.store(out + (row * heads + head) * DIM + dims, _normalise(total, weighted), mask=dims < DIM)
