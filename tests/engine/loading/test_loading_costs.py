"""What a load costs in host memory and in pages read, and its way to the device."""

import json
import os
import threading
from pathlib import Path

import pytest
import torch

from rollout.engine.loading.formats import upload
from rollout.weights.regions import Region, WeightSlice

from ...models import tiny_model
from ...processes import run_fresh_python

SIZES = {"vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
LARGEST = 4096 * 1024 * 2

MEASURE = """
import json, sys
import psutil, torch
from rollout import LoadContext
from rollout.engine.loading.checkpoint import Checkpoint
from rollout.engine.loading.config import load_config
from rollout.engine.loading.loaders import load_weights
from rollout.weights.store import WeightWriter, Weights
from rollout.engine.models.registry import choose_model
from rollout.distributed.tensor_parallel import TPGroup

def anonymous():
    return next(1024 * int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("RssAnon"))

def measure(rank, size, options):
    team = TPGroup()
    team.rank, team.size = rank, size
    weights = Weights(choose_model(config, "auto", torch.float32, cpu, team).layout, torch.float32, cpu)
    context = LoadContext(checkpoint.name, config, cpu, torch.float32, rank, size, options)
    peak = before = anonymous()
    mapped, write = 0, WeightWriter.write

    def watched(*arguments):
        nonlocal peak, mapped
        write(*arguments)
        peak = max(peak, anonymous())
        if arguments[1].name == last:
            maps = psutil.Process().memory_maps()
            mapped = sum(region.rss for region in maps if region.path.startswith(sys.argv[1]))

    WeightWriter.write = watched
    load_weights("auto", checkpoint, context, weights)
    WeightWriter.write = write
    return {"anonymous": peak - before, "mapped": mapped}

checkpoint, cpu, last = Checkpoint(sys.argv[1]), torch.device("cpu"), "model.norm.weight"
config = load_config(checkpoint, None)
import torch.distributed.checkpoint
cases = {"whole": (0, 1, {}), "half": (1, 2, {}), "bin": (0, 1, {"path": "policy.pt"}), "dcp": (0, 1, {"path": "dcp"})}
print(json.dumps({name: measure(*case) for name, case in cases.items()}))
"""


def cache_in_small_pages(path):
    """Linux may cache a file that was just written in pieces of megabytes, and then maps those whole."""
    with path.open("rb", buffering=0) as file:
        os.fsync(file.fileno())
        for advice in (os.POSIX_FADV_DONTNEED, os.POSIX_FADV_RANDOM):
            os.posix_fadvise(file.fileno(), 0, 0, advice)
        while file.read(1 << 20):
            pass


@pytest.fixture(scope="module")
def costs(tmp_path_factory):
    from torch.distributed import checkpoint as dcp

    model, folder = tiny_model("llama", **SIZES).bfloat16(), tmp_path_factory.mktemp("large")
    model.save_pretrained(folder)
    cache_in_small_pages(folder / "model.safetensors")
    torch.save(model.state_dict(), folder / "policy.pt")
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "dcp", no_dist=True)
    return model, json.loads(run_fresh_python("-c", MEASURE, folder, MALLOC_MMAP_THRESHOLD_="131072"))


needs_counters = pytest.mark.skipif(
    not (status := Path("/proc/self/status")).exists() or "RssAnon" not in status.read_text(),
    reason="this kernel does not count resident pages by kind",
)


@needs_counters
@pytest.mark.parametrize("case", ["whole", "half", "bin", "dcp"])
def test_host_memory_stays_within_twice_the_largest_tensor(costs, case):
    assert costs[1][case]["anonymous"] <= 2 * LARGEST


@needs_counters
def test_a_rank_reads_only_the_pages_of_its_own_slices(costs):
    """Both ranks' columns of a matrix share its pages."""
    sizes = {name: tensor.nbytes for name, tensor in costs[0].state_dict().items()}
    by_column = sum(size for name, size in sizes.items() if "o_proj" in name or "down_proj" in name)
    assert costs[1]["whole"]["mapped"] >= sum(sizes.values())
    assert costs[1]["half"]["mapped"] <= 1.05 * (by_column + (sum(sizes.values()) - by_column) / 2)


def test_uploads_keep_their_order_and_their_bits(device, monkeypatch):
    monkeypatch.setattr(upload, "BUFFER_BYTES", 1024)
    monkeypatch.setattr(upload, "AHEAD_BYTES", 20_000)
    matrix = torch.randn(90, 70, generator=torch.Generator().manual_seed(0))
    tensors = [matrix, matrix.bfloat16()[5:, 3:40], matrix.double().T, matrix.half().view(3, 30, 70), matrix.flatten()]
    pieces = [(WeightSlice(str(index), Region.whole(tensor.shape)), tensor) for index, tensor in enumerate(tensors * 3)]
    for (piece, copy), (original, tensor) in zip(upload.upload(pieces, torch.device(device)), pieces, strict=True):
        assert piece == original and (copy.device.type, copy.dtype) == (device, tensor.dtype)
        assert torch.equal(copy.cpu(), tensor)
    assert not any(thread.name.startswith("rollout-upload") for thread in threading.enumerate())
