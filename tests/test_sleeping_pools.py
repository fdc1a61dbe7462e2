import os
import pickle
import signal

import pytest
import ray
import torch

from rollout import NotReadyError, RolloutActor, RolloutPool

from .models import assert_matches_oracle, fixed, random_prompts, tiny_model
from .waiting import wait_for
from .weight_sync.senders import worker_pid

pytestmark = pytest.mark.any_device
DEVICE = 0 if torch.cuda.is_available() else "cpu"
PROMPTS = random_prompts(40, 7)
OPTIONS = {"max_num_seqs": 4, "kv_cache_bytes": 1 << 24, "share_gpus_for_tests": True}


def test_tensor_parallel_ranks_stage_sleep_and_wake_together_for_every_handle(local_ray, folder):
    with (
        RolloutPool(folder, devices=[DEVICE] * 2, tensor_parallel_size=2, stage_updates=True, **OPTIONS) as pool,
        pickle.loads(pickle.dumps(pool)) as copy,
    ):
        future = pool.submit(PROMPTS[0], fixed(100, n=4))
        pool.update_weights(new := tiny_model(seed=1), running="keep")
        copy.sleep(running="keep")
        with pytest.raises(NotReadyError, match="asleep"):
            pool.generate(PROMPTS)
        pool.wake_up()
        assert len(future.result(timeout=120).outputs[0].token_ids) == 100
        assert_matches_oracle(new, copy.generate(PROMPTS, fixed(4)))

        pool.sleep(keep_weights=False)
        copy.update_weights(new := tiny_model(seed=2))
        copy.wake_up()
        assert_matches_oracle(new, pool.generate(PROMPTS, fixed(4)))


def test_a_replica_that_dies_asleep_comes_back_asleep(local_ray, model, folder):
    with RolloutPool(folder, devices=[DEVICE], **OPTIONS) as pool:
        pool.sleep()
        os.kill(lost := worker_pid(pool), signal.SIGKILL)
        wait_for(lambda: worker_pid(pool) not in (None, lost))
        assert pool.stats()["sleeping_replicas"] == 1
        pool.wake_up()
        assert_matches_oracle(model, pool.generate(PROMPTS, fixed(4)))


def test_an_actor_sleeps_and_wakes_by_itself(local_ray, model, folder):
    actor = RolloutActor.remote(folder, devices=[DEVICE], **OPTIONS)
    ray.get(actor.sleep.remote())
    with pytest.raises(NotReadyError, match="asleep"):
        ray.get(actor.generate.remote(PROMPTS))
    ray.get(actor.wake_up.remote())
    assert_matches_oracle(model, ray.get(actor.generate.remote(PROMPTS, fixed(4))))
    ray.kill(actor)
