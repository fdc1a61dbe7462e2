"""Episodes of several turns in a cache that cannot hold them all, and what the statistics say of it."""

import asyncio
import logging
import random

import pytest

from rollout import ConfigError, Engine, PlacementError
from rollout.engine.core.waiting_queue import WaitingQueue

from ...marks import slow_except
from ...models import (
    assert_matches_oracle,
    assert_routes_match,
    cache_bytes,
    fixed,
    oracle_errors,
    random_prompts,
    tiny_model,
    tokens_of,
)
from ...waiting import under_way

pytestmark = pytest.mark.usefixtures("several_steps")
TURNS, PROMPT, SAMPLE, TOOL = 7, 100, 12, 100
LENGTH = PROMPT + TURNS * SAMPLE + (TURNS - 1) * TOOL


def run_episodes(engine, count, tool_seconds=0.0, **settings):
    """Each episode's last output, and how many times the necessary tokens were prefilled."""

    async def episode(number):
        prompt, *tools = random_prompts(PROMPT, *[TOOL] * TURNS, seed=number)
        for tool in tools:
            output = await engine.submit(prompt, fixed(SAMPLE, **settings))
            prompt = prompt + output.outputs[0].token_ids + tool
            await asyncio.sleep(tool_seconds * random.Random(len(prompt) + number).uniform(0.5, 1.5))
        return output

    async def together():
        return await asyncio.gather(*map(episode, range(count)))

    outputs = asyncio.run(together())
    return outputs, engine.stats()["prefill_tokens"] / (count * (PROMPT + (TURNS - 1) * TOOL))


@pytest.mark.parametrize("family", slow_except(["qwen2", "qwen2_window", "qwen3_5", "qwen3_5_moe"], "qwen2"))
def test_episodes_in_a_third_of_their_room_are_prefilled_once(checkpoint, family, device):
    model, folder = checkpoint(family)
    settings = {"return_routed_experts": "moe" in family}
    with Engine(folder, device=device, kv_cache_bytes=cache_bytes(model.config, 20 * LENGTH, states=20)) as engine:
        outputs, excess = run_episodes(engine, 60, **settings)
        assert excess <= 1.2 and engine.stats()["reloaded_tokens"]
    assert_matches_oracle(model, outputs[::6])
    if "moe" in family:
        assert_routes_match(model, outputs[::20])


@pytest.mark.slow
def test_so_are_ten_times_as_many_with_slow_tools_in_400_mib_of_host_memory(model, folder):
    options = {"kv_cache_bytes": cache_bytes(model.config, 20 * LENGTH), "host_cache_bytes": 400 << 20}
    with Engine(folder, device="cpu", **options) as engine:
        outputs, excess = run_episodes(engine, 600, tool_seconds=2.0)
        slabs = engine._parts[0].core.runner.host_cache._slabs
        assert sum(slab.result().nbytes for slab in slabs) <= 400 << 20
    assert excess <= 1.2
    assert_matches_oracle(model, outputs[::60])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_window", "qwen3_5_moe"])
def test_a_parked_page_comes_back_with_the_same_bits(checkpoint, family):
    (model, folder), found = checkpoint(family), []
    for tokens in (4 * LENGTH, 100 * LENGTH):
        size = cache_bytes(model.config, tokens, element_size=2, states=tokens // 100)
        with Engine(folder, dtype="bfloat16", kv_cache_bytes=size) as engine:
            found.append([output.outputs for output in run_episodes(engine, 24)[0]])
            assert bool(engine.stats()["reloaded_tokens"]) == (tokens < 100 * LENGTH)
    assert found[0] == found[1]


def test_a_later_turn_goes_before_new_episodes_and_one_that_never_comes_holds_none_up(model, folder, device):
    first, *others = random_prompts(*[40] * 9)
    with Engine(folder, device=device, max_num_seqs=1, kv_cache_bytes=cache_bytes(model.config, 1024)) as engine:
        (begun,) = engine.generate([first], fixed(20))
        ahead, order = under_way(engine, [5], fixed(900)), []
        futures = [engine.submit(prompt, fixed(20)) for prompt in (*others, first + begun.outputs[0].token_ids + [7])]
        for number, future in enumerate(futures):
            future.add_done_callback(lambda _, number=number: order.append(number))
        ahead.abort()
        assert_matches_oracle(model, [future.result() for future in futures])
    assert order == [8, *range(8)]


def test_no_sequence_waits_for_ever_behind_older_episodes():
    queue, admitted = WaitingQueue(), []
    queue.add("new", priority=1)
    while "new" not in admitted:
        queue.add(len(admitted), priority=0)
        admitted.append(queue.head())
        queue.pop()
    assert admitted == [*range(64), "new"]


def prefill_of_two_rounds(engine, seed):
    """Over the need, if all first turns end before any second one begins."""
    prompts, before = random_prompts(*[100] * 20, seed=seed), engine.stats()["prefill_tokens"]
    outputs = engine.generate(prompts, fixed(29))
    engine.generate([each.prompt_token_ids + each.outputs[0].token_ids + [7] * 50 for each in outputs], fixed(2))
    return (engine.stats()["prefill_tokens"] - before) / (20 * 150)


def test_first_turns_are_parked_before_any_later_turn_has_come(model, folder, device):
    with Engine(folder, device=device, kv_cache_bytes=cache_bytes(model.config, 640)) as engine:
        engine.generate([[1, 2]], fixed(2))
        for seed in (0, 1):
            engine.update_weights(model)
            assert prefill_of_two_rounds(engine, seed) <= 1.2


@pytest.mark.parametrize("between_steps", ["update", "sleep"])
def test_work_without_episodes_parks_in_its_first_step_only(model, folder, device, between_steps):
    prompts = random_prompts(*[100] * 20)
    with Engine(folder, device=device, kv_cache_bytes=cache_bytes(model.config, 640)) as engine:
        host, outputs = engine._parts[0].core.runner.host_cache, engine.generate(prompts, fixed(20))
        assert host._slabs
        engine.update_weights(model) if between_steps == "update" else (engine.sleep(), engine.wake_up())
        assert tokens_of(engine.generate(prompts, fixed(20))) == tokens_of(outputs)
        assert not host._slabs
        engine.generate([prompts[-1] + outputs[-1].outputs[0].token_ids + [7]], fixed(2))
        assert prefill_of_two_rounds(engine, seed=1) <= 1.2


def test_a_host_cache_that_is_asked_for_is_always_used_and_bounds_the_memory(model, folder):
    sizes = {"kv_cache_bytes": cache_bytes(model.config, 320), "host_cache_bytes": cache_bytes(model.config, 800)}
    with Engine(folder, device="cpu", **sizes) as engine:
        for _ in range(2):
            engine.update_weights(model)
            engine.generate(random_prompts(*[100] * 20), fixed(20))
        core = engine._parts[0].core
        host = core.runner.host_cache
        held = [*(slab.result() for slab in host._slabs), *(each.gathered for each in host._parking)]
        assert len(core.scheduler.cache.host.pool.cached) == 50
        assert sum(tensor.nbytes for tensor in held) == sizes["host_cache_bytes"]


def test_a_host_cache_beyond_the_machine_is_refused(folder):
    with pytest.raises(PlacementError, match="GiB of host memory for host_cache_bytes"):
        Engine(folder, device="cpu", host_cache_bytes=1 << 60)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_an_update_keeps_the_cache_only_if_asked_and_scores_never_use_it(checkpoint, family, device):
    (old, folder), new, (prompt,) = checkpoint(family), tiny_model(family, seed=1), random_prompts(161)
    with Engine(folder, device=device, max_num_seqs=4) as engine:
        engine.generate([prompt], fixed(1))
        with pytest.raises(ConfigError, match="keep_cache"):
            engine.update_weights(new, keep_cache="yes")
        engine.update_weights(new, keep_cache=True)
        stale = engine.generate([prompt], fixed(4))
        assert engine.stats()["cached_tokens"] == 160 and stale[0].outputs[0].weight_versions == [1] * 4
        assert oracle_errors(new, stale).max() > 0.01 and oracle_errors(old, stale).max() > 0.01
        stale[0].outputs[0].logprobs = engine.score([prompt + stale[0].outputs[0].token_ids])[0][-4:]
        assert_matches_oracle(new, stale)
        engine.update_weights(new)
        assert_matches_oracle(new, engine.generate([prompt], fixed(4)))
        assert engine.stats()["cached_tokens"] == 160


def test_running_sequences_decode_while_a_long_prompt_is_prefilled(model, folder, device):
    with Engine(folder, device=device, max_num_seqs=4, max_prefill_tokens=20) as engine:
        steps, runner = [], engine._parts[0].core.runner
        runner.launch = lambda step, record, launch=runner.launch: steps.append(step) or launch(step, record)
        prompts = random_prompts(3, 600)
        outputs = engine.generate(prompts, [fixed(20, top_logprobs=2), fixed(3)])
    assert sum(bool(step.chunks and step.seqs) for step in steps) == 20
    assert_matches_oracle(model, outputs)


@pytest.mark.parametrize("tokens", [320, 32_000])
def test_a_cache_that_costs_time_shows_in_the_statistics_and_is_named_once(model, folder, caplog, monkeypatch, tokens):
    monkeypatch.setattr("rollout.engine.core.meter.LEAST_LOSS_SECONDS", 0)
    options = {"kv_cache_bytes": cache_bytes(model.config, tokens), "host_cache_bytes": 0, "max_model_len": 320}
    with caplog.at_level(logging.WARNING, "rollout"), Engine(folder, device="cpu", **options) as engine:
        engine.generate(random_prompts(*[30] * 16), fixed(60))
        stats, (alone,) = engine.stats(), engine.replica_stats().values()
    small = tokens == 320
    assert [("KV cache is too small" in text and "kv_cache_bytes" in text) for text in caplog.messages] == [
        True
    ] * small
    assert {bool(stats[name]) for name in ("preemptions", "recomputed_tokens", "kv_lost_seconds")} == {small}
    assert stats["prefill_tokens"] - stats["recomputed_tokens"] == 16 * 29
    assert alone["generated_tokens"] == 16 * 60 and (stats["mean_queue_seconds"] > 0) == small


def test_a_cache_that_becomes_too_small_late_in_a_run_is_named(model, folder, caplog, monkeypatch):
    monkeypatch.setattr("rollout.engine.core.meter.LEAST_LOSS_SECONDS", 0)
    with Engine(folder, device="cpu", kv_cache_bytes=cache_bytes(model.config, 320), max_model_len=320) as engine:
        engine._parts[0].core._meter.tick(3600)
        engine.generate(random_prompts(*[30] * 16), fixed(60))
    assert caplog.text.count("KV cache is too small") == 1


def test_waiting_for_room_costs_nothing_while_prefill_fills_the_steps(model, folder):
    with Engine(folder, device="cpu", kv_cache_bytes=cache_bytes(model.config, 320), max_model_len=320) as engine:
        engine.score(random_prompts(*[200] * 16))
        assert engine.stats()["kv_lost_seconds"] == 0


def test_recent_rates_forget_what_lifetime_ones_keep(engine, monkeypatch):
    prompts = random_prompts(321)
    engine.generate(prompts, fixed(1, n=4))
    assert engine.stats()["recent_cache_hit_rate"] == engine.stats()["cache_hit_rate"] == 0.75
    monkeypatch.setattr("rollout.engine.core.meter.RECENT_SECONDS", 0)
    engine.generate([[5]], fixed(40))
    assert (engine.stats()["recent_cache_hit_rate"], engine.stats()["cache_hit_rate"]) == (0, 0.75)
