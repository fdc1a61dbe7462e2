import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rollout import Engine, RolloutPool, WeightSyncError

from ..models import assert_matches_oracle, fixed, oracle_logprobs, random_prompts, tiny_model
from ..waiting import under_way, wait_for

pytestmark = pytest.mark.any_device
NORM = "model.norm.weight"
PROMPTS = random_prompts(40, 7, 40)
OPTIONS = {"max_num_seqs": 8, "kv_cache_bytes": 1 << 24}
DEVICE = 0 if torch.cuda.is_available() else "cpu"


@pytest.fixture
def staged(folder, device):
    with Engine(folder, device=device, stage_updates=True, **OPTIONS) as engine:
        yield engine


@pytest.mark.parametrize("stage_updates", [False, True], ids=["in-place", "staged"])
def test_from_two_threads_every_sample_matches_the_version_that_it_states(local_ray, folder, stage_updates):
    models, outputs, done = [tiny_model(seed=seed) for seed in range(3)], [], threading.Event()

    def generate():
        while not done.is_set():
            outputs.extend(pool.generate(PROMPTS, fixed(12, n=2, seed=None)))

    with (
        RolloutPool(
            folder, devices=[DEVICE] * 2, share_gpus_for_tests=True, stage_updates=stage_updates, **OPTIONS
        ) as pool,
        ThreadPoolExecutor() as threads,
    ):
        generating = threads.submit(generate)
        try:
            for version in range(1, 13):
                count = len(outputs)
                wait_for(lambda count=count: len(outputs) > count or generating.done())
                pool.update_weights(models[version % 3], running="wait")
        finally:
            done.set()
        generating.result()
    stated = set()
    for output in outputs:
        (version,) = {version for sample in output.outputs for version in sample.weight_versions}
        assert_matches_oracle(models[version % 3], [output])
        stated.add(version)
    assert len(stated) >= 6


@pytest.mark.parametrize("running", ["wait", "keep", "abort"])
def test_the_old_version_serves_while_a_staged_update_arrives(staged, model, running):
    new = tiny_model(seed=1)

    def source():
        for number, item in enumerate(new.named_parameters()):
            if number % 10 == 9:
                assert_matches_oracle(model, [staged.submit(PROMPTS[0], fixed(4)).result(timeout=60)])
            yield item

    staged.update_weights(source(), running=running)
    assert_matches_oracle(new, staged.generate(PROMPTS, fixed(4)))


def test_a_kept_sample_changes_version_between_two_tokens(staged, model):
    future = under_way(staged, PROMPTS[0], fixed(900, n=256))
    report, before = staged.update_weights(tiny_model(seed=1), running="keep"), staged.stats()["generated_tokens"]
    assert report.stall_seconds < report.seconds
    wait_for(lambda: staged.stats()["generated_tokens"] > before + 256)
    future.abort()
    sample = next(own for own in future.result().outputs if set(own.weight_versions) == {0, 1})
    old = sample.weight_versions.count(0)
    assert sample.weight_versions == sorted(sample.weight_versions)
    expected = oracle_logprobs(model, PROMPTS[0] + sample.token_ids[:old])[-old:]
    assert sample.logprobs[:old] == pytest.approx(expected.tolist(), rel=0, abs=1e-4)


def test_a_failed_staged_update_leaves_the_old_version_and_no_trace(staged, model):
    with pytest.raises(WeightSyncError, match=f"missing {NORM}"):
        staged.update_weights(item for item in tiny_model(seed=1).named_parameters() if item[0] != NORM)
    assert staged.weight_version == 0
    assert_matches_oracle(model, staged.generate(PROMPTS, fixed(4)))
    new = tiny_model()
    new.model.norm.weight.data *= 0.5
    staged.update_weights({NORM: new.model.norm.weight}, partial=True)
    assert_matches_oracle(new, staged.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize("clear_cache", [False, True])
def test_a_paused_sample_stands_still_and_may_recompute_its_cache(engine, clear_cache):
    future, new = under_way(engine, PROMPTS[0], fixed(900, n=16)), tiny_model(seed=1)
    engine.pause_generation(clear_cache=clear_cache)
    before = engine.stats()["generated_tokens"]
    engine.update_weights(new, running="keep")
    assert engine.stats()["generated_tokens"] == before
    engine.resume_generation()
    wait_for(lambda: engine.stats()["generated_tokens"] > before + 64)
    future.abort()
    sample = next(own for own in future.result().outputs if set(own.weight_versions) == {0, 1})
    count = sample.weight_versions.count(1)
    expected = oracle_logprobs(new, PROMPTS[0] + sample.token_ids)[-count:]
    assert (sample.logprobs[-count:] == pytest.approx(expected.tolist(), rel=0, abs=1e-4)) == clear_cache
