import contextlib

import pytest
import ray
import torch

from rollout import RolloutActor, RolloutPool
from rollout.distributed.network import ONE_NODE
from rollout.weight_sync.transports import Endpoint, Receiver, TransportCache, choose_transports

from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model

PROMPTS = random_prompts(20, 7)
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


@pytest.mark.parametrize("own", [0, 5])
def test_on_eight_shared_gpus_one_worker_gets_ipc_and_seven_share_a_broadcast(monkeypatch, own):
    monkeypatch.setattr(Endpoint, "of", lambda device: Endpoint(f"GPU-{device.index}", None))
    ranks = [Receiver(Endpoint(f"GPU-{index}", None)) for index in range(8)]
    with contextlib.closing(TransportCache()) as cache:
        init_infos = cache.invite(ranks, ONE_NODE, torch.device("cuda", own))
        (channel,) = cache.channels
    assert init_infos.pop(own) is None
    assert (channel.init_info.transport, channel.init_info.size) == ("nccl", 8)
    assert [channel.init_info, *init_infos] == [channel.init_info._replace(rank=rank) for rank in range(8)]


def deny_ipc(_):
    """The driver refuses a handle that is not one."""
    from rollout.device.ipc import SharedMemory

    opening = SharedMemory.open
    SharedMemory.open = lambda handle, *rest: opening(bytes(len(handle)), *rest)


@pytest.mark.gpu
def test_one_update_mixes_ipc_nccl_and_gloo_and_does_without_ipc_where_it_is_denied(local_ray, folder, caplog):
    apart = {"env_vars": {"NCCL_HOSTID": "another", "NCCL_IB_DISABLE": "1"}}
    actors = [
        RolloutActor.options(runtime_env=own).remote(folder, devices=[device], max_num_seqs=4, kv_cache_bytes=1 << 24)
        for own, device in (({}, 0), (apart, 0), ({}, "cpu"))
    ]
    with RolloutPool.from_actors(actors) as pool:
        for seed, transport in enumerate(["gloo+ipc+nccl"] * 2 + ["gloo+nccl"] * 2):
            if seed == 2:
                ray.get(actors[0].__ray_call__.remote(deny_ipc))
            new = tiny_model(seed=seed + 1).cuda()
            assert pool.update_weights(new, timeout=60).transport == transport
            for actor in actors:
                assert_matches_oracle(new, ray.get(actor.generate.remote(PROMPTS, fixed(4))))
    assert caplog.text.count("CUDA IPC is denied") == 1
    for actor in actors:
        ray.kill(actor)
