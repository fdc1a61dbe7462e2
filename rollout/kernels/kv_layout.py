"""How keys and values lie in pages."""

from typing import NamedTuple

import torch

PAGE = 16
"""Tokens in a page: the unit of allocation and of the prefix cache."""


class LayerCache(NamedTuple):
    """One layer's keys and values, each `[pages, kv_heads, tokens, head_dim]`. The engine's hold `PAGE` tokens."""

    keys: torch.Tensor
    values: torch.Tensor
