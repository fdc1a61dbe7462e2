"""The gradients of the gated delta rule, for whole sequences. They need not be the same in every bit.

It works in chunks of 64 tokens, which suit the tensor cores better than the forward pass's blocks do. With a row for
each token, `S` as `[keys, values]`, and the triangles and scales of `delta_blocks`, a chunk computes

    updates = solver.T @ (v - for_keys * k @ S)
    out = for_queries * q @ S + scores.T @ updates
    S = decay * S + k.T @ (until_end * updates)

`_replay` finds each chunk's `S` and updates again. `_unwind` goes through the chunks backwards, for the gradients of
`S` and `v`. The others follow chunk by chunk, in `_chunk_gradients`.
"""

from typing import NamedTuple

import numpy as np
import torch

from . import backend
from .backend import jit, pdl_wait, tl
from .delta_blocks import EPS, Gates, count_halvings, decay_over, describe, dot
from .state_layout import StateSpec

CHUNK = 64


class Chunks(NamedTuple):
    """Both are int32."""

    rows: torch.Tensor
    """Each chunk's first row, and the end of the last."""
    sequences: torch.Tensor
    """Each sequence's first chunk, and the end of the last."""


class DeltaGradients(NamedTuple):
    queries: torch.Tensor
    """`[rows, value_heads, width]`, for the queries at length 1. Those of heads that share one are still apart."""
    keys: torch.Tensor
    """Likewise."""
    values: torch.Tensor
    gates: torch.Tensor
    """`[rows, 2 * value_heads]`, fp32: for each token's `b`, and then for the logarithm of its decay."""


def plan_chunks(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The fields of `Chunks`, for sequences that lie end to end."""
    starts = np.flatnonzero(positions % CHUNK == 0)
    return np.append(starts, len(positions)), np.append(np.flatnonzero(positions[starts] == 0), len(starts))


def delta_rule_backward(
    grad: torch.Tensor, qkv: torch.Tensor, gates: Gates, spec: StateSpec, chunks: Chunks
) -> DeltaGradients:
    """`grad` is that of the output, in the dtype of `qkv`. All tensors are contiguous."""
    each, width = (len(chunks.rows) - 1, spec.value_heads), spec.width
    triangles = qkv.new_empty(*each, 2, CHUNK, CHUNK, dtype=qkv.dtype if qkv.element_size() == 4 else torch.float16)
    scales = qkv.new_empty(*each, 4, CHUNK, dtype=torch.float32)
    matrices, for_matrices = qkv.new_empty(2, *each, width, width)
    updates, *vectors = (torch.empty_like(grad) for _ in range(4))
    found = DeltaGradients(*vectors, torch.empty_like(gates.inputs, dtype=torch.float32))  # type: ignore[call-arg]

    sizes = {"KEY_HEADS": spec.key_heads, "VALUE_HEADS": spec.value_heads, "WIDTH": width, "CHUNK": CHUNK}
    scaling, part = {"SCALE": spec.key_dim**-0.5, "EPS": EPS}, min(width, 32)
    backend.launch(_describe_chunks, each, qkv, *gates, chunks.rows, triangles, scales, **sizes, **scaling)
    scans, described = (len(chunks.sequences) - 1, spec.value_heads, width // part), (qkv, *chunks, triangles, scales)
    stages = 2 if backend.chip(qkv.device).shared_memory > 1024 * width else 1
    backend.launch(_replay, scans, *described, matrices, updates, **sizes, PART=part, num_stages=stages)
    backend.launch(_unwind, scans, *described, grad, for_matrices, found.values, **sizes, PART=part, num_stages=stages)
    backend.launch(
        _chunk_gradients,
        each,
        *(qkv, *gates, chunks.rows, grad, updates, matrices, for_matrices, *found),
        **sizes,
        **scaling,
        PART=min(width, 64),
        num_warps=8,
        num_stages=1,
    )
    return found


@jit
def _rows_of(chunk, chunk_rows, CHUNK: tl.constexpr):
    rows = tl.load(chunk_rows + chunk).to(tl.int64) + tl.arange(0, CHUNK)
    return rows, rows < tl.load(chunk_rows + chunk + 1)


@jit
def _inputs_at(qkv, rows, head, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """The addresses of a value head's queries, keys and values, as columns."""
    tokens = qkv + rows[:, None] * ((2 * KEY_HEADS + VALUE_HEADS) * WIDTH)
    queries = tokens + head // (VALUE_HEADS // KEY_HEADS) * WIDTH
    return queries, queries + KEY_HEADS * WIDTH, tokens + (2 * KEY_HEADS + head) * WIDTH


@jit
def _load_gates(gates, log_rates, biases, rows, present, head, VALUE_HEADS: tl.constexpr):
    """Each token's `b` and its halvings, whose sum over a chunk needs more than 32 bits."""
    at = gates + rows * (2 * VALUE_HEADS) + head
    halvings = count_halvings(
        tl.load(at + VALUE_HEADS, present, 0.0), tl.load(log_rates + head), tl.load(biases + head)
    )
    return tl.load(at, present, 0.0), halvings.to(tl.int64)


@jit
def _load_description(triangles, scales, index, CHUNK: tl.constexpr):
    """A chunk's solver and scores, its three factors for each token as columns, and its decay."""
    tokens = tl.arange(0, CHUNK)[:, None]
    triangles += (index * 2 * CHUNK + tokens) * CHUNK + tl.arange(0, CHUNK)[None, :]
    scales += index * 4 * CHUNK
    for_keys, for_queries = tl.load(scales + tokens), tl.load(scales + CHUNK + tokens)
    until_end, decay = tl.load(scales + 2 * CHUNK + tokens), tl.load(scales + 3 * CHUNK)
    return tl.load(triangles), tl.load(triangles + CHUNK * CHUNK), for_keys, for_queries, until_end, decay


@jit
def _describe_chunks(
    qkv, gates, log_rates, biases, chunk_rows, triangles, scales,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    SCALE: tl.constexpr, EPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    chunk, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    rows, present = _rows_of(chunk, chunk_rows, CHUNK)
    q_at, k_at, _ = _inputs_at(qkv, rows, head, KEY_HEADS, VALUE_HEADS, WIDTH)
    q, k = tl.load(q_at + dims, present[:, None], 0.0), tl.load(k_at + dims, present[:, None], 0.0)
    b, halvings = _load_gates(gates, log_rates, biases, rows, present, head, VALUE_HEADS)
    index = chunk * VALUE_HEADS + head
    describe(q, k, halvings, b, triangles + index * 2 * CHUNK * CHUNK, scales + index * 4 * CHUNK, SCALE, EPS, CHUNK)


@jit
def _replay(
    qkv, chunk_rows, sequences, triangles, scales, matrices, updates,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, PART: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    sequence, head, values = tl.program_id(0), tl.program_id(1), tl.program_id(2) * PART + tl.arange(0, PART)[None, :]
    dims, matrix = tl.arange(0, WIDTH), tl.zeros([WIDTH, PART], tl.float32)
    for chunk in range(tl.load(sequences + sequence), tl.load(sequences + sequence + 1)):
        index = tl.cast(chunk, tl.int64) * VALUE_HEADS + head
        rows, present = _rows_of(chunk, chunk_rows, CHUNK)
        _q_at, k_at, v_at = _inputs_at(qkv, rows, head, KEY_HEADS, VALUE_HEADS, WIDTH)
        k, v = tl.load(k_at + dims[None, :], present[:, None], 0.0), tl.load(v_at + values, present[:, None], 0.0)
        solver, _scores, for_keys, _for_queries, until_end, decay = _load_description(triangles, scales, index, CHUNK)
        rounded = matrix.to(k.dtype)
        tl.store(matrices + (index * WIDTH + dims[:, None]) * WIDTH + values, rounded)
        update = dot(solver.T, (v.to(tl.float32) - for_keys * dot(k, rounded)).to(solver.dtype))
        tl.store(updates + (rows[:, None] * VALUE_HEADS + head) * WIDTH + values, update, present[:, None])
        matrix = dot(k.T, (until_end * update).to(k.dtype), decay * matrix)


@jit
def _unwind(
    qkv, chunk_rows, sequences, triangles, scales, grad, for_matrices, for_values,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, PART: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """`for_matrices` gets the gradient of the matrix that each chunk ends with. fp16 is too narrow for gradients."""
    pdl_wait(PDL)
    sequence, head, values = tl.program_id(0), tl.program_id(1), tl.program_id(2) * PART + tl.arange(0, PART)[None, :]
    dims, for_matrix = tl.arange(0, WIDTH), tl.zeros([WIDTH, PART], tl.float32)
    first, stop = tl.load(sequences + sequence), tl.load(sequences + sequence + 1)
    for back in range(stop - first):
        chunk = stop - 1 - back
        index = chunk.to(tl.int64) * VALUE_HEADS + head
        rows, present = _rows_of(chunk, chunk_rows, CHUNK)
        q_at, k_at, _v_at = _inputs_at(qkv, rows, head, KEY_HEADS, VALUE_HEADS, WIDTH)
        q, k = (
            tl.load(q_at + dims[None, :], present[:, None], 0.0),
            tl.load(k_at + dims[None, :], present[:, None], 0.0),
        )
        at = (rows[:, None] * VALUE_HEADS + head) * WIDTH + values
        for_out = tl.load(grad + at, present[:, None], 0.0)
        solver, scores, for_keys, for_queries, until_end, decay = _load_description(triangles, scales, index, CHUNK)
        rounded = for_matrix.to(k.dtype)
        tl.store(for_matrices + (index * WIDTH + dims[:, None]) * WIDTH + values, rounded)
        for_update = dot(scores.to(k.dtype), for_out, until_end * dot(k, rounded))
        for_value = dot(solver.to(k.dtype), for_update.to(k.dtype))
        tl.store(for_values + at, for_value, present[:, None])
        for_matrix = dot(q.T, (for_queries * for_out.to(tl.float32)).to(k.dtype), decay * for_matrix)
        for_matrix = dot(k.T, (-for_keys * for_value).to(k.dtype), for_matrix)


@jit
def _row_sums(a, b):
    return tl.sum(a.to(tl.float32) * b.to(tl.float32), axis=1)


@jit
def _chunk_gradients(
    qkv, gates, log_rates, biases, chunk_rows, grad, updates, matrices, for_matrices,
    for_queries, for_keys, for_values, for_gates,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    SCALE: tl.constexpr, EPS: tl.constexpr, PART: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    chunk, head, part = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PART)[None, :]
    rows, present = _rows_of(chunk, chunk_rows, CHUNK)
    q_at, k_at, v_at = _inputs_at(qkv, rows, head, KEY_HEADS, VALUE_HEADS, WIDTH)
    at, real = (rows[:, None] * VALUE_HEADS + head) * WIDTH, present[:, None]
    dtype: tl.constexpr = qkv.dtype.element_ty
    b, halvings = _load_gates(gates, log_rates, biases, rows, present, head, VALUE_HEADS)
    so_far, whole = tl.cumsum(halvings, 0), tl.sum(halvings)
    later, earlier = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]

    # First what passes between the chunk's own tokens, from the gradients of `q @ k.T` and of `k @ k.T`.
    for_qk, for_kk = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for_b = tl.zeros([CHUNK], tl.float32)
    for left in range(0, WIDTH, PART):
        update, for_value = (
            tl.load(updates + at + left + part, real, 0.0),
            tl.load(for_values + at + left + part, real, 0.0),
        )
        for_qk = dot(tl.load(grad + at + left + part, real, 0.0), update.T, for_qk)
        for_kk = dot(for_value, update.T, for_kk)
        for_b += _row_sums(for_value, tl.load(v_at + left + part, real, 0.0))
    qk, kk = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    q_squared, k_squared = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for left in range(0, WIDTH, PART):
        q, k = tl.load(q_at + left + part, real, 0.0), tl.load(k_at + left + part, real, 0.0)
        qk, kk = dot(q, k.T, qk), dot(k, k.T, kk)
        q_squared, k_squared = q_squared + _row_sums(q, q), k_squared + _row_sums(k, k)
    q_scale, k_scale = tl.rsqrt(q_squared + EPS), tl.rsqrt(k_squared + EPS)
    between = decay_over(tl.maximum(so_far[:, None] - so_far[None, :], 0))
    for_qk = tl.where(earlier <= later, for_qk * between * SCALE, 0.0)
    for_kk = tl.where(earlier < later, -for_kk * between, 0.0)
    kk *= for_kk * k_scale[:, None] * k_scale[None, :]
    for_between = tl.where(earlier < later, for_qk * qk * q_scale[:, None] * k_scale[None, :] + kk, 0.0)
    for_b += tl.sum(kk, axis=1)
    for_so_far = tl.sum(for_between, axis=1) - tl.sum(for_between, axis=0)
    keys_to_queries, queries_to_keys = (for_qk * k_scale[None, :]).to(dtype), (for_qk * q_scale[:, None]).to(dtype).T
    keys_to_keys = ((for_kk + for_kk.T) * k_scale[None, :]).to(dtype)

    # Then what passes through the matrix: the queries and keys read it, and the keys write to it.
    since_start, until_end = decay_over(so_far)[:, None], decay_over(whole - so_far)[:, None]
    for_rest, for_whole = tl.zeros([CHUNK], tl.float32), tl.zeros([PART], tl.float32)
    for top in range(0, WIDTH, PART):
        square = ((chunk * VALUE_HEADS + head) * WIDTH + top + tl.arange(0, PART)[:, None]) * WIDTH + part
        q_read, k_read = tl.zeros([CHUNK, PART], tl.float32), tl.zeros([CHUNK, PART], tl.float32)
        k_write = tl.zeros([CHUNK, PART], tl.float32)
        for left in range(0, WIDTH, PART):
            matrix, for_matrix = tl.load(matrices + square + left), tl.load(for_matrices + square + left)
            q_read = dot(tl.load(grad + at + left + part, real, 0.0), matrix.T, q_read)
            k_read = dot(tl.load(for_values + at + left + part, real, 0.0), matrix.T, k_read)
            k_write = dot(tl.load(updates + at + left + part, real, 0.0), for_matrix.T, k_write)
            for_whole += _row_sums(matrix, for_matrix)
        q, k = tl.load(q_at + top + part, real, 0.0), tl.load(k_at + top + part, real, 0.0)
        q_read, k_read, k_write = q_read * since_start * SCALE, -k_read * since_start, k_write * until_end
        k_reads = _row_sums(k, k_read) * k_scale
        for_b, for_so_far = for_b + k_reads, for_so_far + _row_sums(q, q_read) * q_scale + k_reads
        for_rest += _row_sums(k, k_write) * k_scale
        tl.store(for_queries + at + top + part, dot(keys_to_queries, k, q_read), real)
        tl.store(for_keys + at + top + part, dot(queries_to_keys, q, dot(keys_to_keys, k, k_read + k_write)), real)

    # A token's decay counts in `so_far` from that token on, and in the rest of the chunk after each earlier one.
    for_decay = tl.sum(tl.where(earlier <= later, for_so_far[:, None], for_rest[:, None]), axis=0)
    for_gates += rows * (2 * VALUE_HEADS) + head
    tl.store(for_gates, for_b / (1.0 + tl.exp(b.to(tl.float32))), present)
    tl.store(for_gates + VALUE_HEADS, for_decay + decay_over(whole) * tl.sum(for_whole), present)
