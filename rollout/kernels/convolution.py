"""The short causal convolution, and the SiLU, that make Gated DeltaNet's queries, keys and values."""

import torch
from torch.nn import functional

from . import backend
from .backend import as_mask, cdiv, jit, load_hot, pdl_wait, tl
from .kv_layout import PAGE
from .state_layout import StateCache, StateMetadata, StateSpec, Wave, locate

_BLOCK = 1024
"""The channels that one program takes."""


def convolve(
    x: torch.Tensor, weight: torch.Tensor, cache: StateCache, batch: StateMetadata, wave: Wave | None, out: torch.Tensor
) -> None:
    """Fill `out`, `[rows, heads, width]`, for a wave's rows or else for a decode step, and keep the last inputs.

    A row of `x` starts with the query, key and value heads, in that order. `weight` is `[taps, channels]`.
    """
    if not backend.use_triton(x):
        return convolve_reference(x, weight, cache, batch, wave, out)
    spec, rows = cache.spec, wave.rows if wave else range(len(batch.positions))
    at_once = max(_BLOCK // spec.width, 1)
    shared = (x, *cache.arguments(), batch.table, batch.bounds)
    meta = cache.geometry() | {
        "STRIDE": x.stride(0),
        "PAGES": batch.table.shape[2],
        "INPUTS": cache.rows.inputs,
        "KEY_HEADS": spec.key_heads,
        "HEADS": spec.heads,
        "KEY_DIM": spec.key_dim,
        "VALUE_DIM": spec.value_dim,
        "PAST": spec.taps - 1,
        "RING": spec.ring,
        "AT_ONCE": at_once,
        "PAGE": PAGE,
    }
    groups = cdiv(spec.heads, at_once)
    placed = (batch.entries, batch.positions, rows.start)
    backend.launch(_convolve, (len(rows), groups), *shared, *placed, weight, out, **meta, TOKENS=batch.tokens)
    if wave:
        backend.launch(_keep_inputs, (len(wave.segments), groups), *shared, wave.segments.start, **meta)


def convolve_reference(
    x: torch.Tensor, weight: torch.Tensor, cache: StateCache, batch: StateMetadata, wave: Wave | None, out: torch.Tensor
) -> None:
    spec, past = cache.spec, cache.spec.taps - 1
    inputs, taps = padded_heads(x, spec), padded_heads(weight, spec).float()
    heads, back = (torch.arange(size, device=x.device) for size in (spec.heads, past))

    def index(pages: torch.Tensor, offsets: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Of the inputs at these offsets from the start of the block, for each state."""
        places = past + torch.where(offsets < 0, offsets, offsets % spec.ring)
        return cache.places(pages, (cache.rows.inputs + places[..., None] * spec.heads + heads).flatten(1))

    for nth in range(0 if wave else batch.tokens):
        live = (batch.positions[nth :: batch.tokens] >= 0).nonzero()[:, 0] * batch.tokens + nth
        entries, positions = batch.entries[live], batch.positions[live]
        offsets, pages = (positions % PAGE)[:, None], batch.table[entries, positions // PAGE % 2]
        earlier = cache.cells[index(pages, offsets - past + back)].unflatten(1, (past, spec.heads))
        window = torch.cat([earlier, inputs[live, None]], dim=1)
        out[live] = functional.silu((window * taps).sum(dim=1)).to(out.dtype)
        cache.cells[index(pages, offsets)] = inputs[live]
        last = offsets[:, 0] == PAGE - 1
        following = batch.table[entries, (positions + 1) // PAGE % 2][last]
        cache.cells[index(following, back[None] - past)] = window[last, 1:].flatten(1, 2)
    for segment in wave.segments if wave else ():
        assert batch.bounds is not None
        (first, stop), (source, target) = batch.bounds[segment : segment + 2].tolist(), batch.table[segment, :, None]
        earlier = cache.cells[index(source, back[None] - past)].view(past, *inputs.shape[1:])
        window = torch.cat([earlier.masked_fill(source[0, 0] < 0, 0), inputs[first:stop]])
        total = sum(window[tap : tap + stop - first] * taps[tap] for tap in range(spec.taps))
        out[first:stop] = functional.silu(total).to(out.dtype)  # type: ignore[arg-type]
        whole, left = (stop - first) // PAGE * PAGE, (stop - first) % PAGE
        offsets = torch.cat([back - past, torch.arange(max(left - past, 0), left, device=x.device)])
        cache.cells[index(target, offsets[None])] = window[past + whole + offsets].flatten(0, 1)[None]


def padded_heads(x: torch.Tensor, spec: StateSpec) -> torch.Tensor:
    keys, values = x[:, : spec.channels].tensor_split([2 * spec.key_heads * spec.key_dim], dim=1)
    heads = (keys.unflatten(1, (-1, spec.key_dim)), values.unflatten(1, (-1, spec.value_dim)))
    return torch.cat([functional.pad(each, (0, spec.width - each.shape[2])) for each in heads], dim=1)


@jit
def _channels(
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    AT_ONCE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """This program's heads and their channels, and which of those are no padding. Spare heads repeat the last one."""
    head = tl.minimum(tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE), HEADS - 1)[:, None]
    dims = tl.arange(0, WIDTH)[None, :]
    beyond = tl.maximum(head - 2 * KEY_HEADS, 0)
    real = dims < tl.where(head < 2 * KEY_HEADS, KEY_DIM, VALUE_DIM)
    return head, dims, (head - beyond) * KEY_DIM + beyond * VALUE_DIM + dims, real


@jit
def _place(offset, PAST: tl.constexpr, RING: tl.constexpr):
    """Which of the kept inputs is the one at this offset from the start of the block."""
    return PAST + tl.where(offset < 0, offset, offset % RING)


@jit(do_not_specialize=["page_count", "first_row", "start"])
def _convolve(
    x, cells, page_count, first_row, table, bounds, entries, positions, start, weight, out,
    DEPTH: tl.constexpr, CELL: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    PAGES: tl.constexpr, INPUTS: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PAST: tl.constexpr, RING: tl.constexpr, AT_ONCE: tl.constexpr, PAGE: tl.constexpr,
    TOKENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = (start + tl.program_id(0)).to(tl.int64)
    position, entry = load_hot(positions + row), load_hot(entries + row)
    if position < 0:
        return
    head, dims, channel, real = _channels(KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, AT_ONCE, WIDTH)
    offset, rows, own = position % PAGE, first_row + INPUTS + head, x + row * STRIDE + channel
    side = position // PAGE % 2 if bounds is None else 0
    pages = table + (2 * entry + side) * PAGES

    channels: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + (HEADS - 2 * KEY_HEADS) * VALUE_DIM
    total = tl.zeros([AT_ONCE, WIDTH], tl.float32)
    following = table + (2 * entry + 1 - side) * PAGES
    for back in tl.static_range(PAST, -1, -1):
        kept = rows + _place(offset - back, PAST, RING) * HEADS
        if back == 0:
            value = tl.load(own, mask=real, other=0.0)
        elif bounds is None:
            at = locate(cells, page_count, pages, kept, DEPTH, CELL, HEIGHT, WIDTH) + dims
            if back >= TOKENS:
                value = tl.load(at)
            elif row % TOKENS >= back:
                value = tl.load(own - back * STRIDE, mask=real, other=0.0)
            else:
                value = tl.load(at)
        elif row - back >= load_hot(bounds + entry):
            value = tl.load(own - back * STRIDE, mask=real, other=0.0)
        else:
            at = locate(cells, page_count, pages, kept, DEPTH, CELL, HEIGHT, WIDTH) + dims
            value = tl.load(at, mask=as_mask(position >= back), other=0.0)
        tap = load_hot(weight + (PAST - back) * channels + channel, mask=real, other=0.0)
        total += value.to(tl.float32) * tap.to(tl.float32)
        if bounds is None and back < PAST:
            at = locate(cells, page_count, following, rows + (PAST - 1 - back) * HEADS, DEPTH, CELL, HEIGHT, WIDTH)
            tl.store(at + dims, value, mask=as_mask(offset == PAGE - 1))
    tl.store(out + (row * HEADS + head) * WIDTH + dims, total / (1.0 + tl.exp(-total)))

    if bounds is None:
        tl.store(locate(cells, page_count, pages, kept, DEPTH, CELL, HEIGHT, WIDTH) + dims, value)


@jit(do_not_specialize=["page_count", "first_row", "start"])
def _keep_inputs(
    x, cells, page_count, first_row, table, bounds, start,
    DEPTH: tl.constexpr, CELL: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    PAGES: tl.constexpr, INPUTS: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PAST: tl.constexpr, RING: tl.constexpr, AT_ONCE: tl.constexpr, PAGE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A launch of its own, since a segment may end in the state that its first rows read."""
    pdl_wait(PDL)
    segment = start + tl.program_id(0)
    first = load_hot(bounds + segment)
    count = load_hot(bounds + segment + 1) - first
    head, dims, channel, real = _channels(KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, AT_ONCE, WIDTH)
    source, target, rows = table + 2 * segment * PAGES, table + (2 * segment + 1) * PAGES, first_row + INPUTS + head
    block = x + (first + count // PAGE * PAGE).to(tl.int64) * STRIDE + channel
    for back in tl.static_range(1, PAST + 1):
        kept = rows + (PAST - back) * HEADS
        if count >= PAGE:
            value = tl.load(block - back * STRIDE, mask=real, other=0.0)
        else:
            at = locate(cells, page_count, source, kept, DEPTH, CELL, HEIGHT, WIDTH) + dims
            value = tl.load(at, mask=as_mask(load_hot(source) >= 0), other=0.0)
        tl.store(locate(cells, page_count, target, kept, DEPTH, CELL, HEIGHT, WIDTH) + dims, value)
        offset = count % PAGE - back
        if offset >= 0:
            within = rows + _place(offset, PAST, RING) * HEADS
            ring = locate(cells, page_count, target, within, DEPTH, CELL, HEIGHT, WIDTH)
            tl.store(ring + dims, tl.load(block + offset * STRIDE, mask=real, other=0.0))
