"""Adds a LoRA product to a weight, with bits that do not depend on which part of the weight is done."""

import torch

from . import backend
from .backend import cdiv, jit, pdl_wait, tl

_ROWS, _COLUMNS, _DEPTH = 64, 128, 16


def add_product(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
    """`weight + scale * left @ right` in fp32, rounded once. All have one dtype, and may have a leading dimension."""
    if not backend.use_triton(weight):
        return add_product_reference(weight, left, right, scale)
    weight, left, right = weight.contiguous(), left.contiguous(), right.contiguous()
    (rows, columns), out = weight.shape[-2:], torch.empty_like(weight)
    grid = (cdiv(rows, _ROWS), cdiv(columns, _COLUMNS), weight.numel() // (rows * columns))
    sizes = {"RANK": left.shape[-1], "ROWS": _ROWS, "COLUMNS": _COLUMNS, "DEPTH": _DEPTH}
    with torch.cuda.device_of(weight):
        backend.launch(_add_product, grid, weight, left, right, out, float(scale), rows, columns, **sizes)
    return out


def add_product_reference(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
    with torch.autocast(weight.device.type, enabled=False):
        return (weight + scale * (left.float() @ right.float())).to(weight.dtype)


@jit(do_not_specialize=["rows"])
def _add_product(
    weight, left, right, out, scale, rows, columns,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column, matrix = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(2).to(tl.int64)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, RANK, DEPTH):
        across, down = first + tl.arange(0, DEPTH)[None, :], first + tl.arange(0, DEPTH)[:, None]
        a = tl.load(left + (matrix * rows + row) * RANK + across, (row < rows) & (across < RANK), 0.0)
        b = tl.load(right + (matrix * RANK + down) * columns + column, (down < RANK) & (column < columns), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    at, inside = (matrix * rows + row) * columns + column, (row < rows) & (column < columns)
    tl.store(out + at, tl.load(weight + at, inside).to(tl.float32) + scale * total, inside)
