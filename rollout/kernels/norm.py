"""RMS norm, fused with the residual sum that precedes it."""

import torch

from . import backend
from .backend import jit, load_hot, pdl_wait, power_of_two, tl


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, add: torch.Tensor | None = None) -> torch.Tensor:
    """Normalise the rows of `x`. If `add` is given, it is first added to `x` in place."""
    if not backend.use_triton(x):
        return rms_norm_reference(x, weight, eps, add)
    width = x.shape[-1]
    out = torch.empty_like(x)
    block, grid = power_of_two(width), (x.numel() // width,)
    warps = min(max(block // 512, 1), 16)
    backend.launch(_rms_norm, grid, x, add, weight, out, eps, WIDTH=width, BLOCK=block, num_warps=warps)
    return out


def rms_norm_reference(
    x: torch.Tensor, weight: torch.Tensor, eps: float, add: torch.Tensor | None = None
) -> torch.Tensor:
    if add is not None:
        x += add
    return normalised(x.float(), weight, eps).to(x.dtype)


def normalised(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


@jit
def _rms_norm(x, add, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = load_hot(weight + columns, mask=inside).to(tl.float32)
    row = tl.load(x + at, mask=inside, other=0.0)
    if add is not None:
        row = (row.to(tl.float32) + tl.load(add + at, mask=inside, other=0.0).to(tl.float32)).to(row.dtype)
        tl.store(x + at, row, mask=inside)
    wide = row.to(tl.float32)
    tl.store(out + at, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * scale, mask=inside)
