"""Matmuls whose bits do not depend on the batch.

Every output element is one fp32 sum, taken in order along the inner dimension. The tile shape only
decides which program takes it, so it can be chosen freely for speed. With FP8 operands, the sum is that of their
codes, and is then multiplied by their scales.
"""

import functools
from typing import Any, NamedTuple

import torch

from . import backend
from .activation import swiglu, swiglu_reference
from .backend import Chip, Tiles, cdiv, jit, load_hot, pdl_wait, tl
from .fp8 import Operand, Quantised, codes_and_scales, quantise


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = True
    persistent: bool = False
    """One program per multiprocessor, which loads its next tile while it stores the last."""

    def fitted(self, element_size: int, chip: Chip) -> "Tiling":
        """The same, without what the chip lacks. In FP8 a tile goes deeper, so that a stage holds as many bytes."""
        depth = min(2 * self.depth, 256) if element_size == 1 else self.depth
        stages = min(self.stages, chip.shared_memory // ((self.rows + self.columns) * depth * element_size))
        tma, persistent = self.tma and chip.hopper, self.persistent and chip.hopper
        return self._replace(depth=depth, stages=stages, tma=tma, persistent=persistent)

    def constants(self, weight: torch.Tensor) -> dict[str, Any]:
        """The copy engine reads only rows that are aligned to 16 bytes.

        With fewer than 64 rows on the left, FP8 compiles to another instruction, which gives other bits. So the
        weight then goes on the left.
        """
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": self.depth,
            "TMA": self.tma and weight.shape[-1] * weight.element_size() % 16 == 0,
            "FLIPPED": weight.element_size() == 1 and self.rows < 64,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


FP32_TILING = Tiling(32, 64, 32, 4, 3, tma=False)
"""Exact fp32 has no tensor cores to feed."""

# Chosen by timing on an H100, over the layers of 1.5B and 8B models at 4 to 8,192 rows; see benchmarks/tilings.py.
# Each shape has a deep pipeline for when all its tiles run at once, and a variant for when they run in waves.
_FEW_ROWS = (Tiling(16, 32, 256, 4, 9, tma=False), Tiling(16, 64, 256, 4, 5), Tiling(32, 64, 256, 4, 4))
_FEW_ROWS_FP8 = (Tiling(16, 64, 256, 4, 9), Tiling(32, 64, 256, 4, 8))
_MANY_ROWS = {
    Tiling(64, 16, 256, 4, 5): Tiling(64, 64, 64, 4, 4),
    Tiling(64, 32, 256, 4, 4): Tiling(64, 64, 64, 4, 4),
    Tiling(64, 64, 128, 4, 7): Tiling(64, 64, 64, 4, 4),
    Tiling(64, 128, 64, 4, 9): Tiling(64, 128, 64, 4, 3),
    Tiling(128, 128, 64, 4, 7): Tiling(128, 128, 64, 4, 6, persistent=True),
    Tiling(64, 256, 64, 4, 5): Tiling(64, 256, 64, 4, 4, persistent=True),
    Tiling(128, 256, 64, 8, 4): Tiling(128, 256, 64, 8, 3, persistent=True),
}


def linear(
    x: Operand, weight: Operand, bias: torch.Tensor | None = None, gated: bool = False, out: torch.Tensor | None = None
) -> torch.Tensor:
    """`x @ weight.T + bias`, for contiguous matrices; if `gated`, the `swiglu` of that."""
    x, (codes, _) = in_format_of(weight, x), codes_and_scales(weight)
    if not backend.use_triton(codes):
        return linear_reference(x, weight, bias, gated, out)
    tiling = choose_tiling(len(x), codes.shape[0], codes.element_size(), backend.chip(codes.device))
    return tiled_linear(tiling, x, weight, bias, gated, out)


def batched_linear(x: Operand, weight: Operand, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    """`linear` into each matrix of `out`, in one launch. Each operand has as many matrices, one below the other."""
    (batch, rows, columns), (codes, _) = out.shape, codes_and_scales(weight)
    if not backend.use_triton(codes):
        for n, each in enumerate(out):
            linear_reference(x[n * rows : (n + 1) * rows], weight[n * columns : (n + 1) * columns], bias, out=each)
        return
    tiling = choose_tiling(batch * rows, columns, codes.element_size(), backend.chip(codes.device))
    if rows < tiling.rows:  # the copy engine would store a tile's last rows in the next matrix
        tiling = tiling._replace(persistent=False)
    tiled_linear(tiling, x, weight, bias, out=out.flatten(0, 1), batch=batch)


def in_format_of(weight: Operand, x: Operand) -> Operand:
    """An input that the kernel before could not quantise, since none of its programs had a whole row."""
    return quantise(x) if isinstance(weight, Quantised) and isinstance(x, torch.Tensor) else x


def linear_reference(
    x: Operand, weight: Operand, bias: torch.Tensor | None = None, gated: bool = False, out: torch.Tensor | None = None
) -> torch.Tensor:
    if isinstance(x, Quantised) or isinstance(weight, Quantised):
        assert isinstance(x, Quantised) and isinstance(weight, Quantised)
        total = linear_reference(x.codes.float(), weight.codes.float()).mul_(x.scales).mul_(weight.scales.T)
        total = total if bias is None else total.add_(bias)
        result = total.to(x.dtype) if out is None else out.copy_(total)
    elif len(x) <= 64:  # on the CPU, BLAS streams its left operand but first repacks its right one
        flipped = weight @ x.T if bias is None else torch.addmm(bias[:, None], weight, x.T)
        result = flipped.T.contiguous() if out is None else out.copy_(flipped.T)
    else:
        result = torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
    return swiglu_reference(result) if gated else result


def compile_linear(most_rows: int, weight: Operand, bias: torch.Tensor | None = None, gated: bool = False) -> None:
    """Compile every kernel that `linear` may pick for this weight."""
    codes, _ = codes_and_scales(weight)
    chip, x = backend.chip(codes.device), some_input(weight)
    sizes = range(16, most_rows + 16, 16)
    for tiling in {choose_tiling(rows, len(weight), codes.element_size(), chip) for rows in sizes}:
        tiled_linear(tiling, x, weight, bias, gated)


def some_input(weight: Operand) -> Operand:
    """One row of zeros."""
    codes, _ = codes_and_scales(weight)
    return in_format_of(weight, codes.new_zeros(1, codes.shape[-1], dtype=weight.dtype))


@functools.lru_cache(maxsize=4096)
def choose_tiling(rows: int, columns: int, element_size: int, chip: Chip) -> Tiling:
    if element_size == 4:
        return FP32_TILING

    def waves(tiling: Tiling) -> int:
        return cdiv(cdiv(rows, tiling.rows) * cdiv(columns, tiling.columns), chip.multiprocessors)

    def cost(tiling: Tiling) -> float:
        """A tile takes as long as loading its operands or multiplying them, whichever is longer.

        `speed` is the measured ratio of the two rates. The widest tiles pay off only with many rows.
        """
        speed = 52 if tiling.columns < 256 else 53 if rows > 384 else 51
        return waves(tiling) * max(tiling.rows + tiling.columns, tiling.rows * tiling.columns / speed)

    if rows <= 32:
        best = next(
            (t for t in (_FEW_ROWS_FP8 if element_size == 1 else _FEW_ROWS) if t.rows < rows + 16 and waves(t) == 1),
            Tiling(16 if rows <= 16 else 32, 64, 128, 4, 3),
        )
    else:
        least = 64 if element_size == 1 else 16  # in FP8, a narrower tile has too few bytes in flight
        best = min((t for t in _MANY_ROWS if t.columns >= least and (t.columns < 256 or rows > 128)), key=cost)
        best = best if waves(best) == 1 else _MANY_ROWS[best]
    # The copy engine stores aligned rows only, and through a buffer that takes shared memory.
    if columns % 16 or chip.shared_memory < backend.H100.shared_memory:
        best = best._replace(persistent=False)
    return best.fitted(element_size, chip)


def tiled_linear(
    tiling: Tiling,
    x: Operand,
    weight: Operand,
    bias: torch.Tensor | None = None,
    gated: bool = False,
    out: torch.Tensor | None = None,
    batch: int = 1,
) -> torch.Tensor:
    dtype, (x, x_scales), (weight, weight_scales) = x.dtype, codes_and_scales(x), codes_and_scales(weight)
    (rows, depth), columns, meta = x.shape, weight.shape[0] // batch, tiling.constants(weight)
    out = x.new_empty(rows, columns >> gated, dtype=dtype) if out is None else out
    if not rows:  # a descriptor cannot be empty
        return out
    if out.element_size() == 4:  # from FP8 operands, whose stages leave no shared memory for storing so wide a tile
        tiling = tiling._replace(persistent=False)
    programs = cdiv(rows // batch, tiling.rows) * cdiv(columns, tiling.columns)
    operands: list[Any] = [x, weight, out]
    if meta["TMA"]:
        operands[0] = Tiles.of(x, tiling.rows, tiling.depth)
        operands[1] = Tiles.of(weight, tiling.columns, tiling.depth)
    if tiling.persistent:
        operands[2] = Tiles.of(out, tiling.rows, tiling.columns >> gated)
        programs = min(programs, max(backend.chip(x.device).multiprocessors // batch, 1))
    backend.launch(
        _linear,
        (programs, batch),
        *(*operands, x_scales, weight_scales, bias, rows // batch, columns, depth),
        **meta,
        PERSISTENT=tiling.persistent,
        RAGGED=not meta["TMA"] and depth % tiling.depth != 0,
        GATED=gated,
        BATCHED=batch > 1,
    )
    return out


@jit
def no_products(ROWS: tl.constexpr, COLUMNS: tl.constexpr, FLIPPED: tl.constexpr):
    return tl.zeros([COLUMNS, ROWS] if FLIPPED else [ROWS, COLUMNS], tl.float32)


@jit
def add_products(total, x, weight, FLIPPED: tl.constexpr):
    if FLIPPED:
        total = tl.dot(weight, x.T, total, input_precision="ieee")
    else:
        total = tl.dot(x, weight.T, total, input_precision="ieee")
    return total


@jit
def _corner(tile, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Tiles go down bands of eight, so that programs running together share their operands in L2."""
    band_size = 8 * tl.cdiv(columns, COLUMNS)
    band, within = tile // band_size, tile % band_size
    height = tl.minimum(tl.cdiv(rows, ROWS) - 8 * band, 8)
    top, left = (8 * band + within % height) * ROWS, within // height * COLUMNS
    # The copy engine is slow past an edge, so the last tile moves back and repeats some elements, to the same bits.
    return tl.minimum(top, tl.maximum(rows - ROWS, 0)), tl.minimum(left, tl.maximum(columns - COLUMNS, 0))


@jit
def _tile(
    tile, x, weight, out, x_scales, weight_scales, bias, rows, columns, depth, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr, FLIPPED: tl.constexpr, PERSISTENT: tl.constexpr,
    RAGGED: tl.constexpr, GATED: tl.constexpr, BATCHED: tl.constexpr,
):  # fmt: skip
    matrix = tl.program_id(1) if BATCHED else 0
    above, before = matrix * rows, matrix * columns  # the earlier matrices' rows, in `x` and in `weight`
    top, left = _corner(tile, rows, columns, ROWS, COLUMNS)
    row, column = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)
    total = no_products(ROWS, COLUMNS, FLIPPED)
    if TMA:
        for step in range(tl.cdiv(depth, DEPTH)):
            a = x.load([above + top, step * DEPTH])
            total = add_products(total, a, weight.load([before + left, step * DEPTH]), FLIPPED)
    else:
        inner = tl.arange(0, DEPTH)[None, :]
        x_at = x + (above + row).to(tl.int64) * depth + inner
        weight_at = weight + (before + column % columns)[:, None].to(tl.int64) * depth + inner
        for first in range(0, depth, DEPTH):
            inside = inner < (depth - first if RAGGED else DEPTH)
            a = tl.load(x_at + first, mask=(row < rows) & inside, other=0.0)
            total = add_products(total, a, tl.load(weight_at + first, mask=inside, other=0.0), FLIPPED)
    if FLIPPED:
        total = total.T
    if x_scales is not None:
        total *= tl.load(x_scales + above + row, mask=row < rows)
        total *= load_hot(weight_scales + before + column, mask=column < columns)[None, :]
    if bias is not None:
        total += load_hot(bias + column, mask=column < columns).to(tl.float32)[None, :]

    result = total.to(out.dtype if PERSISTENT else out.dtype.element_ty)
    if GATED:
        result, left, columns = swiglu(result), left // 2, columns // 2
    if PERSISTENT:
        out.store([above + top, left], result)
    else:
        target = left + tl.arange(0, result.shape[1])[None, :]
        tl.store(out + (above + row).to(tl.int64) * columns + target, result, mask=(row < rows) & (target < columns))


@jit(do_not_specialize=["rows"])
def _linear(
    x, weight, out, x_scales, weight_scales, bias, rows, columns, depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, TMA: tl.constexpr, FLIPPED: tl.constexpr, PERSISTENT: tl.constexpr, RAGGED: tl.constexpr,
    GATED: tl.constexpr, BATCHED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    first = tl.program_id(0)
    if PERSISTENT:
        for tile in tl.range(first, tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS), tl.num_programs(0), flatten=True):
            _tile(
                tile, x, weight, out, x_scales, weight_scales, bias, rows, columns, depth,
                ROWS, COLUMNS, DEPTH, TMA, FLIPPED, True, RAGGED, GATED, BATCHED,
            )  # fmt: skip
    else:
        _tile(
            first, x, weight, out, x_scales, weight_scales, bias, rows, columns, depth,
            ROWS, COLUMNS, DEPTH, TMA, FLIPPED, False, RAGGED, GATED, BATCHED,
        )  # fmt: skip
