import os
import pickle
import signal
import threading

import pytest
import ray
import torch

from rollout import (
    ConfigError,
    Device,
    Engine,
    InvalidRequestError,
    LoadError,
    NotReadyError,
    PlacementError,
    RolloutActor,
    RolloutPool,
    WeightSyncError,
    WorkerDiedError,
)
from rollout.cluster.placement import PlacementArgs
from rollout.cluster.reservation import Reservation
from rollout.weight_sync.buckets import BUCKET_BYTES

from .buckets import SMALL_BUCKET
from .models import assert_matches_oracle, assert_top_k_matches_oracle, fixed, random_prompts, tiny_model, tokens_of
from .processes import LOOPBACK, addresses, family, wait_until_gone
from .waiting import wait_for

pytestmark = pytest.mark.any_device
PROMPTS = random_prompts(40, 7, 20, 33)


@pytest.fixture(scope="module")
def shared_pool(local_ray, checkpoint):
    def loader(context):
        return tiny_model(seed=context.options["seed"]).state_dict()

    devices = ["cpu", Device("cpu", node=ray.util.get_node_ip_address())]
    with RolloutPool(checkpoint()[1], devices=devices, loader=loader, loader_options={"seed": 0}, seed=1) as pool:
        assert_matches_oracle(checkpoint()[0], pool.generate(PROMPTS, fixed(4)))
        yield pool


@pytest.fixture
def pool(shared_pool, model):
    """Two replicas on the CPU, with the weights of `model`."""
    shared_pool.update_weights(model, version=0)
    return shared_pool


def test_replicas_share_the_work_keep_groups_together_and_do_not_change_the_samples(pool, model, folder):
    def tokens_per_replica():
        return [ray.get(actor.stats.remote())["generated_tokens"] for actor in pool._actors]

    before, prefilled = tokens_per_replica(), pool.stats()["prefill_tokens"]
    prompts = random_prompts(33, 33, seed=4) * 3
    outputs = pool.generate(prompts, fixed(8))
    assert [after - earlier for after, earlier in zip(tokens_per_replica(), before, strict=True)] == [24, 24]
    assert pool.stats()["prefill_tokens"] - prefilled == 2 * 32
    assert_matches_oracle(model, outputs)
    with Engine(folder, device="cpu") as engine:
        assert tokens_of(engine.generate(prompts, fixed(8))) == tokens_of(outputs)


def test_later_turns_go_to_the_replica_that_has_the_earlier_ones(pool, model):
    firsts = pool.generate(random_prompts(*[200] * 4, seed=5), fixed(20, n=2))
    turns = [first.prompt_token_ids + sample.token_ids + [3, 4] for first in firsts[1:] for sample in first.outputs]
    before = pool.stats()["cached_tokens"]
    assert_matches_oracle(model, pool.generate(turns, fixed(4)))
    assert pool.stats()["cached_tokens"] - before == 6 * 208  # every full page of 220 tokens


def test_workers_say_where_they_run(pool):
    workers = pool.workers()
    assert [(w.replica, w.rank, w.device, w.uuid) for w in workers] == [(0, 0, "cpu", None), (1, 0, "cpu", None)]
    assert {w.node for w in workers} == {ray.get_runtime_context().get_node_id()}
    assert len({os.getpid(), *(w.pid for w in workers)}) == 3


def test_an_update_reaches_every_replica_over_a_private_group_on_loopback(pool, small_buckets):
    new, environment = tiny_model(seed=1), dict(os.environ)
    report = pool.update_weights(new)
    assert (report.version, report.transport, pool.weight_version) == (1, "gloo", 1)
    assert report.num_bytes == sum(parameter.nbytes for parameter in new.parameters())
    assert_matches_oracle(new, pool.generate(PROMPTS, fixed(4)))
    assert not torch.distributed.is_initialized()
    assert dict(os.environ) == environment
    assert set() < addresses(family()) <= LOOPBACK


def test_bad_input_keeps_its_error_type_and_the_pool_goes_on(pool, model, monkeypatch):
    with pytest.raises(InvalidRequestError, match="prompt 1"):
        pool.generate([[5], []])
    with pytest.raises(WeightSyncError, match="model.norm.weight has shape"):
        pool.update_weights(model.state_dict() | {"model.norm.weight": torch.ones(3)})
    assert_matches_oracle(model, pool.generate(PROMPTS, fixed(4)))

    monkeypatch.setitem(BUCKET_BYTES, "cpu", SMALL_BUCKET)
    with pytest.raises(WeightSyncError, match="missing model.norm.weight"):
        pool.update_weights(item for item in model.named_parameters() if item[0] != "model.norm.weight")
    with pytest.raises(NotReadyError, match="full update"):
        pool.generate(PROMPTS)
    pool.update_weights(model)
    assert_matches_oracle(model, pool.generate(PROMPTS, fixed(4)))


def test_a_worker_that_stops_answering_fails_an_update_by_its_deadline(pool, model):
    pid = pool.workers()[1].pid

    def stopping():
        os.kill(pid, signal.SIGSTOP)
        yield from model.named_parameters()

    try:
        with pytest.raises(WeightSyncError, match="timed out"):
            pool.update_weights(stopping(), timeout=2)
    finally:
        os.kill(pid, signal.SIGCONT)
    pool.update_weights(model, timeout=60)
    assert_matches_oracle(model, pool.generate(PROMPTS, fixed(4)))


def test_a_pickled_copy_drives_the_same_replicas_with_samples_of_its_own(pool):
    new = tiny_model(seed=2)
    with pickle.loads(pickle.dumps(pool)) as one, pickle.loads(pickle.dumps(pool)) as other:
        unseeded = [tokens_of(copy.generate(PROMPTS, fixed(8, seed=None))) for copy in (one, other)]
        assert unseeded[0] != unseeded[1]
        updates = [threading.Thread(target=copy.update_weights, args=[new]) for copy in (one, other)]
        for method in (threading.Thread.start, threading.Thread.join):
            for update in updates:
                method(update)
    assert pool.weight_version == 2
    assert_matches_oracle(new, pool.generate(PROMPTS, fixed(4)))


def test_abort_all_reaches_every_replica_and_leaves_other_handles_alone(pool):
    with pickle.loads(pickle.dumps(pool)) as copy:
        spared = copy.submit(PROMPTS[0], fixed(100))
        futures = [pool.submit(prompt, fixed(900, n=8)) for prompt in PROMPTS]
        pool.abort_all()
        assert {sample.finish_reason for future in futures for sample in future.result().outputs} == {"abort"}
        assert spared.result().outputs[0].finish_reason == "length"


def test_replicas_on_different_versions_serve_nothing_until_a_full_update(pool, model):
    with RolloutPool.from_actors(pool._actors[:1]) as half:
        half.update_weights(tiny_model(seed=1))
    with RolloutPool.from_actors(pool._actors) as both:
        with pytest.raises(NotReadyError, match=r"versions \[0, 1\]"):
            both.generate(PROMPTS)
        with pytest.raises(WeightSyncError, match="only a full update"):
            both.update_weights({}, partial=True)
        both.update_weights(model)
        assert_matches_oracle(model, both.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"devices": [99]}, PlacementError, r"device 99 does not exist: node \w+ has \d+ GPUs"),
        ({"devices": [-1]}, PlacementError, "device -1 does not exist"),
        ({"devices": ["GPU-absent"]}, PlacementError, "'GPU-absent' does not exist"),
        ({"devices": ["cuda:99"]}, PlacementError, "'cuda:99' does not exist"),
        ({"devices": ["0,1"]}, PlacementError, "'0,1' is none of"),
        ({"devices": []}, PlacementError, "empty"),
        ({"devices": [Device(0, node="nowhere")]}, PlacementError, "node 'nowhere' matches 0"),
        ({"tensor_parallel_size": 0}, ConfigError, "tensor_parallel_size"),
        ({"devices": ["cpu"] * 3, "tensor_parallel_size": 2}, PlacementError, "3 devices make no whole replicas"),
        ({"bundles": [0]}, ConfigError, "bundles needs a placement_group"),
        ({"placement_group": "mine"}, ConfigError, "must be a Ray placement group"),
        ({"group": 0}, ConfigError, "must be a torch process group"),
        ({"device": "cpu"}, ConfigError, "unknown option 'device'"),
        ({"loader_options": {"lock": threading.Lock()}}, ConfigError, "picklable"),
    ],
)
def test_bad_placement_is_refused_before_any_actor_starts(local_ray, folder, arguments, error, message):
    with pytest.raises(error, match=message):
        RolloutPool(folder, **arguments)


def test_a_failed_start_names_its_cause_and_leaves_no_worker(local_ray, folder):
    def broken(context):
        raise OSError(f"no such checkpoint in {os.getpid()}")

    with pytest.raises(LoadError, match="broken.* OSError: no such checkpoint") as caught:
        RolloutPool(folder, devices="cpu", loader=broken)
    wait_until_gone(int(str(caught.value).split()[-1]))


def test_closing_stops_the_workers(local_ray, model, folder):
    with RolloutPool(folder, max_num_seqs=4) as pool:
        (worker,) = pool.workers()
        assert worker.device == ("cuda:0" if torch.cuda.is_available() else "cpu")
        assert_matches_oracle(model, pool.generate(PROMPTS, fixed(4)))
    pool.close()
    wait_until_gone(worker.pid)
    with pytest.raises(NotReadyError, match="closed"):
        pool.generate(PROMPTS)


def test_an_actor_serves_alone_or_in_a_pool_and_its_death_is_an_error(local_ray, model, folder):
    actor = RolloutActor.remote(folder)
    ray.get(actor.ready.remote())
    assert_matches_oracle(model, ray.get(actor.generate.remote(PROMPTS, fixed(4))))
    with pytest.raises(InvalidRequestError, match="prompt 0"):
        ray.get(actor.generate.remote([[]]))
    assert_top_k_matches_oracle(model, PROMPTS, ray.get(actor.score_top_k.remote(PROMPTS, 3)))
    new = tiny_model(seed=1)
    with RolloutPool.from_actors([actor]) as pool:
        pool.update_weights(new)
    assert_matches_oracle(new, ray.get(actor.generate.remote(PROMPTS, fixed(4))))

    other = RolloutActor.remote(folder, config={"rope_theta": 100.0})
    with pytest.raises(ConfigError, match=r"replica . has rope_parameters.rope_theta=.*, but replica . has"):
        RolloutPool.from_actors([actor, other])
    ray.kill(other)

    cancelled = actor.generate.remote([[5]], fixed(1000, n=4096))
    wait_for(lambda: ray.get(actor.stats.remote())["running_sequences"])
    ray.cancel(cancelled)
    wait_for(lambda: not ray.get(actor.stats.remote())["running_sequences"])

    aborted = actor.generate.remote([[5]], fixed(1000, n=4096))
    wait_for(lambda: ray.get(actor.stats.remote())["running_sequences"])
    ray.get(actor.abort_all.remote())
    assert ray.get(aborted)[0].outputs[-1].finish_reason == "abort"

    with RolloutPool.from_actors([actor]) as pool:
        future, stream = pool.submit([5], fixed(1000, n=256)), pool.stream([5], fixed(1000, n=256))
        os.kill(ray.get(actor.workers.remote())[0].pid, signal.SIGKILL)
        for call in (
            future.result,
            lambda: list(stream),
            lambda: pool.generate(PROMPTS),
            lambda: pool.update_weights(new),
        ):
            with pytest.raises(WorkerDiedError):
                call()


@pytest.mark.gpu
def test_a_gpu_is_named_by_id_uuid_or_torch_device_and_can_be_shared_with_the_trainer(local_ray, folder):
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    forms = [0, "cuda:0", torch.device("cuda", 0), uuid]
    assert {site.gpu for (site,) in PlacementArgs(forms, share_gpus_for_tests=True).plan(Reservation())} == {uuid}
    actor = RolloutActor.remote(folder, devices=[uuid], max_num_seqs=4)
    with RolloutPool.from_actors([actor]) as pool:
        assert pool.workers()[0].uuid == uuid
        new = tiny_model(seed=1).cuda()
        assert pool.update_weights(new).transport == "ipc"
        assert_matches_oracle(new, pool.generate(PROMPTS, fixed(4)))
    ray.kill(actor)
