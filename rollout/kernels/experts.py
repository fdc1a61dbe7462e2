"""A mixture of gated MLPs: two grouped matmuls, and each row's weighted sum.

As in `linear`, every element is one fp32 sum in order, so a row's bits depend neither on the tile shape nor on which
other rows chose its experts.
"""

from typing import Any

import torch

from . import backend
from .activation import swiglu
from .backend import Chip, Tiles, cdiv, jit, load_hot, pdl_wait, tl
from .fp8 import Operand, codes_and_scales
from .linear import FP32_TILING, Tiling, add_products, in_format_of, linear_reference, no_products, some_input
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
_FP8_TILINGS = _TILINGS | {4: Tiling(16, 128, 64, 4, 3), 16: Tiling(32, 128, 64, 4, 3), 64: Tiling(64, 128, 64, 4, 3)}
"""Chosen on an H200."""


def experts(
    x: Operand,
    gate_up: Operand,
    down: Operand,
    choice: Choice,
    positions: torch.Tensor,
    shared: torch.Tensor | None = None,
) -> torch.Tensor:
    """The weights are `[experts, out, in]`, with gate and up rows alternating. A row at position -1 gets zeros.

    `shared` is the output of an expert that all rows go to, which has the last of the choice's weights.
    """
    hidden = grouped_linear(x, gate_up, choice, gated=True)
    return combine(grouped_linear(hidden, down, choice), choice, positions, shared)


def grouped_linear(x: Operand, weight: Operand, choice: Choice, gated: bool = False) -> torch.Tensor:
    """A row for each pair, with its expert's weight. `x` has a row for each token, or one for each pair."""
    x, (codes, _) = in_format_of(weight, x), codes_and_scales(weight)
    if not backend.use_triton(codes):
        return grouped_linear_reference(x, weight, choice, gated)
    pairs_per_expert = len(choice.topk_weights) * choice.chosen / len(weight)
    tiling = choose_tiling(pairs_per_expert, codes.element_size(), backend.chip(codes.device))
    return tiled_grouped_linear(tiling, x, weight, choice, gated)


def grouped_linear_reference(x: Operand, weight: Operand, choice: Choice, gated: bool = False) -> torch.Tensor:
    codes, _ = codes_and_scales(weight)
    out = codes.new_empty(len(choice.topk_weights) * choice.chosen, codes.shape[1] >> gated, dtype=x.dtype)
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


def compile_experts(most_rows: int, chosen: int, gate_up: Operand, down: Operand) -> None:
    """Compile every matmul that `experts` may pick for these weights."""
    (codes, _), count = codes_and_scales(down), len(down)
    nobody, chip = codes.new_zeros(count, 1, dtype=torch.int32), backend.chip(codes.device)
    choice = Choice(codes.new_empty(1, chosen), nobody, nobody, chosen)
    for tiling in {choose_tiling(rows * chosen / count, codes.itemsize, chip) for rows in range(1, most_rows + 1)}:
        hidden = tiled_grouped_linear(tiling, some_input(gate_up), gate_up, choice, gated=True)
        tiled_grouped_linear(tiling, in_format_of(down, hidden), down, choice)


def choose_tiling(pairs_per_expert: float, element_size: int, chip: Chip) -> Tiling:
    if element_size == 4:
        return FP32_TILING
    tilings = _FP8_TILINGS if element_size == 1 else _TILINGS
    return next(tiling for most, tiling in tilings.items() if pairs_per_expert <= most).fitted(element_size, chip)


def tiled_grouped_linear(
    tiling: Tiling, x: Operand, weight: Operand, choice: Choice, gated: bool = False
) -> torch.Tensor:
    dtype, (x, x_scales), (weight, weight_scales) = x.dtype, codes_and_scales(x), codes_and_scales(weight)
    rows, chosen, (count, columns, depth) = len(choice.topk_weights), choice.chosen, weight.shape
    pairs, meta = rows * chosen, tiling.constants(weight)
    out = x.new_empty(pairs, columns >> gated, dtype=dtype)
    # A graph fixes the grid, so it is that of the worst routing, in which every expert leaves a tile nearly empty.
    used = min(count, pairs)
    tiles = min(used + (pairs - used) // tiling.rows, count * cdiv(rows, tiling.rows))
    stacked: Any = weight.view(-1, depth)
    if meta["TMA"]:
        stacked = Tiles.of(stacked, tiling.columns, tiling.depth)
    backend.launch(
        _grouped_linear,
        (_BAND * cdiv(columns, tiling.columns), cdiv(tiles, _BAND)),
        *(x, stacked, out, x_scales, weight_scales, choice.pairs, choice.counts, rows, columns, depth),
        **meta,
        EXPERTS=count,
        EXPERTS_PADDED=backend.power_of_two(count),
        PAIRS_PER_ROW=pairs // len(x),
        BAND=_BAND,
        RAGGED=depth % tiling.depth != 0,
        GATED=gated,
    )
    return out


@jit(do_not_specialize=["rows"])
def _grouped_linear(
    x, weight, out, x_scales, weight_scales, pairs, counts, rows, columns, depth, EXPERTS: tl.constexpr,
    EXPERTS_PADDED: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, BAND: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr, FLIPPED: tl.constexpr, RAGGED: tl.constexpr,
    GATED: tl.constexpr, PDL: tl.constexpr,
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
    total = no_products(ROWS, COLUMNS, FLIPPED)
    for first in range(0, depth, DEPTH):
        inside = inner < (depth - first if RAGGED else DEPTH)
        a = tl.load(x_at + first, mask=real & inside, other=0.0)
        b = weight.load([expert * columns + left, first]) if TMA else tl.load(weight_at + first, mask=inside, other=0.0)
        total = add_products(total, a, b, FLIPPED)
    if FLIPPED:
        total = total.T
    if x_scales is not None:
        outputs = left + tl.arange(0, COLUMNS)
        total *= tl.load(x_scales + pair // PAIRS_PER_ROW)
        total *= tl.load(weight_scales + expert * columns + outputs, mask=outputs < columns)[None, :]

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
