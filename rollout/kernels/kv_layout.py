"""How keys and values lie in pages."""

from typing import NamedTuple

import torch

PAGE = 16
"""Tokens in a page: the unit of allocation and of the prefix cache."""

SCALE_DTYPE = torch.bfloat16


class KVSpec(NamedTuple):
    """The sizes of an attention layer."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    """How many keys a token sees, its own included."""


class LayerCache(NamedTuple):
    """One layer's keys and values, each `[pages, kv_heads, tokens, head_dim]`. The engine's hold `PAGE` tokens.

    Pages may lie apart, by a multiple of `head_dim`.
    """

    keys: torch.Tensor
    values: torch.Tensor
    key_scales: torch.Tensor | None = None
    value_scales: torch.Tensor | None = None
    """If the others are in FP8: `[pages, kv_heads, tokens]`, in `SCALE_DTYPE`."""

    def geometry(self) -> dict[str, int]:
        scale_stride = 0 if self.key_scales is None else self.key_scales.stride(0)
        return {"PAGE": self.keys.shape[2], "PAGE_STRIDE": self.keys.stride(0), "SCALE_STRIDE": scale_stride}
