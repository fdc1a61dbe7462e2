"""The gated delta rule, with one arithmetic for prefill and decode.

Each value head has a matrix `S`. A token decays it, corrects what it holds for the token's key, and reads it:

    S *= exp(-rate * softplus(a + bias));  S += sigmoid(b) * outer(v - S @ k, k);  out = S @ q / sqrt(key_dim)

for `q` and `k` scaled to length 1. Tokens are cut into blocks at fixed positions. `_mix` gives a block's outputs from
the matrix at its start, by matmuls, and `_advance` gives the next block's matrix. Prefill runs both for every block.
Decode runs `_mix` on the block so far, and `_advance` when that is full, so it reads half of the state and seldom
writes. Later tokens of a block add exact zeros, so both give the same bits.
"""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

from . import backend
from .backend import as_mask, jit, load_hot, pdl_wait, tl
from .kv_layout import PAGE
from .state_layout import StateCache, StateMetadata, Wave, locate

_EPS = tl.constexpr(1e-6)
"""Added to the squared lengths of queries and keys."""


class Gates(NamedTuple):
    inputs: torch.Tensor
    """`[rows, 2 * value_heads]`: each token's `b` and then its `a`. The rows need not be adjacent."""
    log_rate: torch.Tensor
    bias: torch.Tensor


class Tiling(NamedTuple):
    values: int
    """The rows of a matrix that one program takes."""
    warps: int


STEP_TILING, SCAN_TILING = Tiling(128, 4), Tiling(64, 4)
_FP32_TILING = Tiling(32, 4)


def delta_rule(
    qkv: torch.Tensor, gates: Gates, cache: StateCache, batch: StateMetadata, wave: Wave | None, out: torch.Tensor
) -> None:
    """Fill `out`, `[rows, value_heads, width]`, from what `convolve` gave for a wave or else for a decode step."""
    if not backend.use_triton(qkv):
        return delta_rule_reference(qkv, gates, cache, batch, wave, out)
    spec, rows = cache.spec, cache.rows
    tiling = _FP32_TILING if qkv.element_size() == 4 else SCAN_TILING if wave else STEP_TILING
    values = min(tiling.values, spec.width)
    meta: dict[str, Any] = cache.geometry() | {
        "STRIDE": gates.inputs.stride(0),
        "PAGES": batch.table.shape[2],
        "PLANES": rows.planes,
        "KEYS_AT": rows.keys,
        "VALUES_AT": rows.values,
        "GATES_AT": rows.gates,
        "KEY_HEADS": spec.key_heads,
        "VALUE_HEADS": spec.value_heads,
        "SCALE": spec.key_dim**-0.5,
        "VALUES": values,
        "PAGE": PAGE,
        "num_warps": tiling.warps,
    }
    shared, programs = (qkv, *gates, out, *cache.arguments(), batch.table), spec.value_heads * spec.width // values
    if wave:
        backend.launch(_scan, (programs, len(wave.segments)), *shared, batch.bounds, wave.segments.start, **meta)
    else:
        backend.launch(_step, (programs, len(qkv)), *shared, batch.entries, batch.positions, **meta, num_stages=1)


def delta_rule_reference(
    qkv: torch.Tensor, gates: Gates, cache: StateCache, batch: StateMetadata, wave: Wave | None, out: torch.Tensor
) -> None:
    states = _States(cache)
    if wave is None:
        live = (batch.positions >= 0).nonzero()[:, 0]
        entries, positions = batch.entries[live], batch.positions[live]
        offsets, pages, each = positions % PAGE, batch.table[entries, positions // PAGE % 2], torch.arange(len(live))
        block, gate_inputs = states.tokens(pages, offsets)
        block[each, offsets], gate_inputs[each, offsets] = qkv[live], gates.inputs[live]
        states.keep_tokens(pages, block, gate_inputs)
        mixed, matrices = _block_reference(states.matrices(pages), block, gates._replace(inputs=gate_inputs), cache)
        out[live], last = mixed[each, offsets].to(out.dtype), offsets == PAGE - 1
        states.keep_matrices(batch.table[entries, (positions + 1) // PAGE % 2][last], matrices[last])
        return
    assert batch.bounds is not None
    for segment in wave.segments:
        (first, stop), (source, target) = batch.bounds[segment : segment + 2].tolist(), batch.table[segment, :, None]
        matrices = states.matrices(source).masked_fill(source[0, 0] < 0, 0)
        for start in range(first, stop, PAGE):
            count = min(stop - start, PAGE)
            block = functional.pad(qkv[None, start : start + count], (0, 0, 0, 0, 0, PAGE - count))
            gate_inputs = functional.pad(gates.inputs[None, start : start + count], (0, 0, 0, PAGE - count))
            mixed, following = _block_reference(matrices, block, gates._replace(inputs=gate_inputs), cache)
            out[start : start + count] = mixed[0, :count]
            if count == PAGE:
                matrices = following
            else:
                states.keep_tokens(target, block, gate_inputs)
        states.keep_matrices(target, matrices)


def _block_reference(
    matrices: torch.Tensor, qkv: torch.Tensor, gates: Gates, cache: StateCache
) -> tuple[torch.Tensor, torch.Tensor]:
    """For several sequences, the outputs of a block, and the matrices after it."""
    spec = cache.spec
    q, k, v = qkv.float().transpose(1, 2).split([spec.key_heads, spec.key_heads, spec.value_heads], dim=1)
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _EPS.value) for x in (q, k))
    q, k = (x.repeat_interleave(spec.value_heads // spec.key_heads, dim=1) for x in (q * spec.key_dim**-0.5, k))
    b, a = gates.inputs.float().mT[..., None].chunk(2, dim=1)
    logs = -gates.log_rate.float().exp()[:, None, None] * functional.softplus(a + gates.bias[:, None, None])
    logs = logs.double().cumsum(dim=2)  # their differences may be small beside them
    since_start, between = logs.exp().float(), (logs - logs.mT).tril().float().exp().tril()
    errors = b.sigmoid() * (v - since_start * (k @ matrices.mT))
    updates = torch.linalg.solve_triangular(b.sigmoid() * between * (k @ k.mT), errors, upper=False, unitriangular=True)
    mixed = since_start * (q @ matrices.mT) + (between * (q @ k.mT)) @ updates
    return mixed.transpose(1, 2), since_start[:, :, -1:] * matrices + (updates.mT * between[:, :, -1:]) @ k


class _States:
    """Reads and writes, for the reference, the states that have `pages`."""

    def __init__(self, cache: StateCache) -> None:
        self._cache, self._spec, self._rows = cache, cache.spec, cache.rows

    def matrices(self, pages: torch.Tensor) -> torch.Tensor:
        planes = self._cache.cells[self._index(pages, 0, self._rows.keys)]
        return planes.unflatten(1, (-1, self._rows.planes, self._spec.width)).sum(dim=2, dtype=torch.float32)

    def keep_matrices(self, pages: torch.Tensor, matrices: torch.Tensor) -> None:
        rounded = matrices.to(self._cache.cells.dtype)
        planes = torch.stack([rounded, (matrices - rounded).to(rounded.dtype)][: self._rows.planes], dim=2)
        self._cache.cells[self._index(pages, 0, self._rows.keys)] = planes.flatten(1, 3)

    def tokens(self, pages: torch.Tensor, counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The block's first `counts` tokens, without their queries, and zeros after them."""
        kv = self._cache.cells[self._index(pages, self._rows.keys, self._rows.gates)].unflatten(1, (-1, PAGE))
        gates = self._cache.cells[self._index(pages, self._rows.gates, self._rows.inputs)][..., :PAGE]
        later = torch.arange(PAGE, device=pages.device)[:, None] >= counts[:, None, None]
        qkv = functional.pad(kv.transpose(1, 2), (0, 0, self._spec.key_heads, 0))
        return qkv.masked_fill(later[..., None], 0), gates.mT.masked_fill(later, 0)

    def keep_tokens(self, pages: torch.Tensor, qkv: torch.Tensor, gates: torch.Tensor) -> None:
        kv = qkv[:, :, self._spec.key_heads :].transpose(1, 2).flatten(1, 2)
        rows = torch.cat([kv, functional.pad(gates.mT, (0, self._spec.width - PAGE))], dim=1)
        self._cache.cells[self._index(pages, self._rows.keys, self._rows.inputs)] = rows

    def _index(self, pages: torch.Tensor, start: int, stop: int) -> tuple[torch.Tensor, ...]:
        return self._cache.places(pages, torch.arange(start, stop, device=pages.device)[None])


@jit
def _dot(a, b, total=None):
    return tl.dot(a, b, total, input_precision="ieee")


@jit
def _invert(upper, s, t, HALF: tl.constexpr):
    """The inverse of `I + upper`, built from those of its diagonal blocks, whose size doubles.

    No entry on the way is much above 1, so fp16 holds them, more exactly than bf16 would.
    """
    dtype: tl.constexpr = tl.float16 if HALF else tl.float32
    inverse = tl.where(s == t, 1.0, tl.where((s ^ t) == 1, -upper, 0.0))
    for level in tl.static_range(1, 4):
        corner = tl.where((s ^ t) >> level == 1, -upper, 0.0).to(dtype)
        rounded = inverse.to(dtype)
        inverse = _dot(_dot(rounded, corner).to(dtype), rounded, inverse)
    return inverse


@jit
def _mix(matrix, q, k, v, a, b, log_rate, bias, SCALE: tl.constexpr):
    """A block's outputs and what it adds to the matrix, both `[values, tokens]` like `v`, and the matrix's decay.

    Every sum of floats is a matmul or has one term that is not zero, so the compiler has no order to choose.
    """
    dtype: tl.constexpr = k.dtype
    tokens: tl.constexpr = k.shape[0]
    s, t = tl.arange(0, tokens)[:, None], tl.arange(0, tokens)[None, :]
    x = a.to(tl.float32) + bias
    grown = tl.exp(x)
    series = grown * (1.0 - grown * (0.5 - grown * (1.0 / 3.0)))
    softplus = tl.where(x > 20.0, x, tl.where(grown < 0.01, series, tl.log(1.0 + grown)))
    # The logs of the decays are summed in fixed point, to base 2. After 31 halvings nothing is left.
    halvings = tl.minimum(tl.exp(log_rate) * softplus * 1.4426950408889634, 31.0)
    fixed = (halvings * 2.0**22 + 0.5).to(tl.int32)
    logs, whole = tl.cumsum(fixed, 0), tl.sum(fixed)
    since_start = tl.exp2(logs.to(tl.float32) * -(2.0**-22))
    until_end = tl.exp2((whole - logs).to(tl.float32) * -(2.0**-22))
    between = tl.where(s <= t, tl.exp2(tl.maximum(logs[None, :] - logs[:, None], 0).to(tl.float32) * -(2.0**-22)), 0.0)
    beta = 1.0 / (1.0 + tl.exp(-b.to(tl.float32)))

    # Queries and keys are never rounded again: the matmuls' results are divided by their lengths.
    overlaps = _dot(k, k.T)
    k_scale = tl.rsqrt(tl.sum(tl.where(s == t, overlaps, 0.0), axis=1) + _EPS)
    q_scale = tl.rsqrt(tl.sum(tl.where(s == t, _dot(q, q.T), 0.0), axis=1) + _EPS) * SCALE
    between *= k_scale[:, None]
    upper = tl.where(s < t, overlaps * between * (k_scale * beta)[None, :], 0.0)
    solver = (_invert(upper, s, t, dtype != tl.float32) * beta[:, None]).to(dtype)
    scores = (_dot(k, q.T) * between * q_scale[None, :]).to(dtype)

    errors = v.to(tl.float32) - _dot(matrix, k.T) * (k_scale * since_start)[None, :]
    updates = _dot(errors.to(dtype), solver)
    mixed = _dot(updates.to(dtype), scores, _dot(matrix, q.T) * (q_scale * since_start)[None, :])
    added = (updates * (k_scale * until_end)[None, :]).to(dtype)
    return mixed, added, tl.exp2(whole.to(tl.float32) * -(2.0**-22))


@jit
def _advance(rounded, rest, decay, added, k, PLANES: tl.constexpr):
    """Both planes of the matrix after a block. Any of its columns can be done apart from the others."""
    matrix = rounded.to(tl.float32) + rest.to(tl.float32) if PLANES == 2 else rounded
    matrix = _dot(added, k, matrix * decay)
    rounded = matrix.to(k.dtype)
    return rounded, (matrix - rounded.to(tl.float32)).to(k.dtype)


@jit
def _heads(KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, VALUES: tl.constexpr, WIDTH: tl.constexpr):
    """This program's value head, key head and rows of the matrix, and whether it is the first to use that key head."""
    parts: tl.constexpr = WIDTH // VALUES
    sharing: tl.constexpr = VALUE_HEADS // KEY_HEADS * parts
    program = tl.program_id(0)
    values = program % parts * VALUES + tl.arange(0, VALUES)
    return program // parts, program // sharing, values[:, None], as_mask(program % sharing == 0)


@jit(do_not_specialize=["page_count", "first_row", "start"])
def _scan(
    qkv, gates, log_rates, biases, out, cells, page_count, first_row, table, bounds, start,
    DEPTH: tl.constexpr, CELL: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    PAGES: tl.constexpr, PLANES: tl.constexpr, KEYS_AT: tl.constexpr, VALUES_AT: tl.constexpr, GATES_AT: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, SCALE: tl.constexpr, VALUES: tl.constexpr, PAGE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    segment = start + tl.program_id(1)
    first, stop = load_hot(bounds + segment), load_hot(bounds + segment + 1)
    head, key_head, values, keeps_keys = _heads(KEY_HEADS, VALUE_HEADS, VALUES, WIDTH)
    log_rate, bias = load_hot(log_rates + head).to(tl.float32), load_hot(biases + head).to(tl.float32)
    tokens, dims = tl.arange(0, PAGE), tl.arange(0, WIDTH)[None, :]
    source, target = table + 2 * segment * PAGES, table + (2 * segment + 1) * PAGES
    plane, within, known = first_row + head * PLANES * WIDTH, values * WIDTH + dims, as_mask(load_hot(source) >= 0)
    rounded = tl.load(locate(cells, page_count, source, plane, DEPTH, CELL, HEIGHT, WIDTH) + within, known, 0.0)
    at = locate(cells, page_count, source, plane + (PLANES - 1) * WIDTH, DEPTH, CELL, HEIGHT, WIDTH)
    rest = tl.load(at + within, known, 0.0)

    length: tl.constexpr = (2 * KEY_HEADS + VALUE_HEADS) * WIDTH
    q_at = qkv + tokens[:, None] * length + key_head * WIDTH + dims
    v_at = qkv + tokens[None, :] * length + (2 * KEY_HEADS + head) * WIDTH + values
    b_at = gates + tokens * STRIDE + head
    # The gates are too narrow for the compiler to load ahead, so each round loads those of the next.
    b = tl.load(b_at + first.to(tl.int64) * STRIDE, first + tokens < stop, 0.0)
    a = tl.load(b_at + first.to(tl.int64) * STRIDE + VALUE_HEADS, first + tokens < stop, 0.0)
    for block in tl.range(first, stop, PAGE, num_stages=2):
        row, present = tl.cast(block, tl.int64), block + tokens < stop
        q = tl.load(q_at + row * length, present[:, None], 0.0)
        k = tl.load(q_at + row * length + KEY_HEADS * WIDTH, present[:, None], 0.0)
        v = tl.load(v_at + row * length, present[None, :], 0.0)
        next_b = tl.load(b_at + (row + PAGE) * STRIDE, block + PAGE + tokens < stop, 0.0)
        next_a = tl.load(b_at + (row + PAGE) * STRIDE + VALUE_HEADS, block + PAGE + tokens < stop, 0.0)
        mixed, added, decay = _mix(rounded, q, k, v, a, b, log_rate, bias, SCALE)
        tl.store(out + ((row + tokens[None, :]) * VALUE_HEADS + head) * WIDTH + values, mixed, present[None, :])
        next_rounded, next_rest = _advance(rounded, rest, decay, added, k, PLANES)
        full = block + PAGE <= stop
        rounded, rest = tl.where(full, next_rounded, rounded), tl.where(full, next_rest, rest)
        a, b = tl.where(full, next_a, a), tl.where(full, next_b, b)

    tl.store(locate(cells, page_count, target, plane, DEPTH, CELL, HEIGHT, WIDTH) + within, rounded)
    if PLANES == 2:
        tl.store(locate(cells, page_count, target, plane + WIDTH, DEPTH, CELL, HEIGHT, WIDTH) + within, rest)
    left = (stop - first) % PAGE
    last, pending = (stop - left).to(tl.int64) * length, tokens < left
    kept = locate(cells, page_count, target, first_row + VALUES_AT + head * PAGE, DEPTH, CELL, HEIGHT, WIDTH)
    tl.store(kept + tokens[None, :] * WIDTH + values, tl.load(v_at + last, pending[None, :]), pending[None, :])
    kept = locate(cells, page_count, target, first_row + KEYS_AT + key_head * PAGE, DEPTH, CELL, HEIGHT, WIDTH)
    keys = pending[:, None] & keeps_keys
    tl.store(kept + tokens[:, None] * WIDTH + dims, tl.load(q_at + last + KEY_HEADS * WIDTH, keys), keys)
    gate_row = first_row + GATES_AT + head
    tl.store(locate(cells, page_count, target, gate_row, DEPTH, CELL, HEIGHT, WIDTH) + tokens, b)
    tl.store(locate(cells, page_count, target, gate_row + VALUE_HEADS, DEPTH, CELL, HEIGHT, WIDTH) + tokens, a)


@jit(do_not_specialize=["page_count", "first_row"])
def _step(
    qkv, gates, log_rates, biases, out, cells, page_count, first_row, table, entries, positions,
    DEPTH: tl.constexpr, CELL: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    PAGES: tl.constexpr, PLANES: tl.constexpr, KEYS_AT: tl.constexpr, VALUES_AT: tl.constexpr, GATES_AT: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, SCALE: tl.constexpr, VALUES: tl.constexpr, PAGE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(1).to(tl.int64)
    position, entry = load_hot(positions + row), load_hot(entries + row)
    if position < 0:
        return
    head, key_head, values, keeps_keys = _heads(KEY_HEADS, VALUE_HEADS, VALUES, WIDTH)
    log_rate, bias = load_hot(log_rates + head).to(tl.float32), load_hot(biases + head).to(tl.float32)
    tokens, dims = tl.arange(0, PAGE), tl.arange(0, WIDTH)[None, :]
    offset, side = position % PAGE, position // PAGE % 2
    pages, plane, gate_row = table + (2 * entry + side) * PAGES, first_row + head * PLANES * WIDTH, first_row + GATES_AT
    rounded_at = locate(cells, page_count, pages, plane, DEPTH, CELL, HEIGHT, WIDTH) + values * WIDTH
    kept_k = locate(cells, page_count, pages, first_row + KEYS_AT + key_head * PAGE, DEPTH, CELL, HEIGHT, WIDTH)
    kept_v = locate(cells, page_count, pages, first_row + VALUES_AT + head * PAGE, DEPTH, CELL, HEIGHT, WIDTH)
    kept_b = locate(cells, page_count, pages, gate_row + head, DEPTH, CELL, HEIGHT, WIDTH) + tokens
    kept_a = locate(cells, page_count, pages, gate_row + VALUE_HEADS + head, DEPTH, CELL, HEIGHT, WIDTH) + tokens
    kept_k, kept_v = kept_k + tokens[:, None] * WIDTH, kept_v + tokens[None, :] * WIDTH

    own, new, present = qkv + row * (2 * KEY_HEADS + VALUE_HEADS) * WIDTH, tokens == offset, tokens <= offset
    b = tl.load(tl.where(new, gates + row * STRIDE + head, kept_b), present, 0.0)
    a = tl.load(tl.where(new, gates + row * STRIDE + VALUE_HEADS + head, kept_a), present, 0.0)
    k_at = tl.where(new[:, None], own + (KEY_HEADS + key_head) * WIDTH, kept_k)
    k = tl.load(k_at + dims, present[:, None], 0.0)
    q = tl.load(own + key_head * WIDTH + 0 * tokens[:, None] + dims, new[:, None], 0.0)
    v = tl.load(tl.where(new[None, :], own + (2 * KEY_HEADS + head) * WIDTH, kept_v) + values, present[None, :], 0.0)
    mixed, added, decay = _mix(tl.load(rounded_at + dims), q, k, v, a, b, log_rate, bias, SCALE)
    tl.store(out + (row * VALUE_HEADS + head) * WIDTH + values + 0 * tokens[None, :], mixed, new[None, :])

    if offset < PAGE - 1:
        tl.store(kept_k + dims, k, new[:, None] & keeps_keys)
        tl.store(kept_v + values, v, new[None, :])
        tl.store(kept_b, b, new)
        tl.store(kept_a, a, new)
    else:
        following, last = table + (2 * entry + 1 - side) * PAGES, plane + (PLANES - 1) * WIDTH
        rest_at = locate(cells, page_count, pages, last, DEPTH, CELL, HEIGHT, WIDTH) + values * WIDTH
        rounded_to = locate(cells, page_count, following, plane, DEPTH, CELL, HEIGHT, WIDTH) + values * WIDTH
        rest_to = locate(cells, page_count, following, last, DEPTH, CELL, HEIGHT, WIDTH) + values * WIDTH
        # A few columns at a time, so that this rare branch does not raise the registers that every step needs.
        columns: tl.constexpr = 32 if WIDTH > 32 else WIDTH
        for left in range(0, WIDTH, columns):
            some = left + tl.arange(0, columns)[None, :]
            planes = tl.load(rounded_at + some), tl.load(rest_at + some)
            rounded, rest = _advance(planes[0], planes[1], decay, added, tl.load(k_at + some), PLANES)
            tl.store(rounded_to + some, rounded)
            if PLANES == 2:
                tl.store(rest_to + some, rest)
