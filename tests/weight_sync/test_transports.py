import pytest

from rollout.weight_sync.transports import Endpoint, choose_transports

CPU, A, B, C = (Endpoint(gpu, None) for gpu in (None, "GPU-a", "GPU-b", "GPU-c"))


@pytest.mark.parametrize(
    ("sender", "receivers", "expected"),
    [
        (A, [B, C], ["nccl", "nccl"]),
        (A, [A, B, B, CPU], ["gloo", "nccl", "gloo", "gloo"]),
        (CPU, [A, CPU], ["gloo", "gloo"]),
        (Endpoint("GPU-a", "trainer"), [A], ["nccl"]),
    ],
)
def test_nccl_is_used_between_gpus_but_never_twice_on_one(sender, receivers, expected):
    assert choose_transports(sender, receivers) == expected
