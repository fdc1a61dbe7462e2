import functools
import os

import pytest
import torch

import rollout

from .processes import PATH

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported
os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")  # some tests send from this process


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture
def triton_device(monkeypatch):
    """A device on which ops run their Triton kernels: the GPU, or the CPU under Triton's interpreter."""
    pytest.importorskip("triton")
    monkeypatch.setattr("rollout.kernels.backend.use_triton", lambda tensor: True)
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a family's tiny model, and the folder that it is saved in."""

    from .models import tiny_model

    @functools.cache
    def make(family="qwen2"):
        model, folder = tiny_model(family), tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        return model, folder

    return make


@pytest.fixture
def model(checkpoint):
    return checkpoint()[0]


@pytest.fixture
def folder(checkpoint):
    return checkpoint()[1]


@pytest.fixture
def engine(folder, device):
    with rollout.Engine(folder, device=device, max_num_seqs=16, kv_cache_bytes=1 << 24) as engine:
        yield engine


@pytest.fixture
def several_steps(monkeypatch):
    """Makes the CPU decode several steps per round trip, as the GPU does."""
    from rollout.engine.core.memory_plan import DECODE_STEPS

    monkeypatch.setitem(DECODE_STEPS, "cpu", DECODE_STEPS["cuda"])


@pytest.fixture
def small_buckets(monkeypatch):
    """So that a tiny model takes many buckets, and its larger tensors are split."""
    from rollout.weight_sync.buckets import BUCKET_BYTES

    from .buckets import SMALL_BUCKET

    for kind in BUCKET_BYTES:
        monkeypatch.setitem(BUCKET_BYTES, kind, SMALL_BUCKET)


@pytest.fixture(scope="module")
def local_ray():
    """One node, with the GPUs that it really has."""
    import ray

    rollout.start_local_ray(num_cpus=2, object_store_memory=1 << 28, runtime_env={"env_vars": {"PYTHONPATH": PATH}})
    yield ray
    ray.shutdown()


@pytest.fixture(scope="module")
def cluster():
    """Two nodes on loopback with two fake GPUs each. This process is connected, on the first."""
    from .clusters import TwoNodes

    with TwoNodes() as nodes:
        yield nodes


@pytest.fixture(scope="module")
def ranks(local_ray, tmp_path_factory):
    """Two trainer ranks with a default process group."""
    from .trainers.ranks import Rank, two_ranks

    with two_ranks(Rank, tmp_path_factory.mktemp("trainer")) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def on_two_ranks(local_ray, ranks):
    return lambda *call: local_ray.get([rank.run.remote(*call) for rank in ranks])
