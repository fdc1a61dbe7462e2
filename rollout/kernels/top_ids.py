"""The ids of the largest logits, from one pass over them. `torch.topk` makes several, and orders ties as it likes."""

import math

import torch

from .backend import power_of_two

_KEYS_AT_ONCE = 1 << 21
"""Bounds the temporaries, which the memory budget does not count."""


def top_ids(logits: torch.Tensor, k: int) -> torch.Tensor:
    """`[rows, k]` in int32, the largest first. Of equal logits the lower id comes first, whatever the other rows."""
    # At about this width, there are as many blocks as there are logits in k of them.
    width = power_of_two(math.isqrt(logits.shape[1] // k))
    parts = logits.split(max(_KEYS_AT_ONCE // (k * width), 1))
    return torch.cat([_from_best_blocks(part, k, width) for part in parts]).int()


def _from_best_blocks(logits: torch.Tensor, k: int, width: int) -> torch.Tensor:
    """The k largest lie in the k blocks with the largest maxima, or after the last whole block."""
    rows, vocab = logits.shape
    blocks, ids = vocab // width, torch.arange(vocab, device=logits.device)
    maxima = logits[:, : blocks * width].unflatten(1, (blocks, width)).amax(dim=2)
    best = _largest(maxima, ids[:blocks], min(k, blocks))
    candidates = (best[:, :, None] * width + ids[:width]).flatten(1)
    if vocab % width:
        candidates = torch.cat([candidates, ids[blocks * width :].expand(rows, -1)], dim=1)
    return candidates.gather(1, _largest(logits.gather(1, candidates), candidates, k))


def _largest(values: torch.Tensor, ids: torch.Tensor, k: int) -> torch.Tensor:
    """Their columns. Each value and its id become one integer that sorts as they do, so that no two are equal."""
    bits = (values.float() + 0.0).view(torch.int32)  # the sum turns -0.0 into 0.0
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ((ordered.long() << 32) - ids).topk(k).indices
