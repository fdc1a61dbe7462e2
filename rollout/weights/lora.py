"""Merges LoRA into weights, for saved adapters and for a trainer's live ones."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..kernels.low_rank import add_product
from .regions import Region


class Delta(NamedTuple):
    """`scale * left @ right` is added to a region of a weight. Fused experts give all three a leading dimension."""

    region: Region
    scale: float
    left: torch.Tensor
    right: torch.Tensor


def factors(a: torch.Tensor, b: torch.Tensor, shape: tuple[int, ...], transposed: bool) -> list[torch.Tensor]:
    """`left` and `right` from PEFT's factors, for a weight of `shape`. A `transposed` one is stored as (in, out)."""
    if len(shape) == 3:  # all experts' factors are packed into the two matrices, each in another order
        a, b = a.unflatten(0, (shape[0], -1)), b.unflatten(1, (-1, shape[0])).permute(2, 0, 1)
    return [a.mT, b.mT] if transposed else [b, a]


def merge_into(tensor: torch.Tensor, region: Region, deltas: Iterable[Delta]) -> None:
    """`tensor` holds `region` of a weight. If it is in fp32, the only rounding is the one to the engine's dtype.

    In half precision, the factors and each sum are rounded as an aligned model's forward pass rounds them.
    """
    for delta in deltas:
        both = delta.region.overlap(region)
        *experts, rows, columns = both.within(delta.region)
        left, right = delta.left[*experts, rows, :], delta.right[*experts, :, columns]
        part = tensor[both.within(region)]
        if part.dtype == torch.float32:
            (part.baddbmm_ if experts else part.addmm_)(left.to(part), right.to(part), alpha=delta.scale)
        else:
            part.copy_(add_product(part, left.to(part), right.to(part), delta.scale))


def scaled_factors(deltas: Iterable[Delta]) -> list[torch.Tensor]:
    """Two weights are adapted alike if these are equal."""
    return [factor for delta in deltas for factor in (delta.scale * delta.left.float(), delta.right)]
