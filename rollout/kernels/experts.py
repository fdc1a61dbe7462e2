"""A mixture of gated MLPs: two grouped matmuls, and each row's weighted sum.

As in `linear`, every element is one fp32 sum in order, so a row's bits depend neither on the tile shape nor on which
other rows chose its experts.
"""

from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from . import backend
from .activation import swiglu
from .backend import Chip, cdiv, jit, load_hot, pdl_wait, tl
from .linear import FP32_TILING, Tiling, linear_reference
from .router import Choice

_BAND = 8
"""Tiles go down bands of this height, so that those of one expert meet its weights in L2."""
# By the most pairs per expert on average. Chosen by timing on an H100; see benchmarks/expert_tilings.py.
_TILINGS = {
    4: Tiling(16, 64, 128, 4, 4),
    16: Tiling(32, 128, 128, 4, 3),
    64: Tiling(64, 128, 64, 4, 4),
    2**31: Tiling(128, 256, 64, 8, 4),
}


def experts(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    choice: Choice,
    positions: torch.Tensor,
    shared: torch.Tensor | None = None,
) -> torch.Tensor:
    """The weights are `[experts, out, in]`, with gate and up rows alternating. A row at position -1 gets zeros.

    `shared` is the output of an expert that all rows go to, which has the last of the choice's weights.
    """
    hidden = grouped_linear(x, gate_up, choice, gated=True)
    return combine(grouped_linear(hidden, down, choice), choice, positions, shared)


def grouped_linear(x: torch.Tensor, weight: torch.Tensor, choice: Choice, gated: bool = False) -> torch.Tensor:
    """A row for each pair, with its expert's weight. `x` has a row for each token, or one for each pair."""
    if not backend.use_triton(x):
        return grouped_linear_reference(x, weight, choice, gated)
    pairs_per_expert = len(choice.topk_weights) * choice.chosen / len(weight)
    tiling = choose_tiling(pairs_per_expert, x.element_size(), backend.chip(x.device))
    return tiled_grouped_linear(tiling, x, weight, choice, gated)


def grouped_linear_reference(
    x: torch.Tensor, weight: torch.Tensor, choice: Choice, gated: bool = False
) -> torch.Tensor:
    out = x.new_empty(len(choice.topk_weights) * choice.chosen, weight.shape[1] >> gated)
    for expert, count in enumerate(choice.counts.tolist()):
        if count:
            pairs = choice.pairs[expert, :count]
            out[pairs] = linear_reference(x[pairs // (len(out) // len(x))], weight[expert], gated=gated)
    return out


def combine(
    outputs: torch.Tensor, choice: Choice, positions: torch.Tensor, shared: torch.Tensor | None = None
) -> torch.Tensor:
    """Each token's weighted sum of its pairs' outputs."""
    if not backend.use_triton(outputs):
        return combine_reference(outputs, choice, positions, shared)
    rows, width = len(choice.topk_weights), outputs.shape[1]
    out = outputs.new_empty(rows, width)
    sizes = {"WIDTH": width, "BLOCK": 1024, "CHOSEN": choice.chosen}
    backend.launch(_combine, (rows, cdiv(width, 1024)), outputs, shared, choice.topk_weights, positions, out, **sizes)
    return out


def combine_reference(
    outputs: torch.Tensor, choice: Choice, positions: torch.Tensor, shared: torch.Tensor | None = None
) -> torch.Tensor:
    outputs = outputs.unflatten(0, (-1, choice.chosen))
    outputs = outputs if shared is None else torch.cat([outputs, shared[:, None]], dim=1)
    total = (outputs * choice.topk_weights[:, :, None]).sum(dim=1)
    return total.masked_fill_(positions[:, None] < 0, 0).to(outputs.dtype)


def compile_experts(most_rows: int, chosen: int, gate_up: torch.Tensor, down: torch.Tensor) -> None:
    """Compile every matmul that `experts` may pick for these weights."""
    count, chip = len(down), backend.chip(down.device)
    nobody = torch.zeros(count, 1, dtype=torch.int32, device=down.device)
    choice = Choice(down.new_empty(1, chosen), nobody, nobody, chosen)
    for tiling in {choose_tiling(rows * chosen / count, down.element_size(), chip) for rows in range(1, most_rows + 1)}:
        hidden = tiled_grouped_linear(tiling, gate_up[0, :1], gate_up, choice, gated=True)
        tiled_grouped_linear(tiling, hidden, down, choice)


def choose_tiling(pairs_per_expert: float, element_size: int, chip: Chip) -> Tiling:
    if element_size == 4:
        return FP32_TILING
    return next(tiling for most, tiling in _TILINGS.items() if pairs_per_expert <= most).fitted(element_size, chip)


def tiled_grouped_linear(
    tiling: Tiling, x: torch.Tensor, weight: torch.Tensor, choice: Choice, gated: bool = False
) -> torch.Tensor:
    rows, chosen, (count, columns, depth) = len(choice.topk_weights), choice.chosen, weight.shape
    pairs = rows * chosen
    out = x.new_empty(pairs, columns >> gated)
    # A graph fixes the grid, so it is that of the worst routing, in which every expert leaves a tile nearly empty.
    used = min(count, pairs)
    tiles = min(used + (pairs - used) // tiling.rows, count * cdiv(rows, tiling.rows))
    stacked: Any = weight.view(-1, depth)
    if tiling.tma:
        stacked = TensorDescriptor.from_tensor(stacked, [tiling.columns, tiling.depth])
    backend.launch(
        _grouped_linear,
        (_BAND * cdiv(columns, tiling.columns), cdiv(tiles, _BAND)),
        *(x, stacked, out, choice.pairs, choice.counts, rows, columns, depth),
        EXPERTS=count,
        EXPERTS_PADDED=backend.power_of_two(count),
        PAIRS_PER_ROW=pairs // len(x),
        BAND=_BAND,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
        TMA=tiling.tma,
        RAGGED=depth % tiling.depth != 0,
        GATED=gated,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


@jit(do_not_specialize=["rows"])
def _grouped_linear(
    x, weight, out, pairs, counts, rows, columns, depth, EXPERTS: tl.constexpr, EXPERTS_PADDED: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr, BAND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    TMA: tl.constexpr, RAGGED: tl.constexpr, GATED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    tile, left = tl.program_id(1) * BAND + tl.program_id(0) % BAND, tl.program_id(0) // BAND * COLUMNS
    index = tl.arange(0, EXPERTS_PADDED)
    tiles = tl.cdiv(load_hot(counts + index, mask=index < EXPERTS, other=0), ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    place = (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)[:, None]
    real = place < load_hot(counts + expert)
    pair = tl.load(pairs + expert * rows + place, mask=real, other=0).to(tl.int64)

    inner = tl.arange(0, DEPTH)[None, :]
    x_at = x + pair // PAIRS_PER_ROW * depth + inner
    if not TMA:
        column = expert * columns + (left + tl.arange(0, COLUMNS)) % columns
        weight_at = weight + column[:, None].to(tl.int64) * depth + inner
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, depth, DEPTH):
        inside = inner < (depth - first if RAGGED else DEPTH)
        a = tl.load(x_at + first, mask=real & inside, other=0.0)
        b = weight.load([expert * columns + left, first]) if TMA else tl.load(weight_at + first, mask=inside, other=0.0)
        total = tl.dot(a, b.T, total, input_precision="ieee")

    result = total.to(out.dtype.element_ty)
    if GATED:
        result, left, columns = swiglu(result), left // 2, columns // 2
    target = left + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + pair * columns + target, result, mask=real & (target < columns))


@jit
def _combine(
    outputs, shared, topk_weights, positions, out,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHOSEN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    terms: tl.constexpr = CHOSEN if shared is None else CHOSEN + 1
    for rank in tl.static_range(terms):
        output = outputs + (row * CHOSEN + rank) * WIDTH if rank < CHOSEN else shared + row * WIDTH
        total += tl.load(topk_weights + row * terms + rank) * tl.load(output + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + columns, tl.where(load_hot(positions + row) < 0, 0.0, total), mask=columns < WIDTH)
