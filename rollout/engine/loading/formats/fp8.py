"""Widens FP8 checkpoints of the kind that DeepSeek and Qwen publish.

`NAME` is a matrix, or a stack of experts, in E4M3. `NAME_scale_inv` has the factor for each of its blocks, whose size
the config gives. Blocks at the edges may be smaller. With no size, one factor serves the whole matrix.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ....common.failures import BadWeightError
from ....kernels.backend import cdiv
from ....weights.quantisation import FP8_SCALES
from .entries import Entry, reading

_ACTIVATION_SCALE = re.compile(r"[._](activation|input)_scale$")


def widened(
    stored: Iterable[Entry], settings: Mapping[str, Any] | None, device: torch.device, dtype: torch.dtype
) -> Iterator[Entry]:
    """The same entries without the scales, and one for each expert of a stack. Those are read onto `device`.

    `settings` is the checkpoint's `quantization_config`, if that is of this kind.
    """
    if settings is None:
        for entry in stored:
            if entry.name.endswith(FP8_SCALES):
                raise BadWeightError(
                    f"{entry.path} is quantised with FP8 (it holds {entry.name}), but no config.json beside it has "
                    "the quantization_config that says how"
                )
            yield entry
        return
    block, by_name = _block_size(settings), {entry.name: entry for entry in stored}
    for name, entry in by_name.items():
        if name.endswith(FP8_SCALES):
            if name.removesuffix(FP8_SCALES) not in by_name:
                raise BadWeightError(f"{entry.path} holds {name}, but the checkpoint has no weight for it")
        elif scales := by_name.get(name + FP8_SCALES):
            yield from _matrices(entry, scales, block, device, dtype)
        elif not _ACTIVATION_SCALE.search(name):
            yield entry


def _block_size(settings: Mapping[str, Any]) -> list[int] | None:
    size = settings.get("weight_block_size")
    if size is not None and not (
        isinstance(size, list) and len(size) == 2 and all(type(n) is int and n > 0 for n in size)
    ):
        raise BadWeightError(f"weight_block_size must be two positive integers, but config.json has {size!r:.100}")
    return size


def _matrices(
    weight: Entry, scales: Entry, block: list[int] | None, device: torch.device, dtype: torch.dtype
) -> Iterator[Entry]:
    with reading(weight.path):
        codes, factors = weight.tensor(), scales.tensor()
        if codes.dtype != torch.float8_e4m3fn or codes.ndim not in (2, 3) or not factors.is_floating_point():
            found = f"{codes.dtype} {tuple(codes.shape)} and {factors.dtype}"
            raise BadWeightError(f"{weight.name} and its scales are {found}, which is not FP8")
        *experts, rows, columns = codes.shape
        height, width = map(min, block or (rows, columns), (rows, columns))
        grid = (*experts, cdiv(rows, height), cdiv(columns, width))
        if factors.shape != grid and not (block is None and factors.numel() == len(codes) ** len(experts)):
            raise BadWeightError(f"{scales.name} has shape {tuple(factors.shape)}, but the blocks make {grid}")

    def widen(part: slice) -> torch.Tensor:
        """The product is rounded once."""
        across = factors.reshape(grid)[part].to(device).float().repeat_interleave(width, dim=-1)[..., :columns]
        values = codes[part].to(device).float()
        return values.mul_(across.repeat_interleave(height, dim=-2)[..., :rows, :]).to(dtype)

    if not experts:
        yield weight._replace(read=partial(widen, slice(None)))
    for expert in range(*experts or [0]):
        yield Entry(weight.path, weight.name, partial(widen, slice(expert, expert + 1)), (expert, 0, 0))
