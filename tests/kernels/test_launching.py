"""A launch that skips Triton's search for the compiled kernel."""

import itertools

import torch

from rollout.kernels import backend
from rollout.kernels.backend import jit, pdl_wait, tl


@jit
def _gather(source, out, step, count, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + at * step, at < count), at < count)


def test_no_launch_gets_a_kernel_that_was_compiled_for_other_arguments(triton_device):
    """The first of each choice is the one that Triton specialises for."""
    cases = list(itertools.product((torch.float32, torch.int16), (0, 1), (1, 2), (256, 255)))
    for dtype, offset, step, count in cases * 2:
        source = torch.arange(1024, device=triton_device).to(dtype)[offset:]
        out = source.new_zeros(256)
        backend.launch(_gather, (1,), source, out, step, count, BLOCK=256, num_warps=1)
        assert torch.equal(out[:count], source[::step][:count]) and not out[count:].any()
