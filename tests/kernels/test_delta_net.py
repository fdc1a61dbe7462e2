import pytest
import torch

from rollout.kernels.convolution import convolve, convolve_reference
from rollout.kernels.delta_rule import delta_rule, delta_rule_reference
from rollout.kernels.state_layout import StateSpec

from .delta_net import DeltaNet
from .helpers import assert_close

OPS = {"kernels": (convolve, delta_rule), "reference": (convolve_reference, delta_rule_reference)}
REAL = StateSpec(16, 32, 128, 128, 4)


@pytest.mark.parametrize("ops", OPS)
@pytest.mark.parametrize(
    "spec", [StateSpec(1, 2, 12, 24, 4), pytest.param(StateSpec(2, 2, 64, 16, 2), marks=pytest.mark.slow)], ids=str
)
def test_prefill_and_decode_match_the_definition(triton_device, dtype, ops, spec):
    net = DeltaNet(triton_device, dtype, spec, sequences=2, length=51, states=6)
    net.ops, (first, second) = OPS[ops], (net.exact(0), net.exact(1))
    found = net.prefill((0, 0, 16, -1, 0), (1, 0, 14, -1, 1), (1, 0, 0, -1, 2))
    assert_close(torch.cat(found), torch.cat([first[:16], second[:14]]))
    found = net.prefill((0, 16, 46, 0, 3), (0, 16, 16, 0, 4))
    assert_close(found[0], first[16:46])
    for step in range(5):
        rows = [(0, 46 + step, 3, 5), (1, 14 + step, 1, 1), (0, -1, 0, 0), (1, step, 2, 2), (0, 16 + step, 4, 4)]
        expected = torch.stack([first[46 + step], second[14 + step], second[step], first[16 + step]])
        assert_close(net.decode(*rows)[[0, 1, 3, 4]], expected)
    # Decoding has left each of these states as it was at the start of a block, for a later sequence to go on from.
    found = net.prefill((0, 32, 35, 3, 3), (0, 48, 50, 5, 5), (1, 16, 20, 1, 1), (0, 16, 18, 0, 0))
    assert_close(torch.cat(found), torch.cat([first[32:35], first[48:50], second[16:20], first[16:18]]))


def test_a_repeated_token_does_not_upset_the_solver(triton_device, dtype):
    """With equal keys, no decay and full corrections, a series for the inverse would cancel terms in the thousands.

    Here a token's correction cancels one rounded term of at most 1 for each of the block's 16 tokens.
    """
    net = DeltaNet(triton_device, dtype, StateSpec(1, 1, 16, 16, 4), sequences=1, length=48, states=1)
    net.inputs[:] = net.inputs[0, 0].clone()
    net.inputs[..., -2] = 9
    assert_close(net.prefill((0, 0, 48, -1, 0))[0], net.exact(0), roundings=16)


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [REAL, StateSpec(2, 6, 128, 128, 4), StateSpec(2, 4, 48, 64, 3)], ids=str)
def test_prefill_and_decode_give_the_same_bits(dtype, spec):
    net = DeltaNet("cuda", dtype, spec, sequences=3, length=700, states=4)
    whole = net.prefill(*((i, 0, 700, -1, i) for i in range(3)))
    assert_close(whole[0], net.exact(0))
    parts = [net.prefill((1, start, min(start + 48, 700), 0 if start else -1, 0))[0] for start in range(0, 700, 48)]
    assert torch.equal(torch.cat(parts), whole[1])
    net.prefill((0, 0, 0, -1, 0), (1, 0, 101, -1, 1), (2, 0, 335, -1, 2))
    steps = [net.decode((0, at, 0, 0), (1, 101 + at, 1, 3), (2, 335 + at, 2, 2)) for at in range(300)]
    assert torch.equal(torch.stack(steps, dim=1), torch.stack([whole[0][:300], whole[1][101:401], whole[2][335:635]]))
    assert torch.equal(net.prefill((2, 624, 700, 2, 2))[0], whole[2][624:])


@pytest.mark.gpu
def test_the_error_does_not_grow_with_the_length(dtype):
    net = DeltaNet("cuda", dtype, StateSpec(2, 4, 128, 128, 4), sequences=1, length=8000, states=1)
    net.log_rate.fill_(-12)
    net.inputs[..., -8:-4] -= 4  # it hardly forgets, and hardly corrects
    assert_close(net.prefill((0, 0, 8000, -1, 0))[0][-500:], net.exact(0)[-500:])
