"""Five ways in which multi-GPU engines have failed their users. Without a GPU, they run on fake ones and gloo."""

import math
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import ray
import torch
from tokenizers import Tokenizer, models
from torch import distributed as dist
from transformers import PreTrainedTokenizerFast

from rollout import ConfigError, Device, Engine, PlacementError, RolloutPool
from rollout.cluster.gpus import inventory
from rollout.cluster.nodes import on_node, own_node

from .clusters import live_actors
from .models import assert_matches_oracle, fixed, random_prompts, tiny_model, tokens_of
from .processes import LOOPBACK, addresses, family, is_gone, python, run_python, wait_until_gone
from .server.client import Client
from .waiting import wait_for

pytestmark = pytest.mark.any_device
ON_GPU = torch.cuda.is_available()
PROMPTS = random_prompts(40, 7)
OPTIONS = {"max_num_seqs": 4, "kv_cache_bytes": 1 << 24, "share_gpus_for_tests": ON_GPU}
fake_gpus = pytest.mark.skipif(ON_GPU, reason="needs the cluster of fake GPUs")


@pytest.fixture(scope="module")
def gpus(request):
    """The UUIDs of this node's first two GPUs; a real one stands for both."""
    request.getfixturevalue("local_ray" if ON_GPU else "cluster")
    return inventory()[0][:1] * 2 if ON_GPU else ["GPU-a0", "GPU-a1"]


def expected_tokens(folder):
    with Engine(folder, device="cpu") as engine:
        return tokens_of(engine.generate(PROMPTS, fixed(4)))


@pytest.mark.slow
@fake_gpus
def test_a_pool_serves_in_a_web_app_across_a_reload(folder, tmp_path):
    def ask():
        with Client(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
            (sample,) = client.generate(PROMPTS[0], max_tokens=4, ignore_eos=True, seed=0)["choices"]
            return {"tokens": sample["token_ids"], "pids": client.ask("/pids")}

    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = ["--fd", listener.fileno(), "--reload", "--reload-dir", tmp_path, "--app-dir", "examples"]
        with python(
            "-m", "uvicorn", "tests.web_app:app", *arguments, fds=[listener.fileno()], MODEL=str(folder)
        ) as app:
            first = ask()
            assert addresses(family(app.pid)) <= LOOPBACK
            wait_for(lambda: (tmp_path / "edited.py").touch() or all(map(is_gone, first["pids"])))
            second = ask()
            assert [first["tokens"]] == [second["tokens"]] == expected_tokens(folder)[0]
            assert len({*first["pids"], *second["pids"]}) == 4
            app.send_signal(signal.SIGINT)
            assert app.wait(120) == 0
            wait_until_gone(*second["pids"])


def generate_from_a_thread(folder, address):
    os.environ["RAY_ADDRESS"] = address
    with ThreadPoolExecutor() as threads:
        pool = threads.submit(RolloutPool, folder, devices=[0, 1], tensor_parallel_size=2).result()
    with pool:
        return pool.generate(PROMPTS, fixed(4))


@pytest.mark.slow
@fake_gpus
def test_a_pool_starts_from_a_thread_of_a_spawned_child(cluster, model, folder):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        assert_matches_oracle(model, child.submit(generate_from_a_thread, folder, cluster.address).result())


@ray.remote(num_cpus=0, runtime_env={"env_vars": {"CUDA_VISIBLE_DEVICES": ""}})
class BlindTrainer:
    def generate(self, folder, **options):
        assert not torch.cuda.is_available()
        with RolloutPool(folder, loader="tests.eager_loader:load", **options) as pool:
            return pool.generate(PROMPTS, fixed(4))


def test_a_loader_may_ask_for_its_gpu_at_import_even_if_the_caller_sees_none(gpus, model, folder):
    trainer = BlindTrainer.options(scheduling_strategy=on_node(own_node())).remote()
    placement = {"devices": [0, 0] if ON_GPU else [1, 0], "tensor_parallel_size": 2}
    call = trainer.generate.remote(folder, loader_options={"gpus": gpus[::-1]}, **placement, **OPTIONS)
    assert_matches_oracle(model, ray.get(call))
    with pytest.raises(
        PlacementError, match=rf"does not exist: node \w+ has {len(inventory()[0]) if ON_GPU else 2} GPUs"
    ):
        ray.get(trainer.generate.remote(folder, devices=range(16), tensor_parallel_size=4))


def test_two_models_run_side_by_side_beside_the_caller_s_own_group(gpus, checkpoint, request, monkeypatch):
    (first, first_folder), (second, second_folder) = checkpoint("llama"), checkpoint("qwen3")
    third = Device(gpus[0]) if ON_GPU else Device("GPU-b1", request.getfixturevalue("cluster").b)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    environment = dict(os.environ)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    with (
        RolloutPool(first_folder, devices=gpus, tensor_parallel_size=2, **OPTIONS) as two_way,
        RolloutPool(second_folder, devices=[third], **OPTIONS) as one_way,
    ):
        assert [worker.uuid for worker in two_way.workers() + one_way.workers()] == [*gpus, third.gpu]
        futures = [pool.submit(PROMPTS[0], fixed(8)) for pool in (two_way, one_way)]
        assert_matches_oracle(first, [futures[0].result()])
        assert_matches_oracle(second, [futures[1].result()])
        two_way.update_weights(new := tiny_model("llama", seed=1))
        assert_matches_oracle(new, two_way.generate(PROMPTS, fixed(4)))
        assert_matches_oracle(second, one_way.generate(PROMPTS, fixed(4)))
    dist.all_reduce(total := torch.ones(1))
    assert (total.item(), dist.get_world_size(), dict(os.environ)) == (1, 1, environment)


CLIENT = """
import pickle, sys
import ray
from rollout import Device, RolloutPool
from rollout.cluster.local_ray import kept_local
from tests.models import fixed, random_prompts, tiny_model
from tests.streams import assert_add_up

address, folder, first, second, results = sys.argv[1:]
with kept_local():
    ray.init(address)
prompts, loader = random_prompts(40, 7), lambda context: tiny_model().state_dict()
with RolloutPool(folder, devices=[Device(1, second), Device(0, first)], tensor_parallel_size=2, loader=loader) as pool:
    before = pool.generate(prompts, fixed(4))
    deltas = list(stream := pool.stream(prompts[0], fixed(20, n=2)))
    assert_add_up(deltas, stream.result())
    before.append(stream.result())
    pool.update_weights(tiny_model(seed=1))
    with pickle.loads(pickle.dumps(pool)) as copy, open(results, "wb") as file:
        pickle.dump((pool.workers(), before, copy.generate(prompts, fixed(4))), file)
"""


@fake_gpus
def test_a_ray_client_drives_a_replica_that_spans_two_nodes(cluster, model, folder, tmp_path):
    run_python("-c", CLIENT, cluster.client_address, folder, cluster.a, cluster.b, tmp_path / "results")
    workers, before, after = pickle.loads((tmp_path / "results").read_bytes())
    assert [(worker.node, worker.uuid) for worker in workers] == [(cluster.b, "GPU-b1"), (cluster.a, "GPU-a0")]
    assert_matches_oracle(model, before)
    assert_matches_oracle(tiny_model(seed=1), after)
    wait_until_gone(*(worker.pid for worker in workers))


@pytest.fixture(scope="module")
def odd_node(cluster):
    """It has little memory, and is told to use a network interface that it lacks."""
    return cluster.add_node("c", variables={"GLOO_SOCKET_IFNAME": "absent0"}, memory=1 << 28)


@pytest.mark.slow
@fake_gpus
def test_a_folder_that_one_node_lacks_is_named_with_that_node(cluster, folder, tmp_path):
    node = cluster.add_node("d", variables={"HOME": str(tmp_path)})
    shutil.copytree(folder, tmp_path / "model-of-node-d")
    with pytest.raises(ConfigError, match=f"rank 1 on GPU-a0 of node {cluster.a}: .*model-of-node-d' is not a folder"):
        RolloutPool("~/model-of-node-d", devices=[Device(0, node), 0], tensor_parallel_size=2)
    wait_for(lambda: not live_actors())


@fake_gpus
def test_host_memory_is_checked_for_each_node(cluster, odd_node, folder):
    devices = [0, 1, Device(0, odd_node), Device(1, odd_node)]
    with pytest.raises(PlacementError, match=rf"node {odd_node}: .* needs 0.19 GiB of host memory .* is 0.12 GiB"):
        RolloutPool(folder, devices=devices, kv_cache_bytes=200_000_000)
    wait_for(lambda: not live_actors())


@ray.remote(num_cpus=0)
def start_pool(folder, **options):
    RolloutPool(folder, **options)


def test_a_group_that_does_not_form_is_explained_and_stops_all_ranks(gpus, folder, request):
    if ON_GPU:
        task = start_pool.options(runtime_env={"env_vars": {"NCCL_SOCKET_IFNAME": "absent0"}})
        devices, place = gpus, rf"rank \d on {gpus[0]} of node {own_node()}"
        message = rf"(?s){place}: nccl failed among 2 ranks: .*NCCL.*Try: set NCCL_DEBUG=INFO.*rollout doctor"
    else:
        task, node = start_pool, request.getfixturevalue("odd_node")
        devices = [Device(0, request.getfixturevalue("cluster").a), Device(1, node)]
        message = rf"(?s)rank 1 on GPU-c1 of node {node}: gloo failed among 2 ranks: .*absent0.*Try: set GLOO_SOCKET"
    with pytest.raises(PlacementError, match=message):
        ray.get(task.remote(folder, devices=devices, tensor_parallel_size=2, **OPTIONS))
    wait_for(lambda: not live_actors())


def test_ids_beyond_the_tokenizer_are_never_sampled_by_any_rank_once_they_are_banned(gpus, model, folder):
    words = models.WordLevel({f"w{index}": index for index in range(200)}, unk_token="w0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    with RolloutPool(folder, devices=gpus, tensor_parallel_size=2, tokenizer=tokenizer, **OPTIONS) as pool:
        unbanned = pool.generate(PROMPTS, fixed(40, n=4, temperature=5.0))
        ban = dict.fromkeys(range(len(tokenizer), model.config.vocab_size), -math.inf)
        outputs = pool.generate(PROMPTS, fixed(40, n=4, temperature=5.0, logit_bias=ban))
    assert max(token for group in tokens_of(unbanned) for sample in group for token in sample) >= 200
    assert 160 < max(token for group in tokens_of(outputs) for sample in group for token in sample) < 200
    assert_matches_oracle(model, outputs)
