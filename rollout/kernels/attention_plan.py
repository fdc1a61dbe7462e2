"""What attention is told of a batch, and how that is cut into work items."""

from typing import NamedTuple

import numpy as np
import torch

from .backend import power_of_two

CHUNK = 256
"""Tokens in a chunk: keys are reduced chunk by chunk, and the results folded from left to right."""

STRIDE = 64
"""Tokens in a stride: the unit in which a prefix is read once for all the rows that share it."""

WIDE_LAUNCH_COST = 256
"""What launching the wide items costs on an H100, in the narrow reads of one KV head's chunk that it must replace."""

UNSPLIT_PROGRAMS = 200
"""How many programs must run at once to use an H100's bandwidth, if each reads all keys of one sequence's KV head.

In FP8 a program has half the bytes in flight, so it takes twice as many.
"""

UNSPLIT_TRAFFIC = 1.5
"""The most that unsplit work may read, over what split work moves. It rereads a shared prefix, but mostly from L2."""

PREFILLS = -1
"""In place of the start of a row's partial results, if the row does not decode."""


class AttentionOptions(NamedTuple):
    """How a query scores the keys."""

    scale: float | None = None
    """By default, one over the root of the head's size."""
    window: int | None = None
    """How many keys it sees, its own included."""
    cap: float | None = None
    """A score becomes `cap * tanh(score / cap)`."""


PLAIN = AttentionOptions()


class DecodeWork(NamedTuple):
    """For the rows that decode, which are the first of their batch."""

    rows: int
    work: torch.Tensor
    """From `plan_decode`."""
    partial_starts: torch.Tensor
    """Where each row's partial results start."""
    partials: torch.Tensor
    """Scratch from `new_partials`."""
    wide: bool
    """Whether the work may hold wide items, which take a launch of their own."""
    width: int = 1
    """The rows of each sequence: its last token, and then its drafts. Any that take no part come last."""
    unsplit: torch.Tensor | None = None
    """From `plan_unsplit`, and done in place of `work`. Items of no rows may pad it. The batch must have no prefill."""


class AttentionMetadata(NamedTuple):
    """Where the rows of a batch stand. A row is one token. All tensors are int32."""

    page_table: torch.Tensor
    """`[slots, pages]`: the pages of the sequence in each slot."""
    slots: torch.Tensor
    """`[rows]`: each row's sequence."""
    positions: torch.Tensor
    """`[rows]`: each row's position, or -1 for a row that takes no part."""
    work: torch.Tensor | None
    """From `plan_prefill`, for the rows that do not decode, if there are any. Items of no rows may pad it."""
    decode: DecodeWork | None = None


def query_tiles(group: int) -> tuple[int, int]:
    """The narrow and the wide tile: how many queries a program takes at once, given `group` per KV head and row."""
    return max(16, power_of_two(group)), max(64, power_of_two(group))


def most_narrow_rows(group: int) -> int:
    """Up to two narrow tiles, which meet in L2, beat one wide tile."""
    return 2 * (query_tiles(group)[0] // group)


def new_partials(count: int, heads: int, head_dim: int, device: torch.device) -> torch.Tensor:
    """Room for `count` (row, chunk) results: per head, the weighted values, the top score and the total."""
    return torch.empty(count, heads, head_dim + 4, dtype=torch.float32, device=device)


def rows_per_item(group: int) -> int:
    """In a prefill."""
    return query_tiles(group)[1] // group


def plan_prefill(lengths: list[int], group: int, first: int = 0) -> np.ndarray:
    """Cut runs of consecutive tokens into `(first row, row count)` items, late (and so long) ones first."""
    size, items = rows_per_item(group), []
    for length in lengths:
        items += [(first + at, min(size, length - at)) for at in range(0, length, size)]
        first += length
    return np.array(items[::-1], dtype=np.int32).reshape(-1, 2)


class DecodePlan(NamedTuple):
    order: np.ndarray
    """The sequences in the order of their rows, with those that share a prefix side by side."""
    work: np.ndarray
    """A header with the numbers of wide and of all items, then the items, wide ones first.

    An item is `(first row, row count, slot, start, stop)`: its rows attend to those keys of that slot. One that starts
    inside a chunk goes on from the partial result of a wide item.
    """
    partial_starts: np.ndarray

    @property
    def wide(self) -> bool:
        return bool(self.work[0, 0])


WORK_WIDTH = 5


def plan_decode(
    slots: np.ndarray,
    stride_ends: np.ndarray,
    lengths: np.ndarray,
    group: int,
    kv_heads: int,
    trimmed: np.ndarray | None = None,
    width: int = 1,
) -> DecodePlan:
    """Give keys to the rows that share them, as many rows at once as fit in a tile.

    `stride_ends[i, s]` is the last page of sequence `i`'s stride `s`, or negative if it has none. A page stands
    for the whole prefix that it ends, so equal pages mean equal keys. `lengths` are the most that the sequences can
    reach while the plan is in use, and so cover all strides that they have. If sequences give up the pages behind a
    window, `trimmed` says how far each has got with that, and an item reads the pages of the row that has kept most.

    A sequence's `width` rows are planned as one row with that many times the queries.
    """
    group *= width
    strides, counts = CHUNK // STRIDE, -(-lengths // CHUNK)
    ends = stride_ends[:, : counts.max() * strides]
    order = np.ascontiguousarray(ends, dtype=">i4").view(f"V{4 * ends.shape[1]}")[:, 0].argsort(kind="stable")
    ends, counts, lengths = ends[order], counts[order], lengths[order]

    # A cell is one chunk of one row, and `common` says how many of its strides are those of the row above.
    equal = np.zeros(ends.shape, dtype=bool)
    equal[1:] = (ends[1:] == ends[:-1]) & (ends[1:] >= 0)
    chunk, row = np.nonzero(np.arange(counts.max())[:, None] < counts)
    common = np.logical_and.accumulate(equal.reshape(len(ends), -1, strides)[row, chunk], axis=1).sum(axis=1)
    narrow_rows, wide_rows = (tile // group for tile in query_tiles(group))

    def items(cells: np.ndarray, joined: np.ndarray, most_rows: int, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        firsts = np.flatnonzero(_runs(joined[cells])[0] % most_rows == 0)
        sizes, at = np.diff(firsts, append=len(cells)), cells[firsts]
        bounds = (chunk[at] * CHUNK + edge[at] * STRIDE for edge in (start, stop))
        owners = row[at]
        if trimmed is not None:
            owners = np.minimum.reduceat(trimmed[order[row[cells]]] * len(slots) + row[cells], firsts) % len(slots)
        found = np.stack([row[at] * width, sizes * width, slots[order[owners]], *bounds], axis=1)
        # The longest go first, so that the short ones fill the gaps at the end of the launch.
        tiles = -(-(np.minimum(found[:, 4], lengths[row[at]]) - found[:, 3]) // STRIDE)
        return found[np.argsort(-tiles, kind="stable")]

    # Wide items take the strides that many rows share, the longest stretches first. Narrow items take the rest.
    taken, in_wide, last = np.zeros_like(common), np.zeros(len(common), dtype=bool), np.full_like(common, strides)
    for shared in range(strides, 0, -1):
        joined = (common >= shared) & (taken == 0) & np.roll(taken == 0, 1)
        chosen = _runs(joined)[1] > most_narrow_rows(group)
        taken[chosen], in_wide[chosen] = shared, joined[chosen]
    if taken.sum() * kv_heads < WIDE_LAUNCH_COST * strides * narrow_rows:
        taken[:] = 0
    wide = items(np.flatnonzero(taken), in_wide, wide_rows, np.zeros_like(taken), taken)
    rest = (taken < strides) & (chunk * CHUNK + taken * STRIDE < lengths[row])
    narrow = items(np.flatnonzero(rest), common == strides, narrow_rows, taken, last)

    work = np.concatenate([[[len(wide), len(wide) + len(narrow), 0, 0, 0]], wide, narrow], dtype=np.int32)
    counts = counts.repeat(width)
    return DecodePlan(order, work, (np.cumsum(counts) - counts).astype(np.int32))


def plan_unsplit(plan: DecodePlan, lengths: np.ndarray, width: int) -> np.ndarray:
    """The same work with no partial results: each sequence's rows as one item of a prefill.

    Those with the most chunks go first. Among equals, sequences that share a prefix stay side by side.
    """
    chunks = -(-lengths[plan.order] // CHUNK)
    firsts = np.argsort(-chunks, kind="stable").astype(np.int32) * width
    return np.stack([firsts, np.full_like(firsts, width)], axis=1)


def unsplit_is_faster(plan: DecodePlan, lengths: np.ndarray, group: int, kv_heads: int, width: int, fp8: bool) -> bool:
    """Drafts multiply the partial results, which a batch of many sequences does not need in order to fill the GPU."""
    first, _, _, start, stop = plan.work[1:].T
    reads = (np.minimum(stop, lengths[plan.order[first // width]]) - start).sum()
    # Storing and loading one query's partial result moves as many bytes as reading two keys with their values.
    traffic = reads + 2 * group * width * (-(-lengths // CHUNK)).sum()
    programs = kv_heads * lengths.sum() / lengths.max()
    return bool(programs >= UNSPLIT_PROGRAMS * (1 + fp8) and lengths.sum() <= UNSPLIT_TRAFFIC * traffic)


def _runs(joined: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each element's place in its run and that run's length, where `joined` marks those that continue a run."""
    starts = np.flatnonzero(~joined)
    lengths = np.diff(starts, append=len(joined))
    return np.arange(len(joined)) - np.repeat(starts, lengths), np.repeat(lengths, lengths)
