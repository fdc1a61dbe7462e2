"""Quantises a weight in place as its slices arrive, to the same bits however it was cut."""

import torch

from ..kernels.fp8 import Quantised, quantise_weight
from .regions import Region

_BLOCK_ELEMENTS = 1 << 24


class Quantiser:
    """A slice of whole rows is final at once. Any other has scales of its own, until `finish` joins its rows."""

    def __init__(self, target: Quantised) -> None:
        self._target, self._whole = target, Region.whole(target.codes.shape)
        self._unjoined: list[tuple[Region, Quantised]] = []

    def write(self, region: Region, tensor: torch.Tensor) -> None:
        target, index = self._target, region.within(self._whole)
        tensor = tensor.to(target.codes.device, target.dtype)
        if region.shape[-1] == self._whole.shape[-1] and not self._unjoined:
            quantise_weight(tensor, target[index[:-1]])
        else:
            part = Quantised(target.codes[index], torch.empty_like(target.scales[index[:-1]]), target.dtype)
            self._unjoined.append((region, quantise_weight(tensor, part)))

    def finish(self) -> None:
        """Later slices win over earlier ones, and what no slice has touched keeps its value."""
        height, step = len(self._target), max(_BLOCK_ELEMENTS // self._whole.rows(0, 1).size, 1)
        for first in range(0, height if self._unjoined else 0, step):
            block, target = self._whole.rows(first, min(step, height - first)), self._target[first : first + step]
            values = target.widened()
            for region, part in self._unjoined:
                if (both := region.overlap(block)).size:
                    values[both.within(block)] = part[both.within(region)[0]].widened()
            quantise_weight(values, target)
        self._unjoined = []
