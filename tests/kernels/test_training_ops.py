"""The kernels that only a trainer runs."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from rollout.kernels.convolution_backward import convolve_backward
from rollout.kernels.delta_backward import Chunks, delta_rule_backward, plan_chunks
from rollout.kernels.delta_blocks import Gates
from rollout.kernels.entropy import entropy
from rollout.kernels.low_rank import add_product
from rollout.kernels.ordered_sum import ordered_sum, ordered_sum_reference
from rollout.kernels.state_layout import StateSpec

from .helpers import assert_close, ints


def positions_of(lengths):
    return np.concatenate([np.arange(length) for length in lengths])


def test_the_ranks_are_added_in_order_in_fp32_and_rounded_once(triton_device, dtype):
    parts = (torch.randn(8, 3, 1000, device=triton_device) * 10 ** torch.randn(8, 3, 1000, device=triton_device)).to(
        dtype
    )
    total = torch.zeros(3, 1000, device=triton_device)
    for part in parts:
        total = total + part.float()
    assert torch.equal(ordered_sum(parts), total.to(dtype))
    assert torch.equal(ordered_sum_reference(parts), total.to(dtype))


@pytest.mark.parametrize(("experts", "rank"), [((), 3), ((3,), 40)])
def test_a_product_is_added_alike_to_any_rows_of_a_weight(triton_device, dtype, experts, rank):
    shapes = (70, 136), (70, rank), (rank, 136)
    weight, left, right = (torch.randn(*experts, *shape, device=triton_device).to(dtype) for shape in shapes)
    whole = add_product(weight, left, right, 0.3)
    assert_close(whole, weight.double() + 0.3 * left.double() @ right.double(), roundings=1)
    if triton_device.type == "cuda":
        assert torch.equal(add_product(weight[..., 5:42, :], left[..., 5:42, :], right, 0.3), whole[..., 5:42, :])


def test_the_entropy_matches_the_definition(triton_device, dtype):
    logits = (torch.randn(3, 5000, device=triton_device) * 4 + 50).to(dtype)
    logits[1, 100:] = -torch.inf
    assert_close(entropy(logits, 0.7), torch.distributions.Categorical(logits=logits.double() / 0.7).entropy())


def test_the_convolutions_gradients_stay_within_each_sequence(triton_device, dtype):
    lengths, channels, taps = [66, 1, 2, 9], 72, 4
    x, grad, weight = (torch.randn(rows, channels, device=triton_device).to(dtype) for rows in (78, 78, taps))
    wide = [each.double().requires_grad_() for each in (x, weight)]
    padded = (functional.pad(sequence.T, (taps - 1, 0)) for sequence in wide[0].split(lengths))
    out = torch.cat([functional.conv1d(each, wide[1].T[:, None], groups=channels).T for each in padded])
    found = convolve_backward(grad, x, weight, ints(positions_of(lengths), triton_device))
    for actual, expected in zip(found, torch.autograd.grad(functional.silu(out), wide, grad.double()), strict=True):
        assert_close(actual, expected)


def token_by_token(lengths, q, k, v, b, logs):
    """For `q` and `k` of length 1."""
    outputs, matrix = [], None
    for t, position in enumerate(positions_of(lengths)):
        matrix = matrix * logs[t, :, None, None].exp() if position else q.new_zeros(*q.shape[1:], q.shape[2])
        error = v[t] - (matrix @ k[t, :, :, None])[..., 0]
        matrix = matrix + (b[t, :, None].sigmoid() * error)[..., None] * k[t, :, None]
        outputs.append((matrix @ q[t, :, :, None])[..., 0] / q.shape[2] ** 0.5)
    return torch.stack(outputs)


@pytest.mark.parametrize(
    ("spec", "lengths"),
    [
        (StateSpec(1, 2, 16, 16, 4), [131, 1, 64]),
        pytest.param(StateSpec(1, 3, 128, 128, 4), [140], marks=pytest.mark.slow),
        pytest.param(StateSpec(2, 4, 128, 128, 4), [1000, 77], marks=pytest.mark.gpu),
    ],
)
def test_the_delta_rules_gradients_match_the_recurrence(triton_device, dtype, spec, lengths):
    """Some heads forget at once and some never, and the keys are alike, which makes the inverse hard."""
    if triton_device.type == "cuda" and dtype == torch.float32:
        pytest.skip("on a GPU, fp32 takes torch's ops")

    def normal(*shape):
        return torch.randn(sum(lengths), *shape, device=triton_device)

    heads, dim = spec.value_heads, spec.width
    qkv, grad = functional.silu(normal(spec.heads, dim) + 1).to(dtype), normal(heads, dim).to(dtype)
    log_rate = torch.linspace(-7, 2.5, heads, device=triton_device)
    gates = Gates(*(each.to(dtype) for each in (normal(2 * heads), log_rate, normal(heads)[0])))
    chunks = Chunks(*(ints(field, triton_device) for field in plan_chunks(positions_of(lengths))))
    found = delta_rule_backward(grad, qkv, gates, spec, chunks)

    *q_and_k, v = qkv.double().split([spec.key_heads, spec.key_heads, heads], dim=1)
    q, k = (functional.normalize(x, dim=2).repeat_interleave(heads // spec.key_heads, dim=1) for x in q_and_k)
    b, a = gates.inputs.double().chunk(2, dim=1)
    logs = -gates.log_rate.double().exp() * functional.softplus(a + gates.bias)
    inputs = [x.clone().requires_grad_() for x in (q, k, v, b, logs)]
    expected = torch.autograd.grad(token_by_token(lengths, *inputs), inputs, grad.double())
    for actual, exact in zip((*found[:3], *found.gates.to(dtype).chunk(2, dim=1)), expected, strict=True):
        assert_close(actual, exact, roundings=4)
