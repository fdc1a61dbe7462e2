import pytest
import torch

from rollout.kernels.activation import swiglu_reference
from rollout.kernels.attention import attention
from rollout.kernels.attention_plan import AttentionOptions
from rollout.kernels.attention_reference import attention_reference
from rollout.kernels.experts import grouped_linear
from rollout.kernels.fp8 import (
    FP8,
    Quantised,
    quantise,
    quantise_both,
    quantise_reference,
    quantise_weight,
    quantise_weight_reference,
)
from rollout.kernels.kv_layout import PAGE, SCALE_DTYPE, LayerCache
from rollout.kernels.linear import linear, linear_reference
from rollout.kernels.norm import quantised_rms_norm, rms_norm_reference
from rollout.kernels.rope import HeadNorm, rope_and_cache, rope_and_cache_reference

from ..fp8 import rounded_weight
from .helpers import assert_close, ints, prefill_batch
from .test_attention import Group, wide_items_however_few  # noqa: F401
from .test_experts import Mixture


def of_all_sizes(*shape, device, dtype):
    return (torch.randn(shape, device=device) * torch.randn(shape, device=device).mul(3).exp().clamp(max=1e3)).to(dtype)


def assert_same(actual, expected):
    assert torch.equal(actual.codes.float(), expected.codes.float()) and torch.equal(actual.scales, expected.scales)


def assert_like_product(actual, expected):
    """A GPU sums FP8 products with 14 bits, which leaves 2.6e-3 of the result at a depth of 12,288."""
    tolerance = max(2 * torch.finfo(actual.dtype).eps, 2**-9 if actual.is_cuda else 1e-5) * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def test_activations_are_rounded_as_the_reference_does_it(triton_device, dtype):
    x = of_all_sizes(5, 1500, device=triton_device, dtype=dtype)
    x[2] = 0
    assert_same(quantised := quantise(x), quantise_reference(x))
    assert quantised.codes.float().abs().amax(dim=1).tolist() == [448, 448, 0, 448, 448]
    assert ((quantised.widened() - x).abs() <= x.abs() / 16 + quantised.scales / 1024).all()


@pytest.mark.parametrize("op", [quantise_weight, quantise_weight_reference])
def test_a_weight_is_rounded_as_defined_into_any_view(triton_device, dtype, op):
    weight = of_all_sizes(2, 6, 300, device=triton_device, dtype=dtype)
    weight[0, 1], weight[0, 2, :3], weight[0, 3, :3] = 0, 1792, 1920  # at the top of the range, and just beyond it
    stored = Quantised.empty_like(weight.repeat(1, 2, 1))
    op(weight, stored[:, 1::2])
    assert torch.equal(stored[:, 1::2].widened(), rounded_weight(weight.float()))
    weight[1, 2, 7], weight[1, 4, 0] = torch.nan, -torch.inf
    assert op(weight, stored[:, ::2]).scales.isfinite().logical_not().nonzero().tolist() == [[1, 2, 0], [1, 4, 0]]


@pytest.mark.parametrize(("rows", "columns", "width"), [(5, 7, 300), (3, 1, 64)])
def test_one_launch_rounds_an_input_and_a_weight_as_two_do(triton_device, dtype, rows, columns, width):
    x, weight = (of_all_sizes(size, width, device=triton_device, dtype=dtype) for size in (rows, columns))
    for actual, expected in zip(quantise_both(x, weight), (quantise(x), quantise_weight(weight)), strict=True):
        assert_same(actual, expected)


def test_a_norm_quantises_its_rounded_result(triton_device, dtype):
    x, add, (weight, *_) = of_all_sizes(3, 5, 200, device=triton_device, dtype=dtype)
    expected = rms_norm_reference(x.clone(), weight, 1e-5, add, 1.0)
    out, quantised = quantised_rms_norm(x, weight, 1e-5, add, 1.0)
    assert_close(out, expected)
    assert_same(quantised, quantise_reference(out))


@pytest.mark.parametrize("op", [linear, linear_reference])
@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 78, 40), (17, 130, 272), (70, 64, 512), (300, 304, 72)])
def test_a_matmul_is_that_of_the_rounded_operands(triton_device, dtype, op, rows, columns, depth):
    x, weight = (torch.randn(size, depth, device=triton_device).to(dtype) for size in (rows, columns))
    x, weight, bias = quantise(x), quantise_weight(weight), torch.randn(columns, device=triton_device).to(dtype)
    assert_like_product(product := op(x, weight, bias), x.widened().double() @ weight.widened().double().T + bias)
    assert_close(op(x, weight, bias, gated=True), swiglu_reference(product))


@pytest.mark.parametrize("rows", [3, 100])
def test_each_pair_is_multiplied_by_its_experts_rounded_weight(triton_device, dtype, rows):
    mixture = Mixture(triton_device, dtype, rows, count=5, chosen=2, hidden=144, width=40)
    x, weight, (choice, _) = quantise(mixture.x), quantise_weight(mixture.gate_up), mixture.choose()
    expected = torch.einsum("rh,rcoh->rco", x.widened().double(), weight.widened().double()[mixture.recorded()])
    assert_like_product(grouped_linear(mixture.x, weight, choice), expected.flatten(0, 1))


@pytest.mark.gpu
@pytest.mark.parametrize(("columns", "depth"), [(1536, 8960), (24576, 4096), (960, 576), (2048, 1432)])
@pytest.mark.parametrize("fused", [False, True])
def test_a_matmul_gives_a_row_the_same_bits_in_any_batch(dtype, columns, depth, fused):
    x, weight = (torch.randn(size, depth, device="cuda").to(dtype) for size in (2048, columns))
    whole = linear(x / 32, weight := quantise_weight(weight), gated=fused)
    for rows in (1, 7, 16, 32, 33, 64, 100, 200, 512):
        assert torch.equal(linear(x[-rows:] / 32, weight, gated=fused), whole[-rows:]), rows


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "chosen", "hidden", "width"), [(128, 8, 2048, 768), (8, 2, 1000, 1432)])
def test_so_does_a_mixture(dtype, count, chosen, hidden, width):
    mixture = Mixture("cuda", dtype, 3000, count, chosen, hidden, width)
    mixture.gate_up, mixture.down = quantise_weight(mixture.gate_up), quantise_weight(mixture.down)
    whole = mixture.run()
    for size in (1, 4, 16, 50, 200, 512, 1000):
        assert torch.equal(mixture.run(range(77, 77 + size)), whole[77 : 77 + size])


def empty_cache(*shape, device):
    codes, scales = torch.zeros(2, *shape, dtype=FP8, device=device), torch.zeros(2, *shape[:-1], device=device)
    return LayerCache(*codes, *scales.to(SCALE_DTYPE))


@pytest.mark.parametrize(("kv_heads", "dim", "rotated"), [(2, 32, 32), (3, 48, 12)])
def test_keys_and_values_are_cached_with_a_scale_for_each_head(triton_device, dtype, kv_heads, dim, rotated):
    batch = prefill_batch(ints([[3, 1], [0, 2]], triton_device), [(0, 12, 20), (1, 0, 3)], 2)
    batch.positions[-1] = -1
    qkv, cos_sin = (
        torch.randn(11, 4 * kv_heads * dim, device=triton_device).to(dtype),
        torch.randn(32, rotated, device=triton_device),
    )
    norm = HeadNorm(*torch.randn(2, dim, device=triton_device).to(dtype), 1e-6)
    actual, expected = (empty_cache(4, kv_heads, PAGE, dim, device=triton_device) for _ in range(2))
    queries = rope_and_cache(qkv, cos_sin, actual, batch, norm)
    assert_close(queries[:-1], rope_and_cache_reference(qkv, cos_sin, expected, batch, norm)[:-1])
    for ours, theirs in zip(actual, expected, strict=True):
        assert torch.equal(ours.float(), theirs.float())
    assert actual.key_scales.count_nonzero() == 10 * kv_heads


@pytest.mark.parametrize("column", [20, 46], ids=["key", "value"])
@pytest.mark.parametrize("fault", [torch.inf, torch.nan, -2e5])
def test_a_number_that_does_not_fit_spoils_its_token_and_no_earlier_one(triton_device, dtype, column, fault):
    batch = prefill_batch(ints([[0, 1, 2, 3]], triton_device), [(0, 0, 5)], 1)
    qkv, cache = torch.randn(5, 3 * 16, device=triton_device), empty_cache(4, 1, PAGE, 16, device=triton_device)
    qkv[3, column] = fault
    out = attention(rope_and_cache(qkv.to(dtype), None, cache, batch), cache, batch)
    assert out.isnan().flatten(1).any(dim=1).tolist() == [False, False, False, True, True]


@pytest.mark.parametrize("scale", [2.0**-9, 1.0, 2.0**7])
def test_every_finite_code_is_widened_exactly(triton_device, dtype, scale):
    """Each token is a sequence of its own, whose result is its value."""
    codes = torch.arange(256, device=triton_device).to(torch.uint8).view(FP8).float().nan_to_num(0).view(8, 1, 32)
    codes, cache = torch.cat([codes, codes.roll(1, 2)]), empty_cache(16, 1, PAGE, 32, device=triton_device)
    cache.values[:, :, 0], cache.value_scales[:] = codes.to(FP8), scale
    batch = prefill_batch(ints([[i] * 4 for i in range(16)], triton_device), [(i, 0, 1) for i in range(16)], 1)
    assert torch.equal(attention(torch.ones_like(codes, dtype=dtype), cache, batch), (codes * scale).to(dtype))


def in_fp8(group):
    """Its values get small, so that fp16 could not hold their scales."""
    group.kv[1] /= 64
    group.cache.values.div_(64)
    keys, values = (quantise_reference(x, short_scales=True) for x in group.cache[:2])
    group.cache = LayerCache(keys.codes, values.codes, *(x.scales[..., 0].to(SCALE_DTYPE) for x in (keys, values)))
    group.kv = quantise_reference(group.kv, short_scales=True).widened().to(group.kv.dtype)
    return group


@pytest.mark.parametrize("op", [attention, attention_reference])
@pytest.mark.parametrize("window", [None, 150])
def test_attention_is_that_over_the_rounded_keys_and_values(triton_device, dtype, op, window):
    lengths = [400, 404, 405, 524, 600]
    group = in_fp8(Group(triton_device, dtype, 16, 2, 16, 390, lengths))

    def attend(*operands):
        return op(*operands, AttentionOptions(window=window))

    spans = [(0, 0, 3), (4, 520, 530)]
    expected = [group.exact(i, at, window=window) for i, start, stop in spans for at in range(start, stop)]
    assert_close(group.prefill(spans, attend), torch.stack(expected))
    expected = [group.exact(i, length - 1, window=window) for i, length in enumerate(lengths)]
    assert_close(group.decode(range(5), [length - 1 for length in lengths], attend), torch.stack(expected))


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(12, 2, 128), (32, 8, 128), (9, 3, 64), (16, 4, 256)])
def test_prefill_decode_and_shared_decode_give_the_same_bits(dtype, heads, kv_heads, dim):
    lengths = [1101, 1152, 1153, 1280, 1281, 1500, 2047, 2600] + [1200 + 7 * i for i in range(16)]
    size, last = len(lengths), [length - 1 for length in lengths]
    group = in_fp8(Group("cuda", dtype, heads, kv_heads, dim, prefix=1100, lengths=lengths))
    expected = torch.stack([group.prefill([(i, 0, length)])[-1] for i, length in enumerate(lengths)])
    assert_close(expected, torch.stack([group.exact(i, at) for i, at in enumerate(last)]))
    assert torch.equal(group.decode(range(size, 2 * size), last), expected)
    assert torch.equal(group.decode(range(size), last), expected)
    assert torch.equal(group.decode(range(3), last[:3]), expected[:3])
