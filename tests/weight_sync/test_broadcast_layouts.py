import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.weight_sync.broadcasts import Broadcasts, TensorSpec

from ..server.control.trainers import pack

DTYPES = st.sampled_from([torch.int8, torch.bfloat16, torch.float32, torch.float64])
SHAPES = st.lists(st.integers(0, 6), max_size=3)


@pytest.mark.parametrize("layout", ["separate", "concatenated", "aligned"])
@settings(deadline=None, max_examples=60)
@given(st.lists(st.tuples(DTYPES, SHAPES), max_size=8), st.integers(16, 100))
def test_any_tensors_come_out_as_they_went_in(layout, kinds, size):
    sent = {str(at): (100 * torch.rand(shape)).to(dtype) for at, (dtype, shape) in enumerate(kinds)}
    chunks, buffer = pack(sent.values(), layout, size), torch.empty(1 << 14, dtype=torch.uint8)

    def receive(count):
        chunk = chunks.pop(0)
        assert count == len(chunk)
        return buffer[:count].copy_(torch.frombuffer(bytearray(chunk), dtype=torch.uint8))

    specs = [TensorSpec(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in sent.items()]
    found = Broadcasts(specs, layout, size).unpack(receive)
    received = {name: tensor.clone() for tensors in found for name, tensor in tensors}
    torch.testing.assert_close(received, {name: each for name, each in sent.items() if each.numel()}, rtol=0, atol=0)
    assert not chunks
