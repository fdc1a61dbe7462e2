"""The gated activation of the MLP. On a GPU it is the last stage of the matrix product before it."""

from __future__ import annotations

import torch
from torch.nn import functional

from .backend import jit, tl


def swiglu_reference(gate_up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`, for rows in which gate and up columns alternate."""
    return (functional.silu(gate_up[:, 0::2].float()) * gate_up[:, 1::2]).to(gate_up.dtype)


@jit
def swiglu(gate_up):
    gate, up = tl.split(tl.reshape(gate_up.to(tl.float32), [gate_up.shape[0], gate_up.shape[1] // 2, 2]))
    return (gate / (1.0 + tl.exp(-gate)) * up).to(gate_up.dtype)
