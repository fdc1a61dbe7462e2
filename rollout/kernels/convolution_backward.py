"""The gradients of `convolution`, for whole sequences that lie end to end."""

import torch

from . import backend
from .backend import cdiv, jit, pdl_wait, tl

_ROWS, _COLUMNS = 64, 64


def convolve_backward(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, positions: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For `x` and `weight`. `grad` and `x` are `[rows, channels]`, with no padding, and all are contiguous."""
    (rows, channels), for_sums, for_x = x.shape, torch.empty_like(x), torch.empty_like(x)
    grid = (cdiv(rows, _ROWS), cdiv(channels, _COLUMNS))
    for_weight = weight.new_empty(grid[0], *weight.shape, dtype=torch.float32)
    sizes = {"CHANNELS": channels, "TAPS": len(weight), "ROWS": _ROWS, "COLUMNS": _COLUMNS, "num_warps": 8}
    backend.launch(_sum_gradients, grid, grad, x, weight, positions, for_sums, for_weight, rows, **sizes)
    backend.launch(_input_gradients, grid, for_sums, weight, positions, for_x, rows, **sizes)
    return for_x, for_weight.sum(dim=0).to(weight.dtype)


@jit
def _tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@jit
def _load(at, mask):
    return tl.load(at, mask, 0.0).to(tl.float32)


@jit(do_not_specialize=["rows"])
def _sum_gradients(
    grad, x, weight, positions, for_sums, for_weight, rows,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Those of the sums before the SiLU, and this tile's part of the weight's."""
    pdl_wait(PDL)
    row, channel = _tile(ROWS, COLUMNS)
    position, at, inside = tl.load(positions + row, row < rows, -1), row * CHANNELS + channel, channel < CHANNELS
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for back in tl.static_range(TAPS):
        tap = _load(weight + (TAPS - 1 - back) * CHANNELS + channel, inside)
        total += tap * _load(x + at - back * CHANNELS, inside & (position >= back))
    sigmoid = 1.0 / (1.0 + tl.exp(-total))
    for_sum = _load(grad + at, inside & (row < rows)) * sigmoid * (1.0 + total * (1.0 - sigmoid))
    tl.store(for_sums + at, for_sum, inside & (row < rows))
    for_weight += tl.program_id(0).to(tl.int64) * TAPS * CHANNELS + channel
    for back in tl.static_range(TAPS):
        products = for_sum * _load(x + at - back * CHANNELS, inside & (position >= back))
        tl.store(for_weight + (TAPS - 1 - back) * CHANNELS, tl.sum(products, axis=0)[None, :], inside)


@jit(do_not_specialize=["rows"])
def _input_gradients(
    for_sums, weight, positions, for_x, rows,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row, channel = _tile(ROWS, COLUMNS)
    at, inside, total = row * CHANNELS + channel, channel < CHANNELS, tl.zeros([ROWS, COLUMNS], tl.float32)
    for ahead in tl.static_range(TAPS):
        reads_this = tl.load(positions + row + ahead, row + ahead < rows, -1) >= ahead
        tap = _load(weight + (TAPS - 1 - ahead) * CHANNELS + channel, inside)
        total += tap * _load(for_sums + at + ahead * CHANNELS, inside & reads_this)
    tl.store(for_x + at, total, inside & (row < rows))
