"""A weight's codes and scales do not depend on the slices that it arrives in."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollout.kernels.fp8 import quantise_weight
from rollout.weights.quantiser import Quantiser
from rollout.weights.regions import Region

SHAPE = (3, 4, 24)
WHOLE = Region.whole(SHAPE)


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rollout.weights.quantiser._BLOCK_ELEMENTS", 200)
        yield


def weight(seed, spread=5.0):
    """Its values span more than FP8's range."""
    normal = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(seed))
    return (normal[0].sign() * (spread * normal[1]).exp()).bfloat16()


@st.composite
def partitions(draw):
    regions = [WHOLE]
    for _ in range(draw(st.integers(0, 8))):
        region = regions.pop(draw(st.integers(0, len(regions) - 1)))
        axis = draw(st.integers(0, 2))
        shape = list(region.shape)
        shape[axis] = draw(st.integers(1, shape[axis]))
        first = Region(region.offsets, tuple(shape))
        regions += [first, *region.without([first])]
    return draw(st.permutations(regions))


def written(target, *slices):
    quantiser = Quantiser(target)
    for region, source in slices:
        quantiser.write(region, source[region.within(WHOLE)])
    quantiser.finish()
    return target


def assert_holds(stored, expected):
    expected = quantise_weight(expected)
    assert torch.equal(stored.codes.view(torch.uint8), expected.codes.view(torch.uint8))
    assert torch.equal(stored.scales, expected.scales)


@given(partitions(), st.integers(1, 100))
def test_any_slices_in_any_order_give_the_bits_of_the_whole(regions, seed):
    new = weight(seed)
    assert_holds(written(quantise_weight(1e6 * weight(0)), *((region, new) for region in regions)), new)


@given(partitions(), partitions())
def test_a_later_slice_wins_and_what_none_covers_stays(first, second):
    old, lost, new = (weight(seed, spread=1.0) for seed in range(3))
    slices, expected = [(region, lost) for region in first[1:]] + [(region, new) for region in second[::2]], old.clone()
    for region, source in slices:
        expected[region.within(WHOLE)] = source[region.within(WHOLE)]
    assert_holds(written(quantise_weight(old), *slices), expected)
