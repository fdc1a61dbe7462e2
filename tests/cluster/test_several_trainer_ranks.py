import pickle
from array import array

import pytest
import ray
import torch

from rollout import RolloutPool
from rollout.engine.client.input_processor import _digest
from rollout.engine.client.seeds import SeedSequence

from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model, tokens_of
from ..processes import LOOPBACK, run_python, wait_until_gone

pytestmark = pytest.mark.any_device


@pytest.fixture(scope="module")
def seen(checkpoint, tmp_path_factory):
    """What two ranks under torchrun saw, with no Ray running beforehand."""
    results = tmp_path_factory.mktemp("ranks")
    run_python("-c", TORCHRUN, checkpoint()[1], results, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    return [pickle.loads((results / str(rank)).read_bytes()) for rank in range(2)]


# torchrun's own store would listen on every interface, so it is given one on loopback to meet in.
TORCHRUN = """
import sys
from torch.distributed.run import main
from rollout.distributed.network import ONE_NODE, open_store

store = open_store(ONE_NODE)
rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}", "--rdzv-conf=is_host=0"]
main([*rendezvous, "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "tests.trainer_rank", *sys.argv[1:]])
"""


def test_the_ranks_share_one_pool_with_a_worker_each(seen):
    assert seen[0]["workers"] == seen[1]["workers"]
    assert [(worker.replica, worker.uuid is not None) for worker in seen[0]["workers"]] == [
        (replica, torch.cuda.is_available()) for replica in range(2)
    ]
    assert seen[0]["addresses"] | seen[1]["addresses"] <= LOOPBACK
    wait_until_gone(*(worker.pid for worker in seen[0]["workers"]))


def test_all_ranks_get_the_same_error(seen):
    assert seen[0]["errors"] == seen[1]["errors"]
    kinds, texts = zip(*seen[0]["errors"], strict=True)
    assert kinds == ("ConfigError", "PlacementError", "ConfigError", "ConfigError")
    assert "max_num_seqs" in texts[0] and "trainer rank 1" in texts[0]
    assert "99 does not exist" in texts[1]
    assert "devices=[0]" in texts[2] and "devices=[1]" in texts[2]
    assert "start_timeout" in texts[3] and "trainer rank 1" in texts[3]


def test_they_generate_at_once_without_repeating_each_other_even_while_rank_0_closes(seen, model):
    assert seen[0]["report"] == seen[1]["report"]
    for moment, weights in (("before", model), ("after", tiny_model(seed=1))):
        outputs = seen[0][moment] + seen[1][moment]
        assert_matches_oracle(weights, outputs)
        assert len({tuple(sample) for group in tokens_of(outputs) for sample in group}) == 8


@ray.remote(num_cpus=0)
def generate(pool):
    with pool:
        return pool.generate(random_prompts(9), fixed(8, seed=None))


def test_copies_in_ray_tasks_spread_over_the_replicas_and_do_not_repeat_each_other(local_ray, folder):
    with RolloutPool(folder, devices=["cpu"] * 2, seed=0) as pool:
        first, second = ray.get([generate.remote(pool) for _ in range(2)])
        assert tokens_of(first) != tokens_of(second)
        assert [ray.get(actor.stats.remote())["generated_tokens"] for actor in pool._actors] == [8, 8]

        with RolloutPool.from_actors(pool._actors) as one, RolloutPool.from_actors(pool._actors[::-1]) as other:
            first, second = (own.generate([[5]], fixed(8, seed=None)) for own in (one, other))
        assert tokens_of(first) != tokens_of(second)

        # A copy that made no update itself draws the seeds of the present version all the same.
        with pickle.loads(pickle.dumps(pool)) as copy:
            expected = SeedSequence(*copy._connection().inputs._seeds._origin).take(5, _digest(array("i", [5])))
            pool.update_weights(tiny_model(), version=5)
            assert copy.generate([[5]], fixed(1, seed=None))[0].seed == expected
