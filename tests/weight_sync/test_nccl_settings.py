import contextlib
import json

import pytest
import ray
import torch
from torch import distributed as dist

from rollout import PlacementError, RolloutActor, RolloutPool, WeightSyncError
from rollout.common.deadline import Deadline
from rollout.common.failures import StepError
from rollout.distributed.network import ONE_NODE
from rollout.distributed.process_group import GroupInitInfo
from rollout.distributed.tensor_parallel import DistributedTPGroup
from rollout.weight_sync import transports
from rollout.weight_sync.transports import Endpoint, Receiver, TransportCache

from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model

CUMEM = "NCCL_CUMEM_ENABLE"


@pytest.fixture
def invite(monkeypatch):
    """Gives the transport by which a trainer on GPU 0 would reach a worker, given the setting of each."""
    monkeypatch.setattr(transports, "gpu_uuid", lambda device: f"GPU-{device.index}")

    def use(value):
        monkeypatch.delenv(CUMEM, raising=False) if value is None else monkeypatch.setenv(CUMEM, value)

    def invite(trainer, worker, gpu=1, busy=False):
        use(worker)
        receiver = Receiver(Endpoint.of(torch.device("cuda", gpu)), nccl_busy=busy)
        use(trainer)
        with contextlib.closing(TransportCache()) as cache:
            (init_info,) = cache.invite([receiver], ONE_NODE, torch.device("cuda", 0))
        return init_info.transport if init_info else "ipc"

    return invite


@pytest.mark.parametrize(("trainer", "worker"), [("0", None), (None, "0"), ("1", "0"), ("true", "1"), ("-1", None)])
def test_a_trainer_and_a_worker_that_differ_in_cumem_form_no_nccl_group(invite, trainer, worker):
    message = f"{CUMEM} is {trainer or 'unset'} in the trainer and {worker or 'unset'} in the worker on GPU-1"
    with pytest.raises(StepError, match=message):
        invite(trainer, worker)
    assert (invite(trainer, worker, gpu=0), invite(trainer, worker, busy=True)) == ("ipc", "gloo")


@pytest.mark.parametrize(("trainer", "worker"), [("0", "0"), (None, "1"), ("", None), ("-2", "1"), ("false", "0")])
def test_values_that_mean_the_same_to_nccl_pass(invite, trainer, worker):
    assert invite(trainer, worker) == "nccl"


def test_nccl_s_configuration_file_counts_where_the_variable_is_unset(invite, monkeypatch, tmp_path):
    (tmp_path / "nccl.conf").write_text(f"#{CUMEM}=1\nNCCL_DEBUG=WARN\n{CUMEM}=0\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    assert invite(None, "0") == "nccl"
    with pytest.raises(StepError, match="is 0 in the trainer and 1 in"):
        invite(None, "1")


def test_the_ranks_of_a_replica_compare_cumem(monkeypatch):
    monkeypatch.setenv(CUMEM, "0")
    store = dist.HashStore()
    store.set(f"team/host/{CUMEM}/1", json.dumps(None))
    tp_group = DistributedTPGroup(
        GroupInitInfo("team", "nccl", ONE_NODE, 0, 0, 2), torch.device("cpu"), Deadline(5), store
    )
    with pytest.raises(PlacementError, match=f"{CUMEM} is 0 in rank 0 and unset in rank 1"):
        tp_group.connect(5)


@pytest.mark.gpu
def test_an_actor_with_another_cumem_refuses_an_update_and_keeps_its_weights(local_ray, model, folder):
    apart = {"env_vars": {"NCCL_HOSTID": "another", "NCCL_IB_DISABLE": "1", CUMEM: "0"}}
    actor = RolloutActor.options(runtime_env=apart).remote(folder, devices=[0], max_num_seqs=4, kv_cache_bytes=1 << 24)
    with RolloutPool.from_actors([actor]) as pool:
        with pytest.raises(WeightSyncError, match=f"{CUMEM} is .* in the trainer and 0 in the worker"):
            pool.update_weights(tiny_model(seed=1).cuda(), timeout=60)
        assert_matches_oracle(model, pool.generate(random_prompts(20, 7), fixed(4)))
    ray.kill(actor)
