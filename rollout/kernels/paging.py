"""How keys and values lie in pages, and how a batch's attention is cut into pieces of work."""

from typing import NamedTuple

import numpy as np
import torch

from .backend import cdiv, power_of_two

PAGE = 16
"""Tokens in a page: the unit of allocation and of the prefix cache."""

CHUNK = 256
"""Tokens in a chunk: the unit of attention arithmetic, and of reading a prefix once for its group."""


class LayerCache(NamedTuple):
    """One layer's keys and values, each `[pages, kv_heads, PAGE, head_dim]`."""

    keys: torch.Tensor
    values: torch.Tensor


class Batch(NamedTuple):
    """Where the rows of a batch stand. A row is one token. All tensors are int32."""

    page_table: torch.Tensor
    """`[slots, pages]`: the pages of the sequence in each slot."""
    slots: torch.Tensor
    """`[rows]`: each row's sequence."""
    positions: torch.Tensor
    """`[rows]`: each row's position, or -1 for a row that takes no part."""
    work: torch.Tensor
    """From `plan_prefill` or `plan_decode`."""
    partial_starts: torch.Tensor | None = None
    """Decode only, `[rows]`: where each row's partial results start."""
    partials: torch.Tensor | None = None
    """Decode only: scratch from `new_partials`."""


def query_tiles(group: int) -> tuple[int, int]:
    """The narrow and the wide tile: how many queries a program takes at once, given `group` per KV head and row."""
    return max(16, power_of_two(group)), max(64, power_of_two(group))


def most_narrow_rows(group: int) -> int:
    """Up to two narrow tiles, which meet in L2, beat one wide tile."""
    return NARROW_TILES * (query_tiles(group)[0] // group)


NARROW_TILES = 2


def new_partials(count: int, heads: int, head_dim: int, device: torch.device) -> torch.Tensor:
    """Room for `count` (row, chunk) results: per head, the weighted values, the top score and the total."""
    return torch.empty(count, heads, head_dim + 4, dtype=torch.float32, device=device)


def plan_prefill(lengths: list[int], group: int) -> np.ndarray:
    """Cut runs of consecutive tokens into `(first row, row count)` pieces, late (and so long) ones first."""
    size = query_tiles(group)[1] // group
    pieces, first = [], 0
    for length in lengths:
        pieces += [(first + at, min(size, length - at)) for at in range(0, length, size)]
        first += length
    return np.array(pieces[::-1], dtype=np.int32)


class DecodePlan(NamedTuple):
    order: np.ndarray
    """The sequences in the order of their rows, with those that share a prefix side by side."""
    work: np.ndarray
    """A header with the numbers of wide and of all pieces; then `(first row, row count, chunk, slot)`, wide first."""
    partial_starts: np.ndarray


def plan_decode(slots: np.ndarray, chunk_ends: np.ndarray, lengths: np.ndarray, group: int) -> DecodePlan:
    """Give each chunk of keys to the rows that share it, as many at once as fit in a tile.

    `chunk_ends[i, c]` is the last page of sequence `i`'s chunk `c`, or negative if it has none yet.
    A page stands for the whole prefix that it ends, so equal pages mean equal chunks. `lengths` are
    the most that the sequences can reach while the plan is in use.
    """
    rows = len(lengths)
    counts = -(-lengths // CHUNK)
    ends = chunk_ends[:, : cdiv(int(lengths.max()), CHUNK)]
    order = np.lexsort(ends.T[::-1])
    ends, counts = ends[order].T, counts[order]

    shares = np.zeros(ends.shape, dtype=bool)
    shares[:, 1:] = (ends[:, 1:] == ends[:, :-1]) & (ends[:, 1:] >= 0)
    cells = np.flatnonzero(np.arange(len(ends))[:, None] < counts)
    run_starts = np.flatnonzero(~shares.ravel()[cells])
    run_lengths = np.diff(run_starts, append=len(cells))
    wide = np.repeat(run_lengths > most_narrow_rows(group), run_lengths)
    narrow_rows, wide_rows = (tile // group for tile in query_tiles(group))
    within_run = np.arange(len(cells)) - np.repeat(run_starts, run_lengths)
    firsts = np.flatnonzero(within_run % np.where(wide, wide_rows, narrow_rows) == 0)

    chunks, first_rows = np.divmod(cells[firsts], rows)
    pieces = np.stack([first_rows, np.diff(firsts, append=len(cells)), chunks, slots[order[first_rows]]], axis=1)
    wide = wide[firsts]
    work = np.concatenate([[[wide.sum(), len(wide), 0, 0]], pieces[wide], pieces[~wide]], dtype=np.int32)
    return DecodePlan(order, work, (np.cumsum(counts) - counts).astype(np.int32))
