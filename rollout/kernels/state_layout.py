"""How the recurrent state of Gated DeltaNet layers lies in pages.

A sequence's state is a list of rows of equal width, which runs through the cells of its pages. Time is cut into blocks
of `PAGE` tokens. A layer has rows for its matrices as they were when the present block began, for the tokens of that
block so far, and for the last inputs of its convolution.
"""

from typing import NamedTuple

import torch

from .backend import cdiv, jit, load_hot, power_of_two, tl
from .kv_layout import PAGE
from .slots import MAX_DRAFTS


class StateSpec(NamedTuple):
    """The sizes of a Gated DeltaNet layer. It has as many query heads as key heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """How many tokens the convolution reads."""

    @property
    def heads(self) -> int:
        return 2 * self.key_heads + self.value_heads

    @property
    def channels(self) -> int:
        """Those of the queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def ring(self) -> int:
        """How many of a block's inputs are kept, so that no draft overwrites one that is still needed."""
        return self.taps + MAX_DRAFTS

    @property
    def width(self) -> int:
        """That of a row, to which every head is padded with zeros."""
        return power_of_two(max(self.key_dim, self.value_dim, PAGE))


class StateRows(NamedTuple):
    """Where each part of a layer's rows starts. The matrices come first, `[value_heads, planes, width]`."""

    planes: int
    """In half precision a matrix is a sum of two: its rounded value, which is all that most steps read, and a rest."""
    keys: int
    """`[key_heads, PAGE]`"""
    values: int
    """`[value_heads, PAGE]`"""
    gates: int
    """`[2, value_heads]`, with a column for each token."""
    inputs: int
    """`[taps - 1 + ring, heads]`: the last before the block, and a ring of the last within it."""
    end: int

    @classmethod
    def of(cls, spec: StateSpec, dtype: torch.dtype) -> "StateRows":
        planes = 4 // dtype.itemsize
        keys = spec.value_heads * planes * spec.width
        values = keys + spec.key_heads * PAGE
        gates = values + spec.value_heads * PAGE
        inputs = gates + 2 * spec.value_heads
        end = cdiv(inputs + (spec.taps - 1 + spec.ring) * spec.heads, spec.width) * spec.width
        return cls(planes, keys, values, gates, inputs, end)


class StateCache(NamedTuple):
    """One layer's part of all states."""

    spec: StateSpec
    cells: torch.Tensor
    """`[cells in a page, pages, rows in a cell, width]`. A cell holds a whole number of matrices."""
    first_row: int

    @property
    def rows(self) -> StateRows:
        return StateRows.of(self.spec, self.cells.dtype)

    def places(self, pages: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """An index into `cells` for `rows`, `[states or 1, any]`, of the states with `pages`, `[states, any]`."""
        depth, _, height, _ = self.cells.shape
        rows = (rows + self.first_row).expand(len(pages), -1)
        return rows // height % depth, pages.gather(1, rows // height // depth).long(), rows % height

    def arguments(self) -> tuple[torch.Tensor, int, int]:
        """A kernel's `cells`, `page_count` and `first_row`."""
        return self.cells, self.cells.shape[1], self.first_row

    def geometry(self) -> dict[str, int]:
        depth, _, height, width = self.cells.shape
        return {"DEPTH": depth, "CELL": self.cells.stride(1), "HEIGHT": height, "WIDTH": width}


class Wave(NamedTuple):
    """Segments that can run side by side, since none starts from a state that another of them ends with."""

    segments: range
    blocks: range
    rows: range


class StateMetadata(NamedTuple):
    """Where the rows that decode stand, which are the first of their batch, or else the rows of its prefill.

    A prefill is made of segments: runs of a sequence's tokens, which start where a block does and may be empty. All
    tensors are int32.
    """

    table: torch.Tensor
    """`[entries, 2, pages]`. For a segment, the state that it starts from (-1 for zeros), and the one that it ends
    with. For a decoding sequence, its states for even and for odd blocks. The two may be the same."""
    entries: torch.Tensor
    """`[rows]`: each row's entry of `table`."""
    positions: torch.Tensor
    """`[rows]`: each row's position, or -1 for a row that takes no part."""
    bounds: torch.Tensor | None = None
    """Prefill only: each segment's first row, and the end of the last."""
    block_rows: torch.Tensor | None = None
    """Prefill only: the rows at which blocks start."""
    tokens: int = 1
    """Decode only: the rows of each sequence. No draft ends a block, so a rejected one leaves nothing to undo."""


@jit
def live_rows(positions, first, TOKENS: tl.constexpr):
    """How many of a live sequence's rows take part."""
    count = 1
    for nth in tl.static_range(1, TOKENS):
        count += (load_hot(positions + first + nth) >= 0).to(tl.int32)
    return count


@jit
def locate(
    cells, page_count, pages, row,
    DEPTH: tl.constexpr, CELL: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The address of a row, or of each of several, in the state that has `pages`."""
    cell = row // HEIGHT
    page = load_hot(pages + cell // DEPTH)
    return cells + (cell % DEPTH * page_count + page).to(tl.int64) * CELL + row % HEIGHT * WIDTH
