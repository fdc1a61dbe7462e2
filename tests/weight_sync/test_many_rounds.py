import ctypes
import gc

import psutil
import pytest
import ray
import torch

from rollout import RolloutActor, RolloutPool

from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model
from .senders import DEVICE, ON_GPU

pytestmark = pytest.mark.any_device
PROMPTS = random_prompts(20)


class HeapInfo(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (
        ("_before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("_after", ctypes.c_size_t * 2),
    )


def usage(_=None):
    """The resident size would also count freed memory, of which malloc keeps some for every thread."""
    gc.collect()
    own, mallinfo = psutil.Process(), ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapInfo
    free, total = torch.cuda.mem_get_info() if ON_GPU else (0, 0)
    return {
        "descriptors": own.num_fds(),
        "threads": own.num_threads(),
        "objects": len(gc.get_objects()),
        "heap": mallinfo().in_use + mallinfo().mapped,
        "gpu": total - free,  # of all processes, since arenas and IPC buckets bypass torch's allocator
    }


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["ipc", "nccl"] if ON_GPU else ["gloo"])
def test_200_rounds_of_update_sleep_and_wake_leak_nothing(local_ray, folder, transport):
    models, seen = [tiny_model(seed=seed).to(DEVICE) for seed in (1, 2)], {}
    apart = {"env_vars": {"NCCL_HOSTID": "another", "NCCL_IB_DISABLE": "1"}} if transport == "nccl" else {}
    options = {"devices": [0 if ON_GPU else "cpu"], "max_num_seqs": 4, "kv_cache_bytes": 1 << 24}
    actor = RolloutActor.options(runtime_env=apart).remote(folder, **options)
    with RolloutPool.from_actors([actor]) as pool:
        for _ in range(130):  # until torch's record of its last 2,000 collectives is full
            pool.update_weights(models[0])
        for number in range(1, 221):
            pool.sleep(keep_weights=number % 3 == 0)
            if number % 2:
                pool.wake_up()
            assert pool.update_weights(models[number % 2]).transport == transport
            pool.wake_up()
            outputs = pool.generate(PROMPTS, fixed(2))
            if number in (20, 220):
                assert_matches_oracle(models[0], outputs)
                seen[number] = [usage(), ray.get(actor.__ray_call__.remote(usage))]
    ray.kill(actor)
    print(seen)
    # A leak of one descriptor, thread, object or bucket per round would be well above these.
    allowed = {"descriptors": 4, "threads": 8, "objects": 100, "heap": 2 << 20, "gpu": 2 << 20}
    for before, after in zip(seen[20], seen[220], strict=True):
        assert not {name: after[name] - before[name] for name in allowed if after[name] - before[name] > allowed[name]}
