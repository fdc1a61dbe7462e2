"""Ray's private names stand in one module, and one that Ray has renamed costs only its feature.

Ray needs most of them itself, so the tests change the name that we ask for, and not the one that Ray has.
"""

import re
from functools import partial

import pytest
import ray

from rollout import RolloutError, RolloutPool, start_local_ray
from rollout.cluster import ray_internals
from rollout.cluster.rpc import RemoteWorker

from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model
from ..processes import PATH, ROOT, run_python, wait_until_gone
from ..waiting import wait_for

PRIVATE = r"ray\.(_[a-z]|experimental|util\.client)|from ray\S* import _|\._actor_id|_conn_str|__ray_|_dev_comm_map"
NOT_NEEDED_TO_GENERATE = "_internal_kv|ensure_token|shutdown_lock|is_connected|_conn_str|__ray_ready__|_dev_comm_map"
LOOK_UP = ray_internals._look_up


def look_up_renamed(pattern, name, owner):
    return LOOK_UP(f"{name}_renamed" if re.search(pattern, name) else name, owner)


def rename_in_this_worker():
    ray_internals._look_up = partial(look_up_renamed, NOT_NEEDED_TO_GENERATE)


def test_no_other_module_has_a_private_name_of_ray():
    paths = (ROOT / "rollout").rglob("*.py")
    assert [path.name for path in paths if re.search(PRIVATE, path.read_text())] == ["ray_internals.py"]


def test_importing_looks_none_of_them_up():
    script = "from rollout.cluster import ray_internals; del ray_internals._look_up"
    run_python("-c", f"{script}; import rollout.pool, rollout.doctor.command, rollout.integrations.openrlhf.factory")


def test_without_the_loopback_switch_no_ray_is_started(monkeypatch):
    monkeypatch.setattr(ray_internals, "_look_up", partial(look_up_renamed, "ENABLE_RAY_CLUSTER"))
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("it would listen on every interface"))
    with pytest.raises(
        RolloutError, match=f"on loopback needs .*ENABLE_RAY_CLUSTER, which Ray {ray.__version__} lacks"
    ):
        start_local_ray()


@pytest.mark.parametrize(
    ("name", "feature", "use"),
    [
        ("_conn_str", "pickling a pool over ray://", ray_internals.client_address),
        ("get_group_handle", "aborting a group", partial(ray_internals.nccl_communicators, "weights")),
    ],
)
def test_a_feature_names_what_it_lacks(monkeypatch, name, feature, use):
    monkeypatch.setattr(ray_internals, "_look_up", partial(look_up_renamed, name))
    with pytest.raises(RolloutError, match=f"{feature}.* needs .*{name}, which Ray {ray.__version__} lacks"):
        use()


def test_without_the_others_a_pool_works_but_a_restarted_replica_serves_nothing(folder, monkeypatch, caplog):
    monkeypatch.setattr(ray_internals, "_look_up", partial(look_up_renamed, NOT_NEEDED_TO_GENERATE))
    hook = f"{__name__}.rename_in_this_worker"
    runtime_env = {"env_vars": {"PYTHONPATH": PATH}, "worker_process_setup_hook": hook}
    start_local_ray(num_cpus=2, object_store_memory=1 << 27, runtime_env=runtime_env)
    try:
        with RolloutPool(folder, devices=["cpu"]) as pool:
            pool.update_weights(newer := tiny_model(seed=1))
            assert_matches_oracle(newer, pool.generate(random_prompts(5), fixed(4)))
            (actor,), (worker,) = pool._actors, pool.workers()
            assert RemoteWorker(actor).id == actor._actor_id.hex()

            RemoteWorker(actor).record("update", (2, 2))  # of an update that it missed, which cannot be stored
            wait_until_gone(worker.pid)
            wait_for(lambda: "restarting replica 0: restarting a replica needs" in caplog.text)
            assert re.search(f"internal_kv.*, which Ray {ray.__version__} lacks", caplog.text)
    finally:
        ray.shutdown()
