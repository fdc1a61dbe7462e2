"""Matrix products whose bits do not depend on the batch.

Every output element is one fp32 sum, taken in order along the inner dimension. The tile shape only
decides which program takes it, so it can be chosen freely for speed.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from . import backend
from .backend import Chip, TensorDescriptor, cdiv, jit, tl


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False


def linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """`x @ weight.T + bias`, for contiguous matrices."""
    if not backend.use_triton(x):
        return linear_reference(x, weight, bias, out)
    tiling = choose_tiling(len(x), len(weight), x.element_size(), backend.chip(x.device))
    return tiled_linear(x, weight, bias, tiling, out)


def linear_reference(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def compile_linear(weight: torch.Tensor, bias: torch.Tensor | None, most_rows: int) -> None:
    """Compile every kernel that `linear` may pick for this weight."""
    chip = backend.chip(weight.device)
    sizes = range(16, most_rows + 16, 16)
    for tiling in {choose_tiling(rows, len(weight), weight.element_size(), chip) for rows in sizes}:
        tiled_linear(weight[:1], weight, bias, tiling)


@functools.lru_cache(maxsize=4096)
def choose_tiling(rows: int, columns: int, element_size: int, chip: Chip) -> Tiling:
    if element_size == 4:
        return Tiling(32, 64, 32, 4, 3)
    if rows <= 16:
        return Tiling(16, 32, 256, 4, 4)
    if rows <= 128:
        return Tiling(64, 64, 64, 4, 5)
    return Tiling(128, 128, 64, 8, 3, chip.has_tma)


def tiled_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, tiling: Tiling, out: torch.Tensor | None = None
) -> torch.Tensor:
    (rows, depth), columns = x.shape, len(weight)
    out = x.new_empty(rows, columns) if out is None else out
    operands = (x, weight)
    if tiling.tma:
        operands = (
            TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]),
            TensorDescriptor.from_tensor(weight, [tiling.columns, tiling.depth]),
        )
    backend.launch(
        _linear,
        (cdiv(rows, tiling.rows) * cdiv(columns, tiling.columns),),
        *(*operands, bias, out, rows, columns, depth),
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
        TMA=tiling.tma,
        RAGGED=depth % tiling.depth != 0,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


@jit(do_not_specialize=["rows"])
def _linear(
    x, weight, bias, out, rows, columns, depth,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    # Tiles go down bands of eight, so that programs running together share their operands in L2.
    band_size = 8 * tl.cdiv(columns, COLUMNS)
    band, within = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(rows, ROWS) - 8 * band, 8)
    top, left = (8 * band + within % height) * ROWS, within // height * COLUMNS
    row, column = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    if TMA:
        for first in range(0, depth, DEPTH):
            total = tl.dot(x.load([top, first]), weight.load([left, first]).T, total, input_precision="ieee")
    else:
        inner = tl.arange(0, DEPTH)[None, :]
        x_at = x + row[:, None].to(tl.int64) * depth + inner
        weight_at = weight + (column % columns)[:, None].to(tl.int64) * depth + inner
        for first in range(0, depth, DEPTH):
            inside = inner < (depth - first if RAGGED else DEPTH)
            a = tl.load(x_at + first, mask=(row < rows)[:, None] & inside, other=0.0)
            b = tl.load(weight_at + first, mask=inside, other=0.0)
            total = tl.dot(a, b.T, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, mask=column < columns).to(tl.float32)[None, :]
    target = out + row[:, None].to(tl.int64) * columns + column[None, :]
    tl.store(target, total, mask=(row < rows)[:, None] & (column < columns)[None, :])
