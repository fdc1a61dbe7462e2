"""Two ranks with batches of different sizes, under DDP, DeepSpeed and FSDP."""

import pytest
import torch

from ..marks import slow_except
from . import sharded
from .batches import assert_same_gradients, relative_error
from .sharded import ON_GPU, SETUPS

pytestmark = pytest.mark.any_device


@pytest.fixture(scope="module", params=slow_except(SETUPS, "ddp", "zero2", "zero3", "fsdp1", "fsdp2"))
def run(request, on_two_ranks, checkpoint):
    setup = SETUPS[request.param]
    return setup, on_two_ranks(sharded.train, request.param, checkpoint(setup.family)[1])


def test_the_trainers_logprobs_are_the_engines_after_each_step(run):
    setup, ranks = run
    for own, sampled in (pair for seen in ranks for pair in seen["pairs"]):
        if not ON_GPU:
            torch.testing.assert_close(own, sampled, rtol=0, atol=1e-4)
        elif setup.exact:
            assert torch.equal(own, sampled)
        else:
            assert 0 < (own - sampled).abs().mean() < 0.2


def test_the_gradients_are_the_mean_of_the_ranks_own(run):
    for seen in run[1]:
        if ON_GPU:  # the forward passes are the same, so only the sums of the backward pass are rounded otherwise
            assert max(relative_error(seen["gradients"][name], grad) for name, grad in seen["expected"].items()) < 0.03
        else:
            assert_same_gradients(seen["gradients"], seen["expected"])
