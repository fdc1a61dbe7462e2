import math

import pytest
import ray
import torch
from torch import distributed as dist

from rollout import Engine, RolloutPool, WeightSyncError

from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model
from ..trainers.ranks import become_rank, two_ranks
from ..trainers.wrappers import zero

pytestmark = pytest.mark.any_device
ON_GPU = torch.cuda.is_available()
PROMPTS = random_prompts(40, 300)


@ray.remote(num_cpus=0)
class Zero3Rank:
    def __init__(self, rank, size, store_path):
        become_rank(rank, size, store_path)
        self.engine = zero(3)(tiny_model(seed=1).train())

    def train(self):
        ids = torch.tensor(random_prompts(24, seed=dist.get_rank()), device=self.engine.device)
        self.engine.backward(self.engine(ids, labels=ids).loss)
        self.engine.step()

    def update(self, pool, **arguments):
        report = pool.update_weights(self.engine, **arguments)
        assert all(parameter.numel() == 0 for parameter in self.engine.parameters()), "a parameter stayed gathered"
        return report

    def update_own_engine(self, folder):
        with Engine(folder, loader="empty", max_num_seqs=4) as engine:
            self.update(engine)
            return engine.generate([[5, 6]], fixed(4))

    def weights(self):
        from deepspeed.utils import safe_get_full_fp32_param

        return {name: safe_get_full_fp32_param(p).cpu() for name, p in self.engine.module.named_parameters()}

    def swap_first_value(self, value):
        partition = self.engine.module.model.norm.weight.ds_tensor.data
        old, partition[0] = partition[0].item(), value
        return old


@pytest.fixture(scope="module")
def ranks(local_ray, tmp_path_factory):
    with two_ranks(Zero3Rank, tmp_path_factory.mktemp("trainer")) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def pool(local_ray, checkpoint):
    with RolloutPool(checkpoint()[1], devices=[0] if ON_GPU else ["cpu"], max_num_seqs=8) as pool:
        yield pool


def on_all(ranks, method, *args, **arguments):
    return ray.get([getattr(rank, method).remote(*args, **arguments) for rank in ranks])


def trained_model(ranks):
    model = tiny_model()
    assert model.load_state_dict(on_all(ranks, "weights")[0], strict=False).missing_keys == ["lm_head.weight"]
    return model


def test_the_pool_follows_the_trainer_step_by_step(ranks, pool, folder):
    graphs = pool.stats()["cuda_graphs"]
    for _ in range(3):
        on_all(ranks, "train")
        expected = pool.weight_version + 1
        first, second = on_all(ranks, "update", pool)
        assert first == second
        assert (first.version, first.transport) == (expected, "nccl" if ON_GPU else "gloo")
        model, outputs = trained_model(ranks), pool.generate(PROMPTS, fixed(8, n=2))
        assert_matches_oracle(model, outputs)
    assert pool.stats()["cuda_graphs"] == graphs

    with Engine(folder, loader=lambda context: model.state_dict(), max_num_seqs=8) as fresh:
        for ours, theirs in zip(outputs, fresh.generate(PROMPTS, fixed(8, n=2)), strict=True):
            assert [sample.token_ids for sample in ours.outputs] == [sample.token_ids for sample in theirs.outputs]
            assert not ON_GPU or [sample.logprobs for sample in ours.outputs] == [
                sample.logprobs for sample in theirs.outputs
            ]


def test_each_rank_may_feed_an_engine_of_its_own(ranks, folder):
    for outputs in on_all(ranks, "update_own_engine", folder):
        assert_matches_oracle(trained_model(ranks), outputs)


def test_a_rank_that_never_calls_gives_the_other_an_error_and_a_retry_works(ranks, pool):
    with pytest.raises(WeightSyncError, match=r"timed out waiting for trainer ranks \[1\]"):
        ray.get(ranks[0].update.remote(pool, timeout=1))
    on_all(ranks, "update", pool)
    assert_matches_oracle(trained_model(ranks), pool.generate(PROMPTS, fixed(3)))


def test_nan_on_one_rank_fails_all_ranks_and_leaves_the_pool_serving(ranks, pool):
    on_all(ranks, "update", pool)
    model = trained_model(ranks)
    value = ray.get(ranks[1].swap_first_value.remote(math.nan))
    for call in [rank.update.remote(pool) for rank in ranks]:
        with pytest.raises(WeightSyncError, match=r"model.norm.weight holds nan.*rank 1"):
            ray.get(call)
    assert_matches_oracle(model, pool.generate(PROMPTS, fixed(3)))
    ray.get(ranks[1].swap_first_value.remote(value))
