from functools import partial

import pytest
import torch

from rollout.kernels.activation import gated, gated_reference, sigmoid_gated, sigmoid_gated_reference, swiglu_reference
from rollout.kernels.fp8 import quantise_both
from rollout.kernels.kv_layout import PAGE, LayerCache
from rollout.kernels.linear import batched_linear, linear, linear_reference
from rollout.kernels.logprobs import logprobs, logprobs_reference
from rollout.kernels.norm import gated_norm, gated_norm_reference, rms_norm, rms_norm_reference
from rollout.kernels.rope import HeadNorm, rope_and_cache, rope_and_cache_reference

from .helpers import assert_close, ints, prefill_batch


@pytest.mark.parametrize(("with_residual", "offset"), [(False, 0.0), (True, 1.0)])
def test_norm_matches_reference(triton_device, dtype, with_residual, offset):
    x, add = torch.randn(2, 5, 200, device=triton_device).to(dtype)
    weight = torch.randn(200, device=triton_device).to(dtype)
    add, expected_x = add if with_residual else None, x.clone()
    assert_close(rms_norm(x, weight, 1e-5, add, offset), rms_norm_reference(expected_x, weight, 1e-5, add, offset))
    assert torch.equal(x, expected_x)


def test_the_gates_of_both_mixers_match_their_references(triton_device, dtype):
    x, gate = (3 * torch.randn(2, 3, 70, 32, device=triton_device)).to(dtype)
    half = x[:, :35].contiguous()
    assert_close(sigmoid_gated(half, gate[:, 1::2]), sigmoid_gated_reference(half, gate[:, 1::2]))
    x[..., 24:] = 0
    arguments = (x, gate.flatten(1)[:, 8 : 8 + 70 * 24], gate[0, 0, :24], 1e-6)
    assert_close(gated_norm(*arguments), gated_norm_reference(*arguments))


@pytest.mark.parametrize("shape", [(1, 7), (3, 1365)])
def test_activation_matches_reference(triton_device, dtype, shape):
    gate, up = ((3 * torch.randn(shape, device=triton_device)).to(dtype) for _ in range(2))
    assert_close(gated(gate, up), gated_reference(gate, up))


@pytest.mark.parametrize(("rows", "columns"), [(3, 140), (40, 96), pytest.param(1100, 4352, marks=pytest.mark.gpu)])
def test_gated_linear_is_the_activation_of_the_rounded_product(triton_device, dtype, rows, columns):
    x, weight = (torch.randn(size, 72, device=triton_device).to(dtype) for size in (rows, columns))
    bias = torch.randn(columns, device=triton_device).to(dtype)
    assert_close(linear(x, weight, bias, gated=True), swiglu_reference(linear(x, weight, bias)))


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 77, 40), (17, 130, 264), (70, 64, 512), (1100, 300, 72)])
@pytest.mark.parametrize("with_bias", [False, True])
def test_linear_matches_reference(triton_device, dtype, rows, columns, depth, with_bias):
    x, weight = (torch.randn(size, depth, device=triton_device).to(dtype) for size in (rows, columns))
    bias = torch.randn(columns, device=triton_device).to(dtype) if with_bias else None
    expected = linear_reference(x.double(), weight.double(), bias.double() if with_bias else None)
    assert_close(linear(x, weight, bias), expected)


def assert_batched_is_one_by_one(batch, rows, columns, depth, fp8, same, **kind):
    x, weight, bias = (
        torch.randn(*size, **kind) for size in ((batch, rows, depth), (batch, columns, depth), [columns])
    )
    in_format = quantise_both if fp8 else lambda *operands: operands
    batched_linear(*in_format(x.flatten(0, 1), weight.flatten(0, 1)), bias, out := x.new_empty(batch, rows, columns))
    same(out, torch.stack([linear(*in_format(*pair), bias) for pair in zip(x, weight, strict=True)]))


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 77, 40), (17, 130, 272), (150, 64, 48)])
@pytest.mark.parametrize("fp8", [False, True])
def test_batched_linear_multiplies_each_pair(triton_device, dtype, rows, columns, depth, fp8):
    assert_batched_is_one_by_one(3, rows, columns, depth, fp8, assert_close, device=triton_device, dtype=dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 100, 300, 2100])
@pytest.mark.parametrize("fp8", [False, True])
def test_batched_linear_has_the_bits_of_linear(rows, fp8):
    same = partial(torch.testing.assert_close, rtol=0, atol=0)
    assert_batched_is_one_by_one(8, rows, 8192, 1536, fp8, same, device="cuda", dtype=torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(("columns", "depth"), [(1536, 8960), (24576, 4096), (960, 576)])
@pytest.mark.parametrize("fused", [False, True])
def test_linear_gives_a_row_the_same_bits_in_any_batch(dtype, columns, depth, fused):
    x, weight = (torch.randn(size, depth, device="cuda").to(dtype) for size in (2048, columns))
    whole = linear(x / 32, weight, gated=fused)
    for rows in (1, 7, 16, 33, 64, 100, 200, 512):
        assert torch.equal(linear(x[-rows:] / 32, weight, gated=fused), whole[-rows:]), rows


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotated", "offset", "with_gates"),
    [(6, 2, 32, 32, None, False), (3, 3, 80, 80, 0.0, False), (3, 1, 48, 12, 1.0, True), (4, 2, 256, 64, 1.0, True)],
)
def test_rope_and_cache_matches_reference(triton_device, dtype, heads, kv_heads, dim, rotated, offset, with_gates):
    batch = prefill_batch(ints([[3, 1], [0, 2]], triton_device), [(0, 12, 20), (1, 0, 3)], heads // kv_heads)
    batch.positions[-1] = -1
    qkv = torch.randn(11, ((heads << with_gates) + 2 * kv_heads) * dim, device=triton_device).to(dtype)
    cos_sin = torch.randn(32, rotated, device=triton_device)
    norm = None if offset is None else HeadNorm(*torch.randn(2, dim, device=triton_device).to(dtype), 1e-6, offset)
    actual, expected = torch.zeros(2, 2, 4, kv_heads, PAGE, dim, device=triton_device, dtype=dtype)
    queries = rope_and_cache(qkv, cos_sin, LayerCache(*actual), batch, norm, with_gates)
    assert_close(
        queries[:-1], rope_and_cache_reference(qkv, cos_sin, LayerCache(*expected), batch, norm, with_gates)[:-1]
    )
    assert_close(actual, expected)
    assert actual.any(dim=-1).sum() == 2 * 10 * kv_heads
    no_queries, again = qkv[:, -2 * kv_heads * dim :].contiguous(), torch.zeros_like(actual)
    assert rope_and_cache(no_queries, cos_sin, LayerCache(*again), batch, norm, with_gates).shape == (11, 0, dim)
    assert torch.equal(again, actual)


def test_logprobs_match_reference(triton_device, dtype):
    logits = (5 * torch.randn(3, 5003, device=triton_device)).to(dtype)
    tokens = ints([[0, 9], [2048, 2047], [5002, 1]], triton_device)
    temperatures = torch.tensor([0.7, 1.0, 2.0], device=triton_device)
    assert_close(logprobs(logits, tokens, temperatures), logprobs_reference(logits, tokens, temperatures))
