"""The gated activation of the MLP."""

from __future__ import annotations

import torch
from torch.nn import functional

from . import backend
from .backend import cdiv, jit, tl


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`, for rows that hold the gate and then the up projection."""
    if not backend.use_triton(gate_up):
        return swiglu_reference(gate_up)
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    backend.launch(_swiglu, (rows, cdiv(width, 1024)), gate_up, out, width, BLOCK=1024)
    return out


def swiglu_reference(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (functional.silu(gate) * up).to(gate_up.dtype)


@jit
def _swiglu(gate_up, out, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(gate_up + 2 * row * width + columns, mask=inside).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * width + columns, mask=inside).to(tl.float32)
    tl.store(out + row * width + columns, gate / (1.0 + tl.exp(-gate)) * up, mask=inside)
