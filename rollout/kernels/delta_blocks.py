"""What a block of the gated delta rule does, as far as that follows from its own queries, keys and gates.

`delta_rule` has the rule. This part of it needs no matrix, so all blocks are done side by side, by one warp each.
"""

from typing import NamedTuple

import torch

from . import backend
from .backend import as_mask, jit, load_hot, pdl_wait, tl
from .kv_layout import PAGE
from .state_layout import StateCache, StateMetadata, Wave, live_rows, locate

EPS = 1e-6
"""Added to the squared lengths of queries and keys."""


class Gates(NamedTuple):
    inputs: torch.Tensor
    """`[rows, 2 * value_heads]`: each token's `b` and then its `a`. The rows need not be adjacent."""
    log_rate: torch.Tensor
    bias: torch.Tensor


class Blocks(NamedTuple):
    """With an entry for each decoding sequence, or at `row // PAGE + segment` for a prefill's block from that row."""

    triangles: torch.Tensor
    """`[entries, value_heads, 2, PAGE, PAGE]`, from earlier tokens to later ones. The first turns the errors of the
    block's starting matrix into updates, and the second those into outputs. Their entries are never much above 1, so a
    bf16 model has them in fp16, which is more exact."""
    scales: torch.Tensor
    """`[entries, value_heads, 4, PAGE]`, fp32. For each token: the factors of what its key and its query read from the
    starting matrix, that of what it adds to the next one, and the decay over the whole block."""


def solve_blocks(qkv: torch.Tensor, gates: Gates, cache: StateCache, batch: StateMetadata, wave: Wave | None) -> Blocks:
    """For a wave, or else for a decode step. The tokens of a block that is not full are kept in its state."""
    spec, rows = cache.spec, cache.rows
    sequences = len(batch.positions) // batch.tokens
    shape = (len(qkv) // PAGE + len(batch.table) if wave else sequences, spec.value_heads)
    blocks = Blocks(
        qkv.new_empty(*shape, 2, PAGE, PAGE, dtype=torch.float32 if qkv.element_size() == 4 else torch.float16),
        qkv.new_empty(*shape, 4, PAGE, dtype=torch.float32),
    )
    backend.launch(
        _solve,
        (spec.value_heads * (len(wave.blocks) if wave else sequences),),
        *(qkv, *gates, *blocks, *cache.arguments(), batch.table, batch.entries, batch.positions),
        *(batch.bounds, batch.block_rows, wave.blocks.start if wave else 0),
        **cache.geometry(),
        STRIDE=gates.inputs.stride(0),
        PAGES=batch.table.shape[2],
        KEYS_AT=rows.keys,
        VALUES_AT=rows.values,
        GATES_AT=rows.gates,
        KEY_HEADS=spec.key_heads,
        VALUE_HEADS=spec.value_heads,
        SCALE=spec.key_dim**-0.5,
        EPS=EPS,
        PAGE=PAGE,
        TOKENS=batch.tokens,
        num_warps=1,
        maxnreg=168,
    )
    return blocks


@jit
def dot(a, b, total=None):
    return tl.dot(a, b, total, input_precision="ieee")


@jit
def _is_finite(x):
    return tl.abs(x.to(tl.float32)) < float("inf")


@jit
def _invert(upper, s, t, dtype: tl.constexpr):
    """The inverse of `I + upper`, from those of its diagonal blocks, whose size doubles. No term grows on the way."""
    inverse = tl.where(s == t, 1.0, tl.where((s ^ t) == 1, -upper, 0.0))
    for level in tl.static_range(1, 6):
        if 1 << level < upper.shape[0]:
            corner = tl.where((s ^ t) >> level == 1, -upper, 0.0).to(dtype)
            rounded = inverse.to(dtype)
            inverse = dot(dot(rounded, corner).to(dtype), rounded, inverse)
    return inverse


@jit
def count_halvings(a, log_rate, bias):
    """How often a token halves the matrix, in fixed point with 22 bits. After 31 times nothing is left."""
    x = a.to(tl.float32) + bias.to(tl.float32)
    grown = tl.exp(x)
    series = grown * (1.0 - grown * (0.5 - grown * (1.0 / 3.0)))
    softplus = tl.where(x > 20.0, x, tl.where(grown < 0.01, series, tl.log(1.0 + grown)))
    halvings = tl.minimum(tl.exp(log_rate.to(tl.float32)) * softplus * 1.4426950408889634, 31.0)
    return (halvings * 2.0**22 + 0.5).to(tl.int32)


@jit
def decay_over(halvings):
    return tl.exp2(halvings.to(tl.float32) * -(2.0**-22))


@jit
def describe(q, k, halvings, b, triangles, scales, SCALE: tl.constexpr, EPS: tl.constexpr, PAGE: tl.constexpr):
    """Every sum of floats is a matmul or has one term that is not zero, so the compiler has no order to choose."""
    tokens = tl.arange(0, PAGE)
    s, t = tokens[:, None], tokens[None, :]
    so_far, whole = tl.cumsum(halvings, 0), tl.sum(halvings)
    beta = 1.0 / (1.0 + tl.exp(-b.to(tl.float32)))
    # Queries and keys are never rounded again: what is made of them is divided by their lengths.
    overlaps = dot(k, k.T)
    k_scale = tl.rsqrt(tl.sum(tl.where(s == t, overlaps, 0.0), axis=1) + EPS)
    q_scale = tl.rsqrt(tl.sum(tl.where(s == t, dot(q, q.T), 0.0), axis=1) + EPS) * SCALE
    between = tl.where(s <= t, decay_over(tl.maximum(so_far[None, :] - so_far[:, None], 0)), 0.0) * k_scale[:, None]
    upper = tl.where(s < t, overlaps * between * (k_scale * beta)[None, :], 0.0)
    tl.store(triangles + s * PAGE + t, _invert(upper, s, t, triangles.dtype.element_ty) * beta[:, None])
    tl.store(triangles + (PAGE + s) * PAGE + t, dot(k, q.T) * between * q_scale[None, :])
    tl.store(scales + tokens, k_scale * decay_over(so_far))
    tl.store(scales + PAGE + tokens, q_scale * decay_over(so_far))
    tl.store(scales + 2 * PAGE + tokens, k_scale * decay_over(whole - so_far))
    tl.store(scales + 3 * PAGE + tokens, decay_over(whole))


@jit(do_not_specialize=["page_count", "first_row", "start"])
def _solve(
    qkv, gates, log_rates, biases, triangles, scales, cells, page_count, first_row, table, entries, positions,
    bounds, block_rows, start,
    DEPTH: tl.constexpr, CELL: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    PAGES: tl.constexpr, KEYS_AT: tl.constexpr, VALUES_AT: tl.constexpr, GATES_AT: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, SCALE: tl.constexpr, EPS: tl.constexpr, PAGE: tl.constexpr,
    TOKENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    item, head = start + tl.program_id(0) // VALUE_HEADS, tl.program_id(0) % VALUE_HEADS
    row = (item * TOKENS if bounds is None else load_hot(block_rows + item)).to(tl.int64)
    position, entry = load_hot(positions + row), load_hot(entries + row)
    if position < 0:
        return
    # The block's tokens from `first` to `stop` are in the batch, and the earlier ones in the state.
    if bounds is None:
        first, side, index = position % PAGE, position // PAGE % 2, row // TOKENS
        stop = first + live_rows(positions, row, TOKENS)
    else:
        first, stop, side, index = 0, load_hot(bounds + entry + 1) - row.to(tl.int32), 1, row // PAGE + entry
    sharing: tl.constexpr = VALUE_HEADS // KEY_HEADS
    tokens, dims, key_head = tl.arange(0, PAGE), tl.arange(0, WIDTH)[None, :], head // sharing
    present, pages, gate_row = tokens < stop, table + (2 * entry + side) * PAGES, first_row + GATES_AT + head
    new = present & (tokens >= first)
    kept_k = locate(cells, page_count, pages, first_row + KEYS_AT + key_head * PAGE, DEPTH, CELL, HEIGHT, WIDTH)
    kept_v = locate(cells, page_count, pages, first_row + VALUES_AT + head * PAGE, DEPTH, CELL, HEIGHT, WIDTH)
    kept_b = locate(cells, page_count, pages, gate_row, DEPTH, CELL, HEIGHT, WIDTH) + tokens
    kept_a = locate(cells, page_count, pages, gate_row + VALUE_HEADS, DEPTH, CELL, HEIGHT, WIDTH) + tokens
    kept_k, kept_v = kept_k + tokens[:, None] * WIDTH, kept_v + tokens[:, None] * WIDTH

    rows = row - first + tokens
    own, own_gates = qkv + rows[:, None] * (2 * KEY_HEADS + VALUE_HEADS) * WIDTH, gates + rows * STRIDE + head
    q = tl.load(own + key_head * WIDTH + dims, new[:, None], 0.0)
    k = tl.load(tl.where(new[:, None], own + (KEY_HEADS + key_head) * WIDTH, kept_k) + dims, present[:, None], 0.0)
    b = tl.load(tl.where(new, own_gates, kept_b), present, 0.0)
    a = tl.load(tl.where(new, own_gates + VALUE_HEADS, kept_a), present, 0.0)
    v_at = own + (2 * KEY_HEADS + head) * WIDTH + dims
    if TOKENS > 1:
        # A draft's NaN would reach the tokens before it through their zeros. So it hands its fault to its query.
        is_draft, v = (tokens > first)[:, None], tl.load(v_at, new[:, None], 0.0)
        bad_k, bad_v = is_draft & ~_is_finite(k), is_draft & ~_is_finite(v)
        bad_gates = (tokens > first) & ~(_is_finite(a) & _is_finite(b))
        is_bad = (tl.max((bad_k | bad_v).to(tl.int32), axis=1) > 0) | bad_gates
        q = tl.where(is_bad[:, None], float("nan"), q).to(q.dtype)
        k, v = tl.where(bad_k, 0.0, k).to(k.dtype), tl.where(bad_v, 0.0, v).to(v.dtype)
        a, b = tl.where(bad_gates, 0.0, a).to(a.dtype), tl.where(bad_gates, 0.0, b).to(b.dtype)
    halvings = count_halvings(a, load_hot(log_rates + head), load_hot(biases + head))
    if bounds is None or stop < PAGE:
        if TOKENS == 1:
            v = tl.load(v_at, new[:, None])
        tl.store(kept_v + dims, v, new[:, None])
        tl.store(kept_k + dims, k, new[:, None] & as_mask(head % sharing == 0))
        tl.store(kept_b, b, new)
        tl.store(kept_a, a, new)
    index = index * VALUE_HEADS + head
    describe(q, k, halvings, b, triangles + index * 2 * PAGE * PAGE, scales + index * 4 * PAGE, SCALE, EPS, PAGE)
