"""Gates: the MLP's, which the engine runs as the last stage of the matmul before it, and attention's."""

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


def sigmoid_gated(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """`x * sigmoid(gate)`. Both are `[rows, heads, head_dim]`, and the heads of `gate` need not be adjacent."""
    if not backend.use_triton(x):
        return sigmoid_gated_reference(x, gate)
    (rows, heads, dim), out = x.shape, torch.empty_like(x)
    sizes = {"ROW_STRIDE": gate.stride(0), "HEAD_STRIDE": gate.stride(1), "WIDTH": heads * dim, "DIM": dim}
    backend.launch(_sigmoid_gated, (rows, cdiv(heads * dim, 1024)), x, gate, out, **sizes, BLOCK=1024)
    return out


def sigmoid_gated_reference(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return (x * gate.float().sigmoid()).to(x.dtype)


@jit
def activate(gate, up):
    return gate / (1.0 + tl.exp(-gate)) * up


@jit
def swiglu(gate_up):
    gate, up = tl.split(tl.reshape(gate_up.to(tl.float32), [gate_up.shape[0], gate_up.shape[1] // 2, 2]))
    return activate(gate, up).to(gate_up.dtype)


@jit
def _gated(gate, up, out, count, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    result = activate(tl.load(gate + at, inside).to(tl.float32), tl.load(up + at, inside).to(tl.float32))
    tl.store(out + at, result, mask=inside)


@jit
def _sigmoid_gated(
    x, gate, out, ROW_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    opening = tl.load(gate + row * ROW_STRIDE + columns // DIM * HEAD_STRIDE + columns % DIM, inside).to(tl.float32)
    result = tl.load(x + row * WIDTH + columns, inside).to(tl.float32) / (1.0 + tl.exp(-opening))
    tl.store(out + row * WIDTH + columns, result, mask=inside)
