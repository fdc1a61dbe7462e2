"""Widens gpt-oss's experts from MXFP4 to bf16, which holds each of their values exactly.

A stack of experts is stored as two tensors of bytes. `NAME_blocks` is `[experts, outputs, inputs / 32, 16]`, with two
E2M1 values in each byte, the low half first. `NAME_scales` has a power of two for each block of 32 values.
"""

import re
from collections.abc import Iterable, Iterator
from functools import partial

import torch

from ....common.failures import BadWeightError
from .entries import Entry, reading

_PART = re.compile(r"(.+\.experts\.\w+_proj)_(blocks|scales)")
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BLOCK_BYTES, _EXPONENT_BIAS = 16, 127


def widened(stored: Iterable[Entry], device: torch.device) -> Iterator[Entry]:
    """The same entries, but one for each expert in place of each stack's two. Those are read onto `device`."""
    waiting: dict[str, dict[str, Entry]] = {}  # the two may be in different files
    for entry in stored:
        if not (match := _PART.fullmatch(entry.name)):
            yield entry
            continue
        parts = waiting.setdefault(match[1], {})
        parts[match[2]] = entry
        if len(parts) == 2:
            yield from _experts(match[1], device, **waiting.pop(match[1]))
    for name, parts in waiting.items():
        ((kind, entry),) = parts.items()
        lacking = "scales" if kind == "blocks" else "blocks"
        raise BadWeightError(f"{entry.path} holds {entry.name}, but the checkpoint has no {name}_{lacking}")


def _experts(name: str, device: torch.device, blocks: Entry, scales: Entry) -> Iterator[Entry]:
    with reading(blocks.path):
        codes, exponents = blocks.tensor(), scales.tensor()
        fitting = codes.ndim == 4 and codes.shape == (*exponents.shape, _BLOCK_BYTES)
        if not fitting or {codes.dtype, exponents.dtype} != {torch.uint8}:
            found = " and ".join(f"{x.dtype} {tuple(x.shape)}" for x in (codes, exponents))
            raise BadWeightError(f"the blocks and scales of {name} are {found}, which is not MXFP4")
    values = [sign * magnitude for sign in (1, -1) for magnitude in _MAGNITUDES]
    table = partial(torch.tensor, dtype=torch.bfloat16, device=device)
    pairs = table([(low, high) for high in values for low in values]).view(torch.int32).flatten()
    powers = table([2.0 ** (exponent - _EXPONENT_BIAS) for exponent in range(255)] + [torch.nan])

    def widen(expert: int) -> torch.Tensor:
        """As `[1, inputs, outputs]`, which is how the model holds it."""
        unscaled = pairs[codes[expert].to(device).int()].view(torch.bfloat16)
        return unscaled.mul_(powers[exponents[expert].to(device).int()][..., None]).flatten(1).T[None]

    return (Entry(blocks.path, name, partial(widen, expert), (expert, 0, 0)) for expert in range(len(codes)))
