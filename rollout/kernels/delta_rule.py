"""The gated delta rule, with one arithmetic for prefill and decode.

Each value head has a matrix `S`. A token decays it, corrects what it holds for the token's key, and reads it:

    S *= exp(-rate * softplus(a + bias));  S += sigmoid(b) * outer(v - S @ k, k);  out = S @ q / sqrt(key_dim)

for `q` and `k` scaled to length 1. Tokens are cut into blocks at fixed positions. With what `solve_blocks` gives,
`_mix` makes a block's outputs from the matrix at its start, and `_advance` the next block's matrix. Prefill does that
for every block. Decode does the block so far over again, and advances when it is full, so it reads half of the state
and seldom writes. Later tokens of a block add exact zeros, so both give the same bits.
"""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

from . import backend
from .backend import as_mask, jit, load_hot, pdl_wait, tl
from .delta_blocks import EPS, Gates, dot, solve_blocks
from .kv_layout import PAGE
from .state_layout import StateCache, StateMetadata, StateSpec, Wave, live_rows, locate


class Tiling(NamedTuple):
    values: int
    """The rows of a matrix that one program takes."""
    warps: int
    columns: int = 32
    """Decode advances so many at a time, so that this rare branch does not raise the registers of every step."""


STEP_TILING, SCAN_TILING = Tiling(128, 4, 64), Tiling(16, 1)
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
    shared = (qkv, *solve_blocks(qkv, gates, cache, batch, wave), out, *cache.arguments(), batch.table)
    meta: dict[str, Any] = cache.geometry() | {
        "PAGES": batch.table.shape[2],
        "PLANES": rows.planes,
        "KEY_HEADS": spec.key_heads,
        "VALUE_HEADS": spec.value_heads,
        "VALUES": values,
        "PAGE": PAGE,
        "num_warps": tiling.warps,
    }
    programs = spec.value_heads * spec.width // values
    if wave:
        backend.launch(_scan, (programs, len(wave.segments)), *shared, batch.bounds, wave.segments.start, **meta)
    else:
        meta |= {"KEYS_AT": rows.keys, "VALUES_AT": rows.values, "COLUMNS": min(tiling.columns, spec.width)}
        grid, placed = (programs, len(batch.positions) // batch.tokens), (batch.entries, batch.positions)
        backend.launch(_step, grid, *shared, *placed, **meta, TOKENS=batch.tokens, num_stages=1)


def delta_rule_reference(
    qkv: torch.Tensor, gates: Gates, cache: StateCache, batch: StateMetadata, wave: Wave | None, out: torch.Tensor
) -> None:
    states = _States(cache)
    if wave is None:
        live = (batch.positions >= 0).nonzero()[:, 0]
        is_first, offsets = live % batch.tokens == 0, batch.positions[live] % PAGE
        entries, positions, each = (
            batch.entries[live[is_first]],
            batch.positions[live[is_first]],
            is_first.cumsum(0) - 1,
        )
        pages = batch.table[entries, positions // PAGE % 2]
        block, gate_inputs = states.tokens(pages, positions % PAGE)
        # A draft's NaN would reach the tokens before it through their zeros.
        is_bad = ~(is_first | qkv[live].isfinite().flatten(1).all(dim=1) & gates.inputs[live].isfinite().all(dim=1))
        block[each, offsets] = qkv[live].masked_fill(is_bad[:, None, None], 0)
        gate_inputs[each, offsets] = gates.inputs[live].masked_fill(is_bad[:, None], 0)
        states.keep_tokens(pages, block, gate_inputs)
        mixed, matrices = block_reference(states.matrices(pages), block, gates._replace(inputs=gate_inputs), cache.spec)
        out[live], last = mixed[each, offsets].to(out.dtype), positions % PAGE == PAGE - 1
        out[live[is_bad]] = torch.nan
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
            mixed, following = block_reference(matrices, block, gates._replace(inputs=gate_inputs), cache.spec)
            out[start : start + count] = mixed[0, :count]
            if count == PAGE:
                matrices = following
            else:
                states.keep_tokens(target, block, gate_inputs)
        states.keep_matrices(target, matrices)


def block_reference(
    matrices: torch.Tensor, qkv: torch.Tensor, gates: Gates, spec: StateSpec
) -> tuple[torch.Tensor, torch.Tensor]:
    """For several sequences, the outputs of a block, and the matrices after it."""
    q, k, v = qkv.float().transpose(1, 2).split([spec.key_heads, spec.key_heads, spec.value_heads], dim=1)
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + EPS) for x in (q, k))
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
def _mix(matrix, q, k, v, triangles, scales, index, PAGE: tl.constexpr):
    """A block's outputs and what it adds to the matrix, both `[values, tokens]` like `v`, and the matrix's decay."""
    tokens = tl.arange(0, PAGE)[None, :]
    triangles, scales = triangles + (index * 2 * PAGE + tl.arange(0, PAGE)[:, None]) * PAGE, scales + index * 4 * PAGE
    solver, scores = tl.load(triangles + tokens), tl.load(triangles + PAGE * PAGE + tokens)
    for_keys, for_queries = tl.load(scales + tokens), tl.load(scales + PAGE + tokens)
    until_end, decay = tl.load(scales + 2 * PAGE + tokens), tl.load(scales + 3 * PAGE)
    errors = v.to(tl.float32) - dot(matrix, k.T) * for_keys
    read = dot(matrix, q.T) * for_queries
    updates = dot(errors.to(solver.dtype), solver)
    return dot(updates.to(scores.dtype), scores, read), (updates * until_end).to(k.dtype), decay


@jit
def _advance(rounded, rest, decay, added, k, PLANES: tl.constexpr):
    """Both planes of the matrix after a block. Any of its columns can be done apart from the others."""
    matrix = rounded.to(tl.float32) + rest.to(tl.float32) if PLANES == 2 else rounded
    matrix = dot(added, k, matrix * decay)
    rounded = matrix.to(k.dtype)
    return rounded, (matrix - rounded.to(tl.float32)).to(k.dtype)


@jit
def _heads(KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, VALUES: tl.constexpr, WIDTH: tl.constexpr):
    """This program's value head, its key head, and its rows of the matrix."""
    parts: tl.constexpr = WIDTH // VALUES
    head = tl.program_id(0) // parts
    return head, head // (VALUE_HEADS // KEY_HEADS), tl.program_id(0) % parts * VALUES + tl.arange(0, VALUES)[:, None]


@jit(do_not_specialize=["page_count", "first_row", "start"])
def _scan(
    qkv, triangles, scales, out, cells, page_count, first_row, table, bounds, start,
    DEPTH: tl.constexpr, CELL: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PAGES: tl.constexpr,
    PLANES: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, VALUES: tl.constexpr, PAGE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    segment = start + tl.program_id(1)
    first, stop = load_hot(bounds + segment), load_hot(bounds + segment + 1)
    head, key_head, values = _heads(KEY_HEADS, VALUE_HEADS, VALUES, WIDTH)
    tokens, dims = tl.arange(0, PAGE), tl.arange(0, WIDTH)[None, :]
    source, target = table + 2 * segment * PAGES, table + (2 * segment + 1) * PAGES
    plane, within, known = first_row + head * PLANES * WIDTH, values * WIDTH + dims, as_mask(load_hot(source) >= 0)
    rounded = tl.load(locate(cells, page_count, source, plane, DEPTH, CELL, HEIGHT, WIDTH) + within, known, 0.0)
    at = locate(cells, page_count, source, plane + (PLANES - 1) * WIDTH, DEPTH, CELL, HEIGHT, WIDTH)
    rest = tl.load(at + within, known, 0.0)

    length: tl.constexpr = (2 * KEY_HEADS + VALUE_HEADS) * WIDTH
    q_at = qkv + tokens[:, None] * length + key_head * WIDTH + dims
    v_at = qkv + tokens[None, :] * length + (2 * KEY_HEADS + head) * WIDTH + values
    out_at = out + (tokens[None, :] * VALUE_HEADS + head) * WIDTH + values
    whole = stop - (stop - first) % PAGE
    for block in tl.range(first, whole, PAGE, num_stages=3):
        row = tl.cast(block, tl.int64)
        q, k, v = (
            tl.load(q_at + row * length),
            tl.load(q_at + row * length + KEY_HEADS * WIDTH),
            tl.load(v_at + row * length),
        )
        index = (row // PAGE + segment) * VALUE_HEADS + head
        mixed, added, decay = _mix(rounded, q, k, v, triangles, scales, index, PAGE)
        tl.store(out_at + row * VALUE_HEADS * WIDTH, mixed)
        rounded, rest = _advance(rounded, rest, decay, added, k, PLANES)
    tl.store(locate(cells, page_count, target, plane, DEPTH, CELL, HEIGHT, WIDTH) + within, rounded)
    if PLANES == 2:
        tl.store(locate(cells, page_count, target, plane + WIDTH, DEPTH, CELL, HEIGHT, WIDTH) + within, rest)

    if whole < stop:
        row, present = whole.to(tl.int64), whole + tokens < stop
        q = tl.load(q_at + row * length, present[:, None], 0.0)
        k = tl.load(q_at + row * length + KEY_HEADS * WIDTH, present[:, None], 0.0)
        v = tl.load(v_at + row * length, present[None, :], 0.0)
        mixed, _, _ = _mix(rounded, q, k, v, triangles, scales, (row // PAGE + segment) * VALUE_HEADS + head, PAGE)
        tl.store(out_at + row * VALUE_HEADS * WIDTH, mixed, present[None, :])


@jit(do_not_specialize=["page_count", "first_row"])
def _step(
    qkv, triangles, scales, out, cells, page_count, first_row, table, entries, positions,
    DEPTH: tl.constexpr, CELL: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PAGES: tl.constexpr,
    PLANES: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, VALUES: tl.constexpr, PAGE: tl.constexpr,
    KEYS_AT: tl.constexpr, VALUES_AT: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(1).to(tl.int64) * TOKENS
    position, entry = load_hot(positions + row), load_hot(entries + row)
    if position < 0:
        return
    head, key_head, values = _heads(KEY_HEADS, VALUE_HEADS, VALUES, WIDTH)
    tokens, dims = tl.arange(0, PAGE), tl.arange(0, WIDTH)[None, :]
    offset, side = position % PAGE, position // PAGE % 2
    pages, plane = table + (2 * entry + side) * PAGES, first_row + head * PLANES * WIDTH
    rounded_at = locate(cells, page_count, pages, plane, DEPTH, CELL, HEIGHT, WIDTH) + values * WIDTH
    k_at = locate(cells, page_count, pages, first_row + KEYS_AT + key_head * PAGE, DEPTH, CELL, HEIGHT, WIDTH)
    v_at = locate(cells, page_count, pages, first_row + VALUES_AT + head * PAGE, DEPTH, CELL, HEIGHT, WIDTH)
    k_at, present = k_at + tokens[:, None] * WIDTH, tokens < offset + live_rows(positions, row, TOKENS)
    new, rows = present & (tokens >= offset), row + (tokens - offset if TOKENS > 1 else 0 * tokens)
    matrix = tl.load(rounded_at + dims)
    q_at = qkv + (rows[:, None] * (2 * KEY_HEADS + VALUE_HEADS) + key_head) * WIDTH
    q, k = tl.load(q_at + dims, new[:, None], 0.0), tl.load(k_at + dims, present[:, None], 0.0)
    v = tl.load(v_at + tokens[None, :] * WIDTH + values, present[None, :], 0.0)
    mixed, added, decay = _mix(matrix, q, k, v, triangles, scales, row // TOKENS * VALUE_HEADS + head, PAGE)
    if TOKENS == 1:
        mixed = tl.sum(tl.where(new[None, :], mixed, 0.0), 1)[:, None]
        tl.store(out + (row * VALUE_HEADS + head) * WIDTH + values, mixed)
    else:
        tl.store(out + (rows[None, :] * VALUE_HEADS + head) * WIDTH + values, mixed, new[None, :])

    if offset == PAGE - 1:
        following, last = table + (2 * entry + 1 - side) * PAGES, plane + (PLANES - 1) * WIDTH
        rest_at = locate(cells, page_count, pages, last, DEPTH, CELL, HEIGHT, WIDTH) + values * WIDTH
        rounded_to = locate(cells, page_count, following, plane, DEPTH, CELL, HEIGHT, WIDTH) + values * WIDTH
        rest_to = locate(cells, page_count, following, last, DEPTH, CELL, HEIGHT, WIDTH) + values * WIDTH
        for left in range(0, WIDTH, COLUMNS):
            some = left + tl.arange(0, COLUMNS)[None, :]
            rounded, rest = tl.load(rounded_at + some), tl.load(rest_at + some)
            rounded, rest = _advance(rounded, rest, decay, added, tl.load(k_at + some), PLANES)
            tl.store(rounded_to + some, rounded)
            if PLANES == 2:
                tl.store(rest_to + some, rest)
