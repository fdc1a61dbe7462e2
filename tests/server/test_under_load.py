"""Many requests, requests that a fuzzer makes up, and weight updates in between."""

import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import rollout
from rollout.server import serve

from ..models import oracle_logprobs, tiny_model
from ..processes import run_program, run_python
from .client import Client

pytestmark = pytest.mark.slow


def answered(client, requests, concurrency):
    return int(run_python(Path(__file__).with_name("load.py"), client.url, requests, concurrency))


def test_5000_concurrent_requests_lose_none(client):
    assert answered(client, 5000, 5000) == 5000


@pytest.fixture
def less_overhead():
    """Otherwise a quarter of the time goes to scanning torch's modules for garbage, and to threads that spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)


@pytest.mark.timeout(1800)
def test_memory_is_flat_over_100000_requests(client, less_overhead):
    """A leak of one object, or of 200 bytes, for each request would show."""

    def held_after(requests):
        assert answered(client, requests, 128) == requests
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # what malloc holds unused swings by 15 MB
        return psutil.Process().memory_info().rss, sys.getallocatedblocks()

    (memory, objects), (later_memory, later_objects) = held_after(10_000), held_after(100_000)
    print(f"{memory / 2**20:.0f} MiB, then {later_memory / 2**20:.0f} MiB; {later_objects - objects} more objects")
    assert later_memory - memory < 20e6 and later_objects - objects < 20_000


def test_schemathesis_finds_no_server_error(checkpoint, engine, tmp_path):
    """The small context and queue keep the requests short that it gets right."""
    with (
        rollout.Engine(checkpoint()[1], device="cpu", tokenizer=engine.tokenizer, max_model_len=96) as small,
        serve(small, max_queued_samples=16) as server,
    ):
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        options = ["--checks", "not_a_server_error", "--max-examples", 100, "--seed", 0, "--no-color"]
        output = run_program(*command, *options, "--suppress-health-check", "all", cwd=tmp_path)
        print(output)
        assert small.stats()["generated_tokens"], output


def test_a_trainer_updates_its_pool_while_a_harness_generates(local_ray, model, folder):
    models = [model, tiny_model(seed=1)]
    with (
        rollout.RolloutPool(folder, devices=["cpu", "cpu"], max_model_len=64) as pool,
        serve(pool) as server,
        Client(server.url) as client,
        ThreadPoolExecutor(8) as threads,
    ):
        answers = threads.map(lambda _: client.generate([5, 6], max_tokens=20, logprobs=0), range(64))
        choices = [next(answers)["choices"][0]]
        pool.update_weights(models[1])
        choices += [answer["choices"][0] for answer in (*answers, client.generate([5, 6], logprobs=0))]
    assert (choices[0]["weight_versions"][0], choices[-1]["weight_versions"][0]) == (0, 1)
    for choice in choices:
        (version,) = set(choice["weight_versions"])
        logprobs = torch.tensor([entry["logprob"] for entry in choice["logprobs"]["content"]])
        expected = oracle_logprobs(models[version], [5, 6, *choice["token_ids"]])[1:]
        torch.testing.assert_close(logprobs, expected, rtol=0, atol=1e-4)
