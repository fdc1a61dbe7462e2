"""vLLM's weight transfer, with gloo in NCCL's place. `test_vllm_trainer.py` has NCCL."""

import os
import pickle
import socket

import pytest
import requests
import torch

import rollout
from rollout.common.deadline import in_thread
from rollout.server import serve

from ...models import fixed
from ...processes import free_port
from ...waiting import wait_for
from .policies import assert_serves, saved, weights_of
from .trainers import HOST, GlooTrainer, Refused, announcement, call, get, open_store, trainer_process

PACKED = {"packed": True, "packed_buffer_size_bytes": 50_010}
NORM = "model.norm.weight"


def assert_refuses_requests(engine):
    with pytest.raises(rollout.NotReadyError, match="failed after it had begun to write"):
        engine.generate([[5, 6]], fixed(1))


def init_info(**fields):
    defaults = {"master_address": HOST, "master_port": 1, "rank_offset": 1, "world_size": 2, "backend": "gloo"}
    return {"init_info": defaults | fields}


@pytest.mark.parametrize(
    ("release", "layout", "at_init", "at_update"),
    [
        (None, "separate", {}, {}),
        ("0.26.0", "concatenated", {}, PACKED),
        ("0.34.0", "concatenated", PACKED, {}),
        ("0.35.0rc1", "aligned", PACKED, {}),
    ],
)
def test_updates_arrive_in_each_layout(engine, serving, connect, release, layout, at_init, at_update):
    trainer = connect(serving(trainer_vllm_version=release), layout, **at_init)
    # It is no weight, and leaves what follows it at an odd address.
    odd = {"model.rotary_emb.inv_freq": torch.ones(3, dtype=torch.int8)}
    assert trainer.update(odd | weights_of(1), **at_update) == 1
    assert_serves(engine, 1, version=1)
    assert trainer.update({name: each.double() for name, each in weights_of(2).items()}, "17", **at_update) == 17
    assert_serves(engine, 2, version=17)


def test_an_update_may_take_many_calls_and_repeat_the_last_names(engine, url, connect):
    trainer = connect(url)
    call(url, "/start_weight_update", {"is_checkpoint_format": True})
    for name, tensor in weights_of(1).items():
        trainer.send({name: tensor})
    assert engine.weight_version == 0
    call(url, "/finish_weight_update", {})
    assert_serves(engine, 1, version=1)
    trainer.update(weights_of(1), "a label")
    assert trainer.update(weights_of(2), names=[], dtype_names=[], shapes=[]) == 3
    assert_serves(engine, 2, version=3)


def test_a_tied_head_may_be_left_out_but_must_not_differ(engine, url, connect):
    trainer, weights = connect(url), weights_of(1)
    head = weights.pop("lm_head.weight")
    trainer.update(weights)
    assert_serves(engine, 1, version=1)
    with pytest.raises(Refused, match="400 .*lm_head.weight differs"):
        trainer.update(weights | {"lm_head.weight": -head})


@pytest.mark.parametrize(
    ("change", "fields", "message"),
    [
        ({"model.nrom.weight": torch.ones(96)}, {}, "has no weight 'model.nrom.weight'"),
        ({NORM: torch.ones(95)}, {}, r"has shape \(95,\)"),
        ({NORM: torch.ones(96, dtype=torch.int8)}, {}, "has dtype torch.int8"),
        ({}, PACKED, "two packed layouts.*--trainer-vllm-version"),
    ],
)
def test_a_refusal_leaves_the_old_weights_and_no_trainer_waiting(engine, url, connect, change, fields, message):
    trainer = connect(url)
    with pytest.raises(Refused, match=f"400 .*{message}"):
        trainer.update(weights_of(1) | change, **fields)
    with pytest.raises(Refused, match=f"409 .*{message}"):
        call(url, "/finish_weight_update")
    assert_serves(engine, 0, version=0)
    assert trainer.update(weights_of(1)) == 1


@pytest.mark.parametrize("staged", [False, True])
def test_missing_or_infinite_weights_are_never_served(folder, serving, connect, stack, staged):
    engine = stack.enter_context(rollout.Engine(folder, device="cpu", kv_cache_bytes=1 << 22, stage_updates=staged))
    trainer, lacking = connect(serving(engine)), weights_of(1)
    del lacking[NORM]
    for weights, message in ((lacking, f"missing {NORM}"), (lacking | {NORM: torch.ones(96) / 0}, "not finite")):
        with pytest.raises(Refused, match=f"400 .*{message}"):
            trainer.update(weights)
        assert_serves(engine, 0, version=0) if staged else assert_refuses_requests(engine)
    trainer.update(weights_of(1))
    assert_serves(engine, 1, version=1)


def test_calls_out_of_order_are_refused(engine, url, connect):
    with pytest.raises(Refused, match="409 no trainer is connected"):
        call(url, "/start_weight_update")
    trainer = connect(url)
    with pytest.raises(Refused, match="409 no weight update is open"):
        trainer.send(weights_of(1))
    call(url, "/start_weight_update")
    with pytest.raises(Refused, match="409 a weight update is open"):
        call(url, "/sleep")
    trainer.update(weights_of(1))  # which gives the open one up
    call(url, "/shutdown_weight_transfer_engine")
    with pytest.raises(Refused, match="409 .*connect again"):
        call(url, "/start_weight_update")
    assert_serves(engine, 1, version=1)


def test_an_update_reaches_a_sleeping_engine(engine, url, connect):
    call(url, "/sleep?level=2")
    trainer = connect(url)
    call(url, "/wake_up?tags=weights")
    trainer.update(weights_of(1))
    assert get(url, "/is_sleeping") == {"is_sleeping": True}
    call(url, "/wake_up?tags=kv_cache")
    assert_serves(engine, 1, version=1)


def test_a_killed_trainer_is_followed_by_a_new_one_at_its_port(engine, url, connect, tmp_path):
    with trainer_process(GlooTrainer) as first:
        first("connect", url, port=(port := free_port()))
        first("stall_halfway", saved(weights_of(1), tmp_path))
        first.process.kill()
        assert_refuses_requests(engine)
    connect(url, port=port).update(weights_of(2))
    assert_serves(engine, 2, version=1)


@pytest.mark.slow
def test_a_new_trainer_replaces_one_that_is_stuck_and_one_that_never_came(engine, url, connect):
    connect(url).stall_halfway(weights_of(1))
    with socket.create_server((HOST, 0)) as silent:
        absent = in_thread(call, url, "/init_weight_transfer_engine", init_info(master_port=silent.getsockname()[1]))
        with silent.accept()[0]:
            connect(url).update(weights_of(2))
            with pytest.raises(Refused, match="409 .*another trainer has asked to connect"):
                absent.result()
    assert_serves(engine, 2, version=1)


@pytest.mark.slow
def test_a_trainer_that_hangs_up_frees_the_engine(engine, url, connect):
    connect(url)
    call(url, "/start_weight_update")
    with pytest.raises(requests.Timeout):
        requests.post(f"{url}/update_weights", json={"update_info": announcement(weights_of(1))}, timeout=0.3)
    assert_serves(engine, 0, version=0)


def test_closing_the_server_ends_an_open_update(engine, connect):
    with serve(engine, control=True) as server:
        connect(server.url)
        call(server.url, "/start_weight_update")
    assert engine.update_weights(weights_of(1), timeout=30).version == 1


@pytest.mark.slow
def test_every_wait_ends_by_the_deadline(engine, serving, connect):
    url = serving(control_timeout=3)
    with pytest.raises(Refused, match="409 .*timed out.*the trainer's store"):
        call(url, "/init_weight_transfer_engine", init_info(master_port=free_port()))
    trainer = connect(url)
    call(url, "/start_weight_update")
    with pytest.raises(Refused, match="409 .*timed out"):
        trainer.announce(weights_of(1)).result()
    assert_serves(engine, 0, version=0)

    trainer = connect(url)
    call(url, "/start_weight_update")
    trainer.send(weights_of(1))
    assert_refuses_requests(engine)
    with pytest.raises(Refused, match="409 .*control_timeout=3"):
        call(url, "/finish_weight_update")
    trainer.update(weights_of(2))
    assert_serves(engine, 2, version=1)


def test_the_pickle_in_the_store_is_not_run(url, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    answer = in_thread(call, url, "/init_weight_transfer_engine", init_info(master_port=(port := free_port())))
    (store := open_store(port, 2)).set("broadcast_from/0/0", pickle.dumps(Marker()))
    with pytest.raises(Refused, match="409 .*does not hold a pickled NCCL id"):
        answer.result()
    assert store.num_keys() and not (tmp_path / "ran").exists()


def test_bad_requests_are_refused_at_once(url, serving):
    for fields, message in (
        ({"backend": "nccl"}, "NCCL needs GPUs"),
        ({"rank_offset": 2}, "no room for 1 workers"),
        ({"rank_offset": 0}, "rank_offset"),
        ({"master_port": None}, "give either"),
        ({"master_address": None, "master_port": None, "nccl_unique_id_b64": "AAAA"}, "128 bytes"),
        ({"packed": True}, "two packed layouts"),
    ):
        with pytest.raises(Refused, match=f"400 .*{message}"):
            call(url, "/init_weight_transfer_engine", init_info(**fields))
    with pytest.raises(Refused, match="400 .*since 0.28, but .* is 0.26"):
        call(serving(trainer_vllm_version="0.26"), "/init_weight_transfer_engine", init_info(packed=True))
    for fields, message in (
        ({"dtype_names": ["load"]}, "not the name of a torch dtype"),
        ({"shapes": []}, "equally long"),
        ({"shapes": [[1 << 62, 1 << 62]]}, "as large as"),
        ({"ipc_handles_pickled": ""}, "ipc_handles_pickled"),
    ):
        with pytest.raises(Refused, match=f"400 .*{message}"):
            call(url, "/update_weights", {"update_info": announcement({NORM: torch.ones(96)}) | fields})


@pytest.mark.slow
@pytest.mark.parametrize("staged", [False, True])
def test_every_rank_of_every_replica_gets_the_update(local_ray, folder, connect, staged):
    options = {"tensor_parallel_size": 2, "kv_cache_bytes": 1 << 22, "stage_updates": staged}
    with (
        rollout.RolloutPool(folder, devices=["cpu"] * 4, **options) as pool,
        serve(pool, control=True, trainer_vllm_version="0.36.0") as server,
    ):
        url = server.url
        assert get(url, "/get_world_size") == {"world_size": 4}
        assert get(url, "/get_world_size?include_dp=false") == {"world_size": 2}
        trainer = connect(url, "aligned", **PACKED)
        with pytest.raises(Refused, match="400 .*has shape"):
            trainer.update(weights_of(1) | {NORM: torch.ones(95)})
        call(url, "/pause?mode=keep")
        trainer.update(weights_of(1))
        call(url, "/resume")
        assert_serves(pool, 1, version=1)
        assert all(stats["generated_tokens"] for stats in pool.replica_stats().values())

        os.kill(lost := pool.workers()[-1].pid, 9)
        wait_for(lambda: len(pids := [worker.pid for worker in pool.workers()]) == 4 and lost not in pids)
        with pytest.raises(Refused, match="409 .*a worker has been lost.*connect again"):
            trainer.update(weights_of(2))
        connect(url).update(weights_of(2))
        assert pool.stats()["serving_replicas"] == 2
        assert_serves(pool, 2, version=2)
