"""The gated activation of the MLP. The engine runs it as the last stage of the matmul before it."""

import torch
from torch.nn import functional

from . import backend
from .backend import cdiv, jit, pdl_wait, tl

_BLOCK = 2048


def gated(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`, for two contiguous tensors."""
    if not backend.use_triton(gate):
        return gated_reference(gate, up)
    out = torch.empty_like(gate)
    backend.launch(_gated, (cdiv(out.numel(), _BLOCK),), gate, up, out, out.numel(), BLOCK=_BLOCK, num_warps=8)
    return out


def gated_reference(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return (functional.silu(gate.float()) * up).to(gate.dtype)


def swiglu_reference(gate_up: torch.Tensor) -> torch.Tensor:
    """The same, for rows in which gate and up columns alternate."""
    return gated_reference(gate_up[:, 0::2], gate_up[:, 1::2])


@jit
def _activate(gate, up):
    return gate / (1.0 + tl.exp(-gate)) * up


@jit
def swiglu(gate_up):
    gate, up = tl.split(tl.reshape(gate_up.to(tl.float32), [gate_up.shape[0], gate_up.shape[1] // 2, 2]))
    return _activate(gate, up).to(gate_up.dtype)


@jit
def _gated(gate, up, out, count, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    result = _activate(tl.load(gate + at, inside).to(tl.float32), tl.load(up + at, inside).to(tl.float32))
    tl.store(out + at, result, mask=inside)
