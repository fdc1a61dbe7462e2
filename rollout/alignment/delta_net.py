"""The engine's Gated DeltaNet, from the convolution to the gated norm, as one differentiable op."""

from functools import partial
from typing import Any

import torch
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional

from ..kernels import backend
from ..kernels.convolution import convolve, padded_heads
from ..kernels.convolution_backward import convolve_backward
from ..kernels.delta_backward import CHUNK, delta_rule_backward
from ..kernels.delta_blocks import EPS, Gates
from ..kernels.delta_rule import block_reference, delta_rule
from ..kernels.norm import gated_norm
from ..kernels.state_layout import StateCache, StateRows, StateSpec
from .ops import activation_gradients, gradients, laid_out, launch, norm_gradients
from .packing import Packing


class DeltaNet(Function):
    """From the projections `x`, `z` and `b` with `a`, the two weights of the decay, the taps, and the norm's weight."""

    @staticmethod
    def forward(ctx: Any, packing: Packing, spec: StateSpec, eps: float, *inputs: torch.Tensor) -> torch.Tensor:
        x, z, *gates, taps, norm = map(laid_out, inputs)
        # No sequence starts from a state, so all may end in the same one.
        cache = StateCache(spec, x.new_empty(1, 1, StateRows.of(spec, x.dtype).end, spec.width), first_row=0)
        qkv = x.new_empty(len(x), spec.heads, spec.width)
        mixed = x.new_empty(len(x), spec.value_heads, spec.width, dtype=torch.float32)
        launch(convolve, x, taps, cache, *packing.segments, out=qkv)
        launch(delta_rule, qkv, Gates(*gates), cache, *packing.segments, out=mixed)
        ctx.packing, ctx.spec, ctx.eps = packing, spec, eps
        ctx.save_for_backward(*inputs, qkv, mixed[..., : spec.value_dim].to(x.dtype))
        return launch(gated_norm, mixed, z, norm, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        (x, z, *gates, taps, norm, qkv, mixed), spec = ctx.saved_tensors, ctx.spec
        for_z, for_normed = activation_gradients(
            z, functional.rms_norm(mixed, norm.shape, norm, ctx.eps).flatten(1), grad
        )
        for_mixed, for_norm = norm_gradients((mixed, norm), ctx.eps, (True, True), for_normed.view_as(mixed))
        del for_normed
        for_mixed = (
            functional.pad(for_mixed, (0, spec.width - spec.value_dim)) if spec.value_dim < spec.width else for_mixed
        )
        # Exact fp32 has no tensor cores to feed, and the kernels' tiles would not fit without them.
        if backend.use_triton(x) and not (x.is_cuda and x.element_size() == 4):
            for_qkv, for_gates = _rule_gradients(ctx.packing, spec, qkv, Gates(*map(laid_out, gates)), for_mixed)
            for_x, for_taps = launch(convolve_backward, for_qkv, x, taps, ctx.packing.batch.positions)
        else:
            reference = partial(_reference, ctx.packing.lengths, spec)
            for_x, for_taps, *for_gates = gradients(reference, (x, taps, *gates), [True] * 5, for_mixed)
        return None, None, None, for_x, for_z, *for_gates, for_taps, for_norm


def _rule_gradients(
    packing: Packing, spec: StateSpec, qkv: torch.Tensor, gates: Gates, grad: torch.Tensor
) -> tuple[torch.Tensor, list[Any]]:
    """For the convolution's result, without padding, and for the fields of `gates`."""
    found = launch(delta_rule_backward, grad, qkv, gates, spec, packing.chunks)
    # Scaling to length 1 is an RMS norm whose weight is one over the root of the size.
    ones, parts = qkv.new_ones(spec.key_dim), []
    for heads, apart in zip(qkv.split(spec.key_heads, dim=1), (found.queries, found.keys), strict=False):
        joined = apart[..., : spec.key_dim].unflatten(1, (spec.key_heads, -1)).sum(dim=2)
        for_heads, _ = norm_gradients(
            (heads[..., : spec.key_dim].contiguous(), ones), EPS / spec.key_dim, (True, False), joined
        )
        parts.append(for_heads.mul_(spec.key_dim**-0.5).flatten(1))
    parts.append(found.values[..., : spec.value_dim].flatten(1))

    for_b, for_logs = found.gates.chunk(2, dim=1)
    shifted = gates.inputs[:, spec.value_heads :].float() + gates.bias
    for_softplus = for_logs * -gates.log_rate.float().exp()
    for_a, for_log_rate = for_softplus * shifted.sigmoid(), (for_softplus * functional.softplus(shifted)).sum(dim=0)
    return torch.cat(parts, dim=1), [torch.cat([for_b, for_a], dim=1), for_log_rate, for_a.sum(dim=0)]


def _reference(
    lengths: list[int], spec: StateSpec, x: torch.Tensor, taps: torch.Tensor, inputs: torch.Tensor, *decay: torch.Tensor
) -> torch.Tensor:
    outputs = []
    for sequence, gates in zip(x.float().split(lengths), inputs.split(lengths), strict=True):
        windows = functional.pad(sequence, (0, 0, spec.taps - 1, 0)).unfold(0, spec.taps, 1)
        qkv = padded_heads(functional.silu((windows * taps.t()).sum(dim=2)), spec)
        matrices = qkv.new_zeros(1, spec.value_heads, spec.width, spec.width)
        for chunk, own in zip(qkv.split(CHUNK), gates.split(CHUNK), strict=True):
            mixed, matrices = block_reference(matrices, chunk[None], Gates(own[None], *decay), spec)
            outputs.append(mixed[0])
    return torch.cat(outputs).to(x.dtype)
