"""The sum of the tensor-parallel ranks' results, in an order that nothing can change."""

import torch

from . import backend
from .backend import cdiv, jit, pdl_wait, tl

UNIT = 8
_BLOCK = 1024


def ordered_sum(parts: torch.Tensor) -> torch.Tensor:
    """Add `parts[0]`, `parts[1]` and so on in fp32, and round once.

    `parts` is contiguous, and on a GPU the size of each is a multiple of `UNIT`.
    """
    if not backend.use_triton(parts):
        return ordered_sum_reference(parts)
    out = torch.empty_like(parts[0])
    sizes = {"UNIT": UNIT, "PARTS": len(parts), "BLOCK": _BLOCK}
    with torch.cuda.device_of(parts):  # a group's first collective runs in a thread of its own
        backend.launch(_ordered_sum, (cdiv(out.numel(), _BLOCK),), parts, out, out.numel() // UNIT, **sizes)
    return out


def ordered_sum_reference(parts: torch.Tensor) -> torch.Tensor:
    return sum(parts[1:], parts[0].float()).to(parts.dtype)


@jit(do_not_specialize=["units"])
def _ordered_sum(parts, out, units, UNIT: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    at, count = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), units.to(tl.int64) * UNIT
    total = tl.load(parts + at, at < count).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(parts + part * count + at, at < count).to(tl.float32)
    tl.store(out + at, total, mask=at < count)
