import contextlib
import functools
import os
import sys

import pytest
import ray
import torch

import rollout
from rollout.common.environment import temporary_environment

from .clusters import OneNode, TwoNodes
from .forking import fork_servers
from .processes import PATH

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported
sys.modules["fla"] = None  # if installed, its less exact kernels would stand in for the reference Qwen3.5
os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")  # some tests send from this process
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (else the tests that run alongside would starve Ray's workers)
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # they share the cores
    torch.set_num_threads(max(torch.get_num_threads() // int(workers), 1))


def pytest_addoption(parser):
    parser.addoption("--no-fork", action="store_true", help="start every process as a new interpreter")
    parser.addoption("--require-gpu", action="store_true", help="fail at once without a CUDA device")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("torch finds no CUDA device; `make test` and `make test-slow` need none")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Some tests measure the GPU's free memory, so with a GPU they run one at a time."""
    return 0 if HAS_GPU else 2


def files_that_use(fixture, items):
    return {item.path for item in items if fixture in item.fixturenames}


def pytest_itemcollected(item):
    if "triton_device" in item.fixturenames:
        item.add_marker("any_device")


def pytest_collection_modifyitems(items):
    """Files that use `local_ray` run one after the other, so that they share it."""
    sharing = files_that_use("local_ray", items)
    items.sort(key=lambda item: item.path not in sharing)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def other_processes(pytestconfig):
    """They can import the tests, and are forked."""
    forking = sys.platform == "linux" and not pytestconfig.getoption("--no-fork")
    with temporary_environment({"PYTHONPATH": PATH}), fork_servers() if forking else contextlib.nullcontext():
        yield


@pytest.fixture
def triton_device(monkeypatch):
    """A device on which ops run their Triton kernels: the GPU, or the CPU under Triton's interpreter."""
    from .fp8 import mend_the_interpreter

    mend_the_interpreter(monkeypatch)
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
def always_drafting(monkeypatch):
    """Whatever it costs, in steps of changing width, whose keys the kernels split or not."""
    from .drafters import draft_always

    draft_always(monkeypatch.setattr)


@pytest.fixture
def small_buckets(monkeypatch):
    """So that a tiny model takes many buckets, and its larger tensors are split."""
    from rollout.weight_sync.buckets import BUCKET_BYTES

    from .buckets import SMALL_BUCKET

    for kind in BUCKET_BYTES:
        monkeypatch.setitem(BUCKET_BYTES, kind, SMALL_BUCKET)


@pytest.fixture(scope="session")
def one_node():
    yield (node := OneNode())
    node.stop()


@pytest.fixture(scope="module", autouse=True)
def no_other_ray(request, one_node):
    """A process can be connected to one Ray only, and a module that does not use `local_ray` may start its own."""
    if request.path not in files_that_use("local_ray", request.session.items):
        one_node.stop()


@pytest.fixture(scope="module")
def local_ray(one_node):
    """One node, with the GPUs that it really has."""
    one_node.start()
    yield ray
    one_node.stop_unless_empty()


@pytest.fixture(scope="module")
def cluster():
    """Two nodes on loopback with two fake GPUs each. This process is connected, on the first."""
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
