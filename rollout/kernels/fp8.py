"""Rounds rows to FP8 (E4M3), each with a scale that follows from that row alone.

An activation's scale puts its largest value at the top of the range. A weight's is a power of two, and values too small
for a normal code become zero. So a weight's rounding does not depend on the scale, and parts of a row can be quantised
one by one and joined later, to the same bits.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import ConfigError
from . import backend
from .backend import jit, pdl_wait, power_of_two, tl

FP8 = torch.float8_e4m3fn
_LARGEST, _SMALLEST_NORMAL = tl.constexpr(448.0), tl.constexpr(2.0**-6)
_LEAST_SCALE = tl.constexpr(2.0**-60)
"""That of a row of zeros."""


@dataclass(frozen=True, slots=True)
class Quantised:
    """Stands for `codes * scales`."""

    codes: torch.Tensor
    scales: torch.Tensor
    """fp32, with a last dimension of 1."""
    dtype: torch.dtype
    """What it was rounded from."""

    @classmethod
    def empty_like(cls, x: torch.Tensor) -> "Quantised":
        return cls(x.new_empty(x.shape, dtype=FP8), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32), x.dtype)

    def __len__(self) -> int:
        return self.codes.shape[0]

    def __getitem__(self, rows: Any) -> "Quantised":
        """The index must leave the last dimension alone."""
        return Quantised(self.codes[rows], self.scales[rows], self.dtype)

    def widened(self) -> torch.Tensor:
        return self.codes.float() * self.scales


Operand = torch.Tensor | Quantised


def require_fp8(device: torch.device, option: str) -> None:
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        raise ConfigError(
            f"{option}='fp8' needs a GPU of compute capability 8.9 or higher, such as an L40S or an H100, but "
            f"{device} is a {torch.cuda.get_device_name(device)}, of {capability[0]}.{capability[1]}"
        )


def codes_and_scales(x: Operand) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (x.codes, x.scales) if isinstance(x, Quantised) else (x, None)


def quantise(x: torch.Tensor) -> Quantised:
    """For a matrix of activations."""
    if not backend.use_triton(x):
        return quantise_reference(x)
    return _launch(x, Quantised.empty_like(x), is_weight=False)


def quantise_reference(x: torch.Tensor, short_scales: bool = False) -> Quantised:
    """`short_scales` are cut down to what bf16 holds."""
    wide = x.float()
    scales = (wide.abs().amax(dim=-1, keepdim=True) * (1 / _LARGEST.value)).clamp_(min=_LEAST_SCALE.value)
    scales = (scales.view(torch.int32) & -0x10000).view(torch.float32) if short_scales else scales
    return Quantised((wide * scales.reciprocal()).to(FP8), scales, x.dtype)


def quantise_weight(weight: torch.Tensor, out: Quantised | None = None) -> Quantised:
    """For a matrix or a stack of them. A row that is not finite gets a scale that is not."""
    out = Quantised.empty_like(weight) if out is None else out
    if not backend.use_triton(weight):
        return quantise_weight_reference(weight, out)
    return _launch(weight, out, is_weight=True)


def quantise_both(x: torch.Tensor, weight: torch.Tensor) -> tuple[Quantised, Quantised]:
    """A matmul's two contiguous matrices in one launch, for a caller that waits for the host."""
    if not backend.use_triton(x):
        return quantise(x), quantise_weight(weight)
    (rows, width), columns = x.shape, weight.shape[0]
    codes, scales = x.new_empty(columns + rows, width, dtype=FP8), x.new_empty(columns + rows, 1, dtype=torch.float32)
    backend.launch(_quantise_both, (columns + rows,), x, weight, codes, scales, columns, **_sizes(width))
    of_weight, of_x = zip(
        codes.split_with_sizes((columns, rows)), scales.split_with_sizes((columns, rows)), strict=True
    )
    return Quantised(*of_x, x.dtype), Quantised(*of_weight, weight.dtype)


def quantise_weight_reference(weight: torch.Tensor, out: Quantised) -> Quantised:
    def shortened(x: torch.Tensor) -> torch.Tensor:
        bits = x.view(torch.int32)
        return (bits >> 20).bitwise_and_(1).add_(bits).add_(0x7FFFF).bitwise_and_(-0x100000)

    wide = weight.float()
    top = wide.abs().amax(dim=-1, keepdim=True)
    power = ((shortened(top) + 0x100000) & 0x7F800000).view(torch.float32)
    out.scales.copy_((power * 2.0**-8).clamp_(min=_LEAST_SCALE.value).where(top.isfinite(), top))
    codes = shortened(wide).view(torch.float32).div_(out.scales)
    out.codes.copy_(codes.masked_fill_(codes.abs() < _SMALLEST_NORMAL.value, 0))
    return out


def _launch(x: torch.Tensor, out: Quantised, is_weight: bool) -> Quantised:
    x = x if x.stride(-1) == 1 else x.contiguous()
    (rows, width), matrices = x.shape[-2:], len(x) if x.ndim == 3 else 1
    strides = [stride for each in (x, out.codes, out.scales) for stride in (0, *each.stride())[-3:-1]]
    backend.launch(_quantise, (rows, matrices), x, out.codes, out.scales, *strides, WEIGHT=is_weight, **_sizes(width))
    return out


@functools.cache
def _sizes(width: int) -> dict[str, int]:
    block = power_of_two(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 1024, 1), 16)}


@jit
def scale_for(top):
    """For activations whose largest magnitude is `top`."""
    return tl.maximum(top * (1 / _LARGEST), _LEAST_SCALE)


@jit
def to_codes(x, scale):
    return (x * tl.div_rn(1.0, scale)).to(tl.float8e4nv)


@jit
def store_quantised(codes, scale_at, row, inside):
    """`row` is in fp32, and zero where it is not `inside`."""
    scale = scale_for(tl.max(tl.abs(row)))
    tl.store(scale_at, scale)
    tl.store(codes, to_codes(row, scale), mask=inside)


@jit
def _shortened(bits):
    """Those of an fp32 number, rounded to the four significant bits of a code."""
    return (bits + 0x7FFFF + ((bits >> 20) & 1)) & -0x100000


@jit
def _quantise_row(x, codes, scale_at, WEIGHT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    wide = tl.load(x + columns, mask=inside, other=0.0).to(tl.float32)
    if WEIGHT:
        bits = wide.to(tl.int32, bitcast=True)
        top = tl.max(bits & 0x7FFFFFFF)  # as integers, since a maximum of floats passes over NaN
        power = ((_shortened(top) + 0x100000) & 0x7F800000).to(tl.float32, bitcast=True)
        scale = tl.where(top < 0x7F800000, tl.maximum(power * 2.0**-8, _LEAST_SCALE), top.to(tl.float32, bitcast=True))
        scaled = _shortened(bits).to(tl.float32, bitcast=True) * tl.div_rn(1.0, scale)
        normal = tl.where(tl.abs(scaled) < _SMALLEST_NORMAL, 0.0, scaled)
        tl.store(scale_at, scale)
        tl.store(codes + columns, normal.to(tl.float8e4nv), mask=inside)
    else:
        store_quantised(codes + columns, scale_at, wide, inside)


@jit
def _quantise(
    x, codes, scales, x_matrix, x_row, codes_matrix, codes_row, scales_matrix, scales_row,
    WEIGHT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row, matrix = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    x += matrix * x_matrix + row * x_row
    codes += matrix * codes_matrix + row * codes_row
    _quantise_row(x, codes, scales + matrix * scales_matrix + row * scales_row, WEIGHT, WIDTH, BLOCK)


@jit
def _quantise_both(x, weight, codes, scales, columns, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    if row < columns:
        _quantise_row(weight + row * WIDTH, codes + row * WIDTH, scales + row, True, WIDTH, BLOCK)
    else:
        _quantise_row(x + (row - columns) * WIDTH, codes + row * WIDTH, scales + row, False, WIDTH, BLOCK)
