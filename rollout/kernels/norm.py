"""RMS norms, fused with the residual sum before them or the gate after them."""

import torch

from . import backend
from .activation import activate, gated_reference
from .backend import cdiv, jit, load_hot, pdl_wait, power_of_two, tl
from .fp8 import Quantised, quantise_reference, store_quantised


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, add: torch.Tensor | None = None, offset: float = 0.0
) -> torch.Tensor:
    """Normalise the rows of `x`, and scale them by `offset + weight`. `add` is first added to `x` in place."""
    if not backend.use_triton(x):
        return rms_norm_reference(x, weight, eps, add, offset)
    return _launch_rms_norm(x, weight, eps, add, offset, None, None)


def quantised_rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, add: torch.Tensor | None = None, offset: float = 0.0
) -> tuple[torch.Tensor, Quantised]:
    """The same, with its result in FP8 too. The kernel may add the squares in another order than `rms_norm`'s does."""
    if not backend.use_triton(x):
        return (out := rms_norm_reference(x, weight, eps, add, offset)), quantise_reference(out)
    quantised = Quantised.empty_like(x)
    return _launch_rms_norm(x, weight, eps, add, offset, quantised.codes, quantised.scales), quantised


def _launch_rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    add: torch.Tensor | None,
    offset: float,
    *fp8: torch.Tensor | None,
) -> torch.Tensor:
    width, out = x.shape[-1], torch.empty_like(x)
    block, grid = power_of_two(width), (x.numel() // width,)
    meta = {"OFFSET": offset, "WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}
    backend.launch(_rms_norm, grid, x, add, weight, out, *fp8, eps, **meta)
    return out


def rms_norm_reference(
    x: torch.Tensor, weight: torch.Tensor, eps: float, add: torch.Tensor | None = None, offset: float = 0.0
) -> torch.Tensor:
    if add is not None:
        x += add
    return normalised(x.float(), weight.float() + offset, eps).to(x.dtype)


def gated_norm(x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Normalise each head, and multiply it by `silu(gate)`.

    `x` is `[rows, heads, width]` in fp32, and its heads may be padded with zeros. `gate` and the result have no
    padding, and are `[rows, heads * len(weight)]`. The rows of `gate` need not be adjacent.
    """
    if not backend.use_triton(x):
        return gated_norm_reference(x, gate, weight, eps)
    (rows, heads, width), out = x.shape, gate.new_empty(gate.shape)
    at_once = max(1024 // width, 1)
    sizes = {"STRIDE": gate.stride(0), "HEADS": heads, "DIM": len(weight), "WIDTH": width, "AT_ONCE": at_once}
    backend.launch(_gated_norm, (rows, cdiv(heads, at_once)), x, gate, weight, out, eps, **sizes)
    return out


def gated_norm_reference(x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return gated_reference(gate, normalised(x[..., : len(weight)].float(), weight, eps).flatten(1))


def normalised(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


@jit
def _rms_norm(
    x, add, weight, out, codes, scales, eps,
    OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = load_hot(weight + columns, mask=inside).to(tl.float32)
    if OFFSET != 0:
        scale += OFFSET
    row = tl.load(x + at, mask=inside, other=0.0)
    if add is not None:
        row = (row.to(tl.float32) + tl.load(add + at, mask=inside, other=0.0).to(tl.float32)).to(row.dtype)
        tl.store(x + at, row, mask=inside)
    wide = row.to(tl.float32)
    normed = (wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * scale).to(row.dtype)
    tl.store(out + at, normed, mask=inside)
    if codes is not None:
        store_quantised(codes + at, scales + tl.program_id(0), tl.where(inside, normed.to(tl.float32), 0.0), inside)


@jit
def _gated_norm(
    x, gate, weight, out, eps, STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    head = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    inside = (head < HEADS) & (dims < DIM)
    wide = tl.load(x + (row * HEADS + head) * WIDTH + dims, mask=inside, other=0.0).to(tl.float32)
    opening = tl.load(gate + row * STRIDE + head * DIM + dims, mask=inside, other=0.0).to(tl.float32)
    scale = load_hot(weight + dims, mask=dims < DIM, other=0.0).to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, axis=1) / DIM + eps)[:, None] * scale
    tl.store(out + (row * HEADS + head) * DIM + dims, activate(opening, normed), mask=inside)
