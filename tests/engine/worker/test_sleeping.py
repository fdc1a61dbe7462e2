from types import SimpleNamespace

import pytest
import torch

from rollout import ConfigError, Engine, NotReadyError, PlacementError, RolloutError, WeightSyncError, WorkerDiedError
from rollout.device import host_memory
from rollout.device.arena import Arena

from ...models import assert_matches_oracle, fixed, random_prompts, repeatable, tiny_model
from ...waiting import under_way

NORM = "model.norm.weight"
PROMPTS = random_prompts(40, 7)


@pytest.fixture(params=[False, True], ids=["in-place", "staged"])
def engine(request, folder, device):
    options = {"max_num_seqs": 4, "kv_cache_bytes": 1 << 24, "stage_updates": request.param} | repeatable(device)
    with Engine(folder, device=device, **options) as engine:
        yield engine


def arenas(engine):
    worker = engine._parts[0]
    return worker.weights.arena, worker.core.runner.kv_arena, worker.core.runner.scratch_arena


def holds_memory(arena):
    """On the CPU, pages that have been given back read as zeros."""
    return arena._memory._mapped if arena.bytes.is_cuda else bool(arena.bytes.any())


def test_waking_brings_back_the_latest_weights_at_the_same_addresses(engine):
    new = tiny_model(seed=1)
    engine.update_weights(new)
    graphs, expected = dict(engine._parts[0].core.runner.graphs), engine.generate(PROMPTS, fixed(9, n=2))
    for _ in range(2):
        engine.sleep()
        engine.sleep()
        assert not any(map(holds_memory, arenas(engine)))
        for call in (engine.generate, engine.score):
            with pytest.raises(NotReadyError, match="asleep"):
                call(PROMPTS)
        engine.wake_up()
        engine.wake_up()
        assert engine.generate(PROMPTS, fixed(9, n=2)) == expected
    assert_matches_oracle(new, expected)
    assert (engine.weight_version, engine._parts[0].core.runner.graphs) == (1, graphs)


def test_without_its_weights_it_needs_a_full_update(engine, model):
    engine.sleep(keep_weights=False)
    engine.sleep(keep_weights=True)
    engine.wake_up()
    with pytest.raises(NotReadyError, match="keep_weights=False"):
        engine.generate(PROMPTS)
    with pytest.raises(WeightSyncError, match="no whole set"):
        engine.update_weights({NORM: model.model.norm.weight}, partial=True)
    engine.update_weights(model)
    assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize("keep_weights", [True, False])
def test_an_update_while_asleep_maps_only_the_weights(engine, keep_weights):
    engine.generate(PROMPTS, fixed(4))
    engine.sleep(keep_weights)
    for seed in (1, 2):
        engine.update_weights(new := tiny_model(seed=seed))
    assert list(map(holds_memory, arenas(engine))) == [True, False, False]
    assert not any(holds_memory(each) for each in engine._parts[0]._offloader._working if isinstance(each, Arena))
    with pytest.raises(NotReadyError, match="asleep"):
        engine.generate(PROMPTS)
    engine.wake_up()
    assert_matches_oracle(new, engine.generate(PROMPTS, fixed(4)))


def test_weights_in_host_memory_outlast_a_failed_update_and_take_a_partial_one(engine, small_buckets):
    engine.sleep()
    with pytest.raises(WeightSyncError, match=f"missing {NORM}"):
        engine.update_weights(item for item in tiny_model(seed=1).named_parameters() if item[0] != NORM)
    assert not any(map(holds_memory, arenas(engine)))
    new = tiny_model()
    new.model.norm.weight.data *= 0.5
    engine.update_weights({NORM: new.model.norm.weight}, partial=True)
    engine.sleep()
    engine.wake_up()
    assert_matches_oracle(new, engine.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize(("running", "reason"), [("wait", "length"), ("keep", "length"), ("abort", "abort")])
def test_requests_under_way_finish_first_go_on_afterwards_or_end(engine, model, running, reason):
    future = under_way(engine, PROMPTS[0], fixed(200, n=16))
    engine.sleep(running=running)
    if running == "keep":
        assert not future.done()
        engine.wake_up()
    output = future.result(timeout=120)
    assert output.outputs[-1].finish_reason == reason
    assert_matches_oracle(model, [output])


def test_a_sleep_that_runs_out_of_time_changes_nothing(engine):
    future = under_way(engine, PROMPTS[0], fixed(900, n=4096))
    with pytest.raises(RolloutError, match=r"sleep failed: .*timed out.*running='wait'"):
        engine.sleep(timeout=0.5)
    future.abort()
    assert engine.generate(PROMPTS, fixed(2))
    for argument in ({"running": "later"}, {"keep_weights": "no"}, {"timeout": -1}, {"group": 3}):
        with pytest.raises(ConfigError, match=next(iter(argument))):
            engine.sleep(**argument)


def test_a_wake_that_finds_no_memory_stays_asleep(engine, model, device, monkeypatch):
    def refuse():
        raise PlacementError("no memory is free")

    engine.sleep()
    cache = arenas(engine)[1]
    with monkeypatch.context() as patch:
        if device == "cuda":  # more than the GPU has, and leaves other processes alone
            patch.setattr(cache._memory, "_size", 1 << 40)
        else:
            patch.setattr(cache, "map", refuse)
        with pytest.raises(PlacementError, match="free"):
            engine.wake_up()
    assert not any(map(holds_memory, arenas(engine)))
    assert engine.stats()["sleeping_replicas"] == 1
    engine.wake_up()
    assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


def test_a_sleep_that_fails_halfway_ends_the_engine(engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(arenas(engine)[2], "unmap", lambda: 1 / 0)
        with pytest.raises(WorkerDiedError, match="could not fall asleep"):
            engine.sleep()
    with pytest.raises(WorkerDiedError):
        engine.generate(PROMPTS)


def test_sleeping_under_the_caller_s_inference_mode_does_no_harm(engine, model):
    with torch.inference_mode():
        engine.sleep()
        engine.wake_up()
    assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


@pytest.fixture
def parking(folder, device, monkeypatch):
    """An engine with parked pages, on a host that has `free` bytes beside them, or `freed` once they are gone."""
    with Engine(folder, device=device, max_num_seqs=1, max_model_len=256, host_cache_bytes=1 << 24) as engine:
        parked, size = engine._parts[0].core.runner.host_cache, len(engine._parts[0].weights.arena.bytes)
        host = SimpleNamespace(free=size - 1, freed=size)
        monkeypatch.setattr(host_memory, "free_host_bytes", lambda: host.free if parked._slabs else host.freed)
        assert reloads(engine)
        yield engine, host


def reloads(engine):
    before, prompts = engine.stats()["reloaded_tokens"], random_prompts(*[200] * 6)
    for _ in range(2):
        engine.generate(prompts, fixed(1))
    return engine.stats()["reloaded_tokens"] > before


@pytest.mark.parametrize("running", ["wait", "keep"])
def test_the_weights_can_sleep_in_the_memory_of_parked_pages(parking, model, running):
    engine, _ = parking
    futures = [engine.submit(prompt, fixed(20)) for prompt in random_prompts(*[200] * 6)]
    engine.sleep(running=running)
    engine.wake_up()
    assert_matches_oracle(model, [future.result(timeout=120) for future in futures])
    assert reloads(engine) and engine._parts[0]._offloader._host is None


def test_a_sleep_that_has_no_room_even_then_stays_awake(parking, model):
    engine, host = parking
    host.freed -= 1
    with pytest.raises(PlacementError, match="keep_weights=False"):
        engine.sleep()
    assert_matches_oracle(model, engine.generate(random_prompts(*[200] * 6), fixed(4)))
    assert reloads(engine)
