"""Where workers run, on a cluster of two nodes with fake GPUs."""

import os

import pynvml
import pytest
import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from rollout import Device, PlacementError, RolloutActor, RolloutPool
from rollout.cluster.placement import PlacementArgs
from rollout.cluster.reservation import Reservation, in_bundle
from rollout.cluster.rpc import kill
from rollout.integrations.openrlhf import factory

from .. import nvml
from ..clusters import live_actors, wait_until_nothing_is_held
from ..models import assert_matches_oracle, fixed, random_prompts
from ..processes import wait_until_gone
from ..waiting import wait_for

PROMPTS = random_prompts(40, 7)


@ray.remote(num_cpus=0)
class Trainer:
    def gpu(self):
        return f"GPU-{os.environ['NODE_NAME']}{ray.get_gpu_ids()[0]}"

    def start_pool(self, folder):
        self.pool = RolloutPool(folder, tensor_parallel_size=2)
        return self.pool.workers()


@pytest.fixture(autouse=True)
def nothing_is_left_behind(cluster):
    yield
    wait_until_nothing_is_held()
    assert all(entry["state"] == "REMOVED" for entry in placement_group_table().values())


@pytest.fixture
def group():
    """Four bundles of one GPU, and one with none."""
    group = placement_group([{"GPU": 1}] * 4 + [{"CPU": 1}])
    assert group.wait(60)
    yield group
    remove_placement_group(group)


def free_gpus():
    return ray.available_resources().get("GPU", 0)


def test_named_devices_are_used_in_their_order_on_their_nodes(cluster, model, folder):
    devices = [Device(1, cluster.b), 0, "GPU-a1", Device("GPU-b0", node=cluster.b)]
    with RolloutPool(folder, devices=devices, tensor_parallel_size=2) as pool:
        assert [(worker.replica, worker.rank, worker.node, worker.uuid) for worker in pool.workers()] == [
            (0, 0, cluster.b, "GPU-b1"),
            (0, 1, cluster.a, "GPU-a0"),
            (1, 0, cluster.a, "GPU-a1"),
            (1, 1, cluster.b, "GPU-b0"),
        ]
        assert_matches_oracle(model, pool.generate(PROMPTS, fixed(4)))


def test_bundles_are_shared_with_the_trainer_through_fractions(group, model, folder):
    trainers = [Trainer.options(num_gpus=0.5, scheduling_strategy=in_bundle(group, i)).remote() for i in (3, 0)]
    theirs = ray.get([trainer.gpu.remote() for trainer in trainers])
    with pytest.raises(PlacementError, match=r"asked for 1 GPUs, but bundle 3, which is \{'GPU': 1.0\}, has 0.5 free"):
        RolloutPool(folder, placement_group=group, bundles=[3])
    with RolloutPool(folder, placement_group=group, bundles=[3, 0, 4], gpus_per_worker=0.5) as pool:
        assert [worker.uuid for worker in pool.workers()] == [*theirs, None]
        assert_matches_oracle(model, pool.generate(PROMPTS, fixed(4)))


def test_fractions_are_spread_over_the_gpus_although_ray_would_pack_them():
    group, reservation = placement_group([{"GPU": 2}]), Reservation()
    for arguments in ({"placement_group": group}, {}):
        (sites,) = PlacementArgs(tensor_parallel_size=2, gpus_per_worker=0.5, **arguments).plan(reservation)
        assert sites[0].gpu != sites[1].gpu
    wait_for(lambda: len(live_actors()) == 4)
    remove_placement_group(group)


def test_two_bundles_that_ray_has_put_on_one_gpu_are_refused(folder):
    group = placement_group([{"GPU": 0.5}] * 2, "STRICT_PACK")
    with pytest.raises(PlacementError, match="bundle 0 and bundle 1 are the same GPU"):
        RolloutPool(folder, placement_group=group, gpus_per_worker=0.5)
    remove_placement_group(group)


def test_with_no_placement_one_node_s_gpus_are_reserved_until_the_owner_dies(folder):
    trainer = Trainer.remote()
    workers = ray.get(trainer.start_pool.remote(folder))
    assert [worker.uuid for worker in workers] in (["GPU-a0", "GPU-a1"], ["GPU-b0", "GPU-b1"])
    wait_for(lambda: free_gpus() == 2)
    ray.kill(trainer)
    wait_until_gone(*(worker.pid for worker in workers))


def test_an_actor_uses_the_gpus_that_ray_gave_it_and_its_ranks_die_with_it(model, folder):
    actor = RolloutActor.options(num_gpus=2).remote(folder, tensor_parallel_size=2)
    workers = ray.get(actor.workers.remote())
    assert [worker.uuid[-1] for worker in workers] == ["0", "1"]
    assert_matches_oracle(model, ray.get(actor.generate.remote(PROMPTS, fixed(4))))
    ray.kill(actor)
    wait_until_gone(*(worker.pid for worker in workers))


def test_an_actor_in_a_bundle_does_not_reserve_that_bundle_again(group, model, folder):
    starter = RolloutActor.options(num_gpus=1, scheduling_strategy=in_bundle(group, 2))
    actor = starter.remote(folder, tensor_parallel_size=2, placement_group=group, bundles=[2, 1])
    with RolloutPool.from_actors([actor]) as pool:
        assert len({worker.uuid for worker in pool.workers()}) == 2
        assert_matches_oracle(model, pool.generate(PROMPTS, fixed(4)))
    ray.kill(actor)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": [0, 1, 2, 3]}, r"device 2 does not exist: node \w+ has 2 GPUs\n  0: GPU-a0\n  1: GPU-a1"),
        ({"devices": ["GPU-b0"]}, "device 'GPU-b0' does not exist"),
        ({"devices": [1, "GPU-a1"]}, "device 1 and device 'GPU-a1' are the same GPU"),
        ({"devices": [1, 1], "tensor_parallel_size": 2}, "are the same GPU"),
        ({"devices": [0, "cpu"], "tensor_parallel_size": 2}, "cannot mix GPUs and the CPU"),
        ({"devices": [Device(0, "127.0.0.1")]}, "matches 2 of the cluster's nodes"),
        ({"tensor_parallel_size": 8}, r"asked for 8 GPUs, but the cluster has 4: 2 on node \w+, 2 on node"),
    ],
)
def test_bad_devices_are_refused_with_what_exists(folder, arguments, message):
    with pytest.raises(PlacementError, match=message):
        RolloutPool(folder, **arguments)
    assert not live_actors()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bundles": [0, 5]}, "bundle 5 does not exist: the placement group has 5"),
        ({"bundles": [-1]}, "bundle -1 does not exist"),
        ({"bundles": [0, 0]}, "asked for 2 workers with 1 of a GPU each in bundle 0"),
        ({"bundles": [0, 0], "gpus_per_worker": 0.5}, "2 workers with 0.5 of a GPU each in bundle 0"),
        ({"tensor_parallel_size": 3}, "4 bundles make no whole replicas"),
    ],
)
def test_bad_bundles_are_refused_with_what_exists(group, folder, arguments, message):
    with pytest.raises(PlacementError, match=message):
        RolloutPool(folder, placement_group=group, **arguments)
    wait_for(lambda: not live_actors())


@pytest.mark.slow
def test_what_ray_would_wait_for_is_refused(group, folder):
    with pytest.raises(PlacementError, match="asked for 1 GPUs, but the cluster .* has 0 free"):
        RolloutPool(folder)
    second = placement_group([{"GPU": 1}])
    with pytest.raises(PlacementError, match="placement group .* is not ready"):
        RolloutPool(folder, placement_group=second)
    remove_placement_group(second)


def nccl_settings():
    return [os.environ.get(name) for name in ("NCCL_CUMEM_ENABLE", "NCCL_GRAPH_REGISTER")]


def use_nccl_settings(monkeypatch, *values):
    for name, value in zip(("NCCL_CUMEM_ENABLE", "NCCL_GRAPH_REGISTER"), values, strict=True):
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)


@pytest.mark.slow
def test_workers_take_the_trainer_s_cumem_even_if_unset_and_register_no_graphs(cluster, folder, tmp_path, monkeypatch):
    def loader(context):
        from safetensors.torch import load_file

        found = [os.environ.get(name) for name in ("NCCL_CUMEM_ENABLE", "NCCL_GRAPH_REGISTER")]
        (tmp_path / os.environ["NODE_NAME"]).write_text(repr(found))
        return load_file(folder / "model.safetensors")

    use_nccl_settings(monkeypatch, None, None)
    node = cluster.add_node("n", 0, {"NCCL_CUMEM_ENABLE": "0", "NCCL_GRAPH_REGISTER": "1"})
    try:
        RolloutPool(folder, devices=["cpu", Device("cpu", node)], tensor_parallel_size=2, loader=loader).close()
    finally:
        cluster.remove_node(node)
    assert [(tmp_path / name).read_text() for name in "an"] == ["[None, '0']", "[None, '1']"]
    assert nccl_settings() == [None, None]


def test_workers_take_the_nccl_settings_that_the_trainer_has_set(monkeypatch):
    use_nccl_settings(monkeypatch, "0", "1")
    ((site,),) = PlacementArgs(devices=[0]).plan(Reservation())
    variables = site.ray_options()["runtime_env"]["env_vars"]
    assert (variables["NCCL_CUMEM_ENABLE"], variables["NCCL_GRAPH_REGISTER"]) == ("0", "1")


@pytest.mark.parametrize(("caller", "expected"), [(None, "0"), ("1", "1")])
def test_openrlhf_s_actors_take_what_their_trainer_will_have(monkeypatch, caller, expected):
    use_nccl_settings(monkeypatch, caller, None)
    assert factory._trainer_s_nccl_settings() == {"NCCL_CUMEM_ENABLE": expected}


def planned(**arguments):
    """The GPUs of one replica. No other may stay reserved."""
    reservation = Reservation()
    try:
        (sites,) = PlacementArgs(**arguments).plan(reservation)
        wait_for(lambda: len(live_actors()) <= len(sites))
        return [site.gpu for site in sites]
    finally:
        kill(reservation.holders)


@pytest.mark.slow
def test_a_gpu_that_nvml_cannot_open_leaves_the_others_usable(cluster, group, tmp_path):
    """`group` takes the GPUs of the healthy nodes."""
    node = cluster.add_node("e", 4, nvml.variables(tmp_path / "e", ["handle", "GPU-e1", "uuid", "GPU-e3"]))
    try:
        assert planned(devices=[Device(3, node), Device("GPU-e1", node)], tensor_parallel_size=2) == [
            "GPU-e3",
            "GPU-e1",
        ]
        for gpu in (0, 2, "GPU-e0"):
            with pytest.raises(PlacementError, match=f"(?s)cannot be used on node {node}: .*GPU is lost.*3: GPU-e3"):
                planned(devices=[Device(gpu, node)])
        for share in (1, 0.5):
            wait_for(lambda: free_gpus() == 4)
            assert sorted(planned(tensor_parallel_size=2, gpus_per_worker=share)) == ["GPU-e1", "GPU-e3"]
        wait_for(lambda: free_gpus() == 4)
        with pytest.raises(PlacementError, match="which Ray gave to rank .* NVML cannot open it: GPU is lost"):
            planned(tensor_parallel_size=3)
    finally:
        cluster.remove_node(node)


@pytest.mark.slow
def test_where_nvml_fails_as_a_whole_its_error_is_given_and_the_cpu_is_usable(cluster, tmp_path, monkeypatch):
    node = cluster.add_node("f", 0, nvml.variables(tmp_path / "f", [], pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    try:
        assert planned(devices=[Device("cpu", node)]) == ["cpu"]
        with pytest.raises(PlacementError, match=f"cannot be used on node {node}: NVML fails .* version mismatch"):
            planned(devices=[Device(0, node)])
        with monkeypatch.context() as alone, pytest.raises(PlacementError, match="no GPU.* mismatch.*devices=..cpu"):
            alone.setattr(ray, "cluster_resources", dict)  # as if the caller were there, and it were the only node
            alone.setattr("rollout.cluster.placement.own_node", lambda: node)
            planned()
    finally:
        cluster.remove_node(node)


@pytest.mark.slow
def test_a_replica_whose_node_has_left_is_given_up_and_the_others_go_on(cluster, model, folder, caplog):
    node = cluster.add_node("c")
    with RolloutPool(folder, devices=[0, Device(0, node), 1, Device(0, cluster.b)], tensor_parallel_size=2) as pool:
        cluster.remove_node(node)
        assert_matches_oracle(model, pool.generate(PROMPTS, fixed(4)))
        assert pool.update_weights(model).version == 1
        wait_for(lambda: f"giving up replica 0: node {node}" in caplog.text)
        assert {worker.replica for worker in pool.workers()} == {1}
