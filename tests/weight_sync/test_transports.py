import pytest

from rollout.weight_sync.transports import Endpoint, Receiver, choose_transports

CPU, A, B, C = (Endpoint(gpu, None) for gpu in (None, "GPU-a", "GPU-b", "GPU-c"))


@pytest.mark.parametrize(
    ("sender", "receivers", "expected"),
    [
        (A, [B, C], ["nccl", "nccl"]),
        (A, [A, B, B, CPU], ["ipc", "nccl", "gloo", "gloo"]),
        (CPU, [A, CPU], ["gloo", "gloo"]),
        (Endpoint("GPU-a", "trainer"), [A], ["nccl"]),
    ],
)
def test_nccl_is_used_between_gpus_but_never_twice_on_one(sender, receivers, expected):
    assert choose_transports(sender, [Receiver(endpoint) for endpoint in receivers]) == expected


def test_gloo_stands_in_where_ipc_is_denied_or_the_worker_s_own_nccl_group_is_at_work():
    assert choose_transports(A, [Receiver(A), Receiver(B)], ipc_allowed=False) == ["gloo", "nccl"]
    assert choose_transports(A, [Receiver(A, nccl_busy=True), Receiver(B, nccl_busy=True)]) == ["ipc", "gloo"]
