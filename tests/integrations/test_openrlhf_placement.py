"""`create_vllm_engines` on two nodes with two fake GPUs each."""

import pytest
import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from rollout import ConfigError, NotReadyError, PlacementError, RolloutError, WeightSyncError
from rollout.cluster.reservation import in_bundle
from rollout.integrations.openrlhf import batch_vllm_engine_call, create_vllm_engines

from ..clusters import wait_until_nothing_is_held
from ..models import assert_matches_oracle, tiny_model, tokens_of
from .openrlhf_trainer import Trainer
from .test_openrlhf import generate, update, weights_of

SMALL = {"dtype": "float32", "max_num_seqs": 8, "kv_cache_bytes": 1 << 22}


@pytest.fixture
def made(cluster):
    """Collects a test's actors. Once they are killed, none that they made may be left."""
    actors = []
    yield actors
    for actor in actors:
        ray.kill(actor)
    for name, entry in placement_group_table().items():
        if entry["state"] != "REMOVED":
            remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))
    wait_until_nothing_is_held()


def gpus_of(engines):
    return [[worker.uuid for worker in workers] for workers in batch_vllm_engine_call(engines, "workers")]


def test_two_engines_of_two_ranks_are_five_members_of_the_group(made, folder):
    engines = create_vllm_engines(2, 2, str(folder), 42, max_model_len=64, enforce_eager=True, **SMALL)
    made += [*engines, trainer := Trainer.remote()]
    gpus = gpus_of(engines)
    assert sorted(map(sorted, gpus)) == [["GPU-a0", "GPU-a1"], ["GPU-b0", "GPU-b1"]]

    ray.get(trainer.join.remote(engines, ranks=2, backend="gloo"))
    update(trainer, weights_of(new := tiny_model(seed=1)))
    outputs = [generate(engine) for engine in engines]
    assert_matches_oracle(new, outputs[0] + outputs[1])
    assert tokens_of(outputs[0]) != tokens_of(outputs[1])


@pytest.mark.slow
def test_a_seed_of_minus_one_leaves_every_engine_unseeded(made, folder):
    for _ in range(2):
        made += create_vllm_engines(2, 1, str(folder), -1, max_model_len=64, **SMALL)
    assert len({repr(tokens_of(generate(engine))) for engine in made}) == 4


def test_engines_leave_most_of_a_shared_bundle_to_the_trainer(made, folder):
    group = placement_group([{"GPU": 1}] * 2, strategy="STRICT_SPREAD")
    made += create_vllm_engines(2, 1, str(folder), 42, shared_pg=group, vllm_enable_sleep=True, **SMALL)
    engines, gpus = list(made), [gpu for (gpu,) in gpus_of(made)]
    assert len(set(gpus)) == 2
    made.append(trainer := Trainer.options(num_gpus=0.8, scheduling_strategy=in_bundle(group, 0)).remote())
    with pytest.raises(NotReadyError, match="asleep"):
        generate(engines[0])

    batch_vllm_engine_call(engines, "wake_up")
    with pytest.raises(WeightSyncError, match=f"the engine is on {gpus[0]}, but ipc_handles are for elsewhere"):
        ray.get(trainer.share.remote(engines, weights_of(tiny_model(seed=2)), ["elsewhere"]))
    ray.get(trainer.share.remote(engines, weights_of(tiny_model(seed=1)), gpus))
    batch_vllm_engine_call(engines, "sleep")
    batch_vllm_engine_call(engines, "wake_up")
    for engine in engines:
        assert_matches_oracle(tiny_model(seed=1), generate(engine))


@pytest.mark.slow
def test_a_failed_start_names_its_cause_and_leaves_nothing(made, folder, tmp_path):
    with pytest.raises(PlacementError, match="4 of its 4 GPUs are free"):
        create_vllm_engines(3, 2, str(folder), 0)
    with pytest.raises(RolloutError, match=str(tmp_path)):
        create_vllm_engines(1, 1, str(tmp_path), 0)
    with pytest.raises(ConfigError, match="unknown option 'num_total_actors'"):
        create_vllm_engines(1, 1, str(folder), 0, num_total_actors=1)
    wait_until_nothing_is_held()
    with pytest.raises(PlacementError, match="need a bundle per rank"):
        create_vllm_engines(2, 1, str(folder), 0, shared_pg=placement_group([{"GPU": 1}]))
