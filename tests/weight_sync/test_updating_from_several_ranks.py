"""Two ranks that each hold a part of the weights."""

import os
import pickle
import signal

import pytest
import ray
import torch

from rollout import ConfigError, NotReadyError, RolloutPool, Shard, WeightSyncError

from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model
from . import senders

pytestmark = pytest.mark.any_device
NORM = "model.norm.weight"
PROMPTS = random_prompts(20, 7)
NEW = tiny_model(seed=1)
WEIGHTS, OTHERS = list(NEW.state_dict().items()), list(tiny_model(seed=2).state_dict().items())


@pytest.fixture(scope="module")
def shared_pool(local_ray, checkpoint):
    devices = [0 if senders.ON_GPU else "cpu"]
    with RolloutPool(checkpoint()[1], devices=devices, max_num_seqs=4, kv_cache_bytes=1 << 24) as pool:
        yield pool


@pytest.fixture
def pool(shared_pool, model):
    shared_pool.update_weights(model)
    return shared_pool


def update(trainer, pool, parts, **arguments):
    return trainer.each(senders.update, [(pickle.dumps(pool), part) for part in parts], **arguments)


def columns(weights, start, stop):
    """The part of each tensor's last dimension that lies between two fractions."""
    for name, tensor in weights:
        first, last = (int(tensor.shape[-1] * fraction) for fraction in (start, stop))
        yield name, Shard(tensor[..., first:last].clone(), (0, first)[-tensor.ndim :])


def stage(number):
    """The last has the head, which is the first one's embedding."""
    return [item for item in WEIGHTS if any(part in item[0] for part in ("layers.1.", NORM, "lm_head")) == number]


SPLITS = {
    "pipeline-stages": [stage(0), stage(1)],
    "shards": [list(columns(WEIGHTS, 0, 0.3)), list(columns(WEIGHTS, 0.3, 1))],
    "all-on-the-second": [[], WEIGHTS],
    "the-lowest-wins": [WEIGHTS, OTHERS],
    "overlapping-shards": [
        list(columns(WEIGHTS, 0, 0.5))[::-1],
        [*columns(OTHERS, 0.2, 0.5), *columns(WEIGHTS, 0.5, 1)],
    ],
}


@pytest.mark.parametrize("lazy", [True, False], ids=["lazy", "listed"])
@pytest.mark.parametrize("parts", SPLITS.values(), ids=SPLITS)
def test_the_update_is_the_union_of_what_the_ranks_give(trainer, pool, parts, lazy):
    first, second = update(trainer, pool, parts, lazy=lazy)
    assert (first, first.transport) == (second, trainer.transport)
    assert_matches_oracle(NEW, pool.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([], f"missing {NORM}"),
        ([(NORM, torch.full((96,), torch.nan))], "holds nan"),
        ([(NORM, torch.ones(3))], "shape"),
    ],
)
@pytest.mark.parametrize("lazy", [True, False], ids=["lazy", "listed"])
def test_a_fault_in_the_second_rank_s_part_is_the_same_error_on_both(trainer, pool, model, last, message, lazy):
    first, second = update(trainer, pool, [stage(0), [item for item in stage(1) if item[0] != NORM] + last], lazy=lazy)
    assert isinstance(first, WeightSyncError) and message in str(first) and str(first) == str(second)
    if lazy:
        with pytest.raises(NotReadyError):
            pool.generate(PROMPTS)
    else:
        assert_matches_oracle(model, pool.generate(PROMPTS, fixed(4)))


def test_a_rank_that_comes_back_late_does_not_stray_into_the_other_s_retry(trainer, pool, tmp_path):
    arguments = [(pickle.dumps(pool), part) for part in SPLITS["pipeline-stages"]]
    fault = ("weight_sync.shard_merge.ShardSender.add", 3, "stop", tmp_path / "struck")
    ray.get(trainer.ranks[1].run.remote(senders.plant, *fault))
    first, late = trainer.start(senders.update, arguments, timeout=2)
    try:
        assert isinstance(ray.get(first), WeightSyncError)
        retries = trainer.start(senders.update, arguments, timeout=60)
    finally:
        os.kill(trainer.pids[1], signal.SIGCONT)
    assert isinstance(ray.get(late), WeightSyncError)
    assert [report.transport for report in ray.get(retries)] == [trainer.transport] * 2
    assert_matches_oracle(NEW, pool.generate(PROMPTS, fixed(4)))


def test_after_ctrl_c_on_one_rank_they_fail_together_and_are_in_step_again(trainer, pool, tmp_path):
    arguments = [(pickle.dumps(pool), part) for part in SPLITS["pipeline-stages"]]
    fault = ("weight_sync.transfer.Transfer.send", 3, "interrupt", tmp_path / "struck")
    ray.get(trainer.ranks[0].run.remote(senders.plant, *fault))
    interrupted, waiting = trainer.start(senders.update, arguments)
    assert isinstance(ray.get(interrupted), KeyboardInterrupt)
    for error in ray.get([*trainer.start(senders.update, arguments[:1]), waiting]):
        assert "must make the same call" in str(error)
    assert [report.transport for report in trainer.each(senders.update, arguments)] == [trainer.transport] * 2


def test_the_ranks_sleep_and_wake_together_or_not_at_all(trainer, pool):
    sealed = pickle.dumps(pool)
    error = ray.get(trainer.ranks[1].run.remote(senders.call, sealed, "sleep", timeout=1))
    assert "trainer ranks [0]" in str(error) and pool.stats()["serving_replicas"] == 1
    for error in trainer.each(senders.call, [(sealed, "sleep"), (sealed, "wake_up")]):
        assert "must make the same call" in str(error)
    assert trainer.each(senders.call, [(sealed, "sleep")] * 2, keep_weights=False) == [None, None]
    update(trainer, pool, SPLITS["shards"])
    with pytest.raises(NotReadyError, match="asleep"):
        pool.generate(PROMPTS)
    assert trainer.each(senders.call, [(sealed, "wake_up")] * 2) == [None, None]
    assert_matches_oracle(NEW, pool.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize(
    ("method", "good", "bad"),
    [
        ("update_weights", {"version": 1}, {"version": 1.0}),
        ("update_weights", {}, {"running": "later"}),
        ("update_weights", {}, {"timeout": None}),
        ("sleep", {}, {"keep_weights": 1}),
        ("wake_up", {}, {"timeout": -1}),
    ],
)
def test_a_bad_argument_on_one_rank_is_an_error_on_all_at_once(trainer, pool, method, good, bad):
    arguments = (pickle.dumps(pool), method, *([WEIGHTS] if method == "update_weights" else []))
    calls = [
        rank.run.remote(senders.call, *arguments, **own) for rank, own in zip(trainer.ranks, (good, bad), strict=True)
    ]
    first, second = ray.get(calls, timeout=120)
    assert isinstance(first, ConfigError) and str(first) == str(second)
    assert next(iter(bad)) in str(first) and "on trainer rank 1" in str(first)
    assert [report.transport for report in update(trainer, pool, SPLITS["shards"])] == [trainer.transport] * 2
