"""What is kept, shared and given up of recurrent states and of the pages behind a window."""

from dataclasses import replace

import pytest
import torch

from rollout import ConfigError, Engine

from ...models import SMOL, assert_matches_oracle, cache_bytes, fixed, oracle_logprobs, random_prompts, tiny_model
from ...waiting import under_way, wait_for

pytestmark = pytest.mark.usefixtures("several_steps")


@pytest.fixture
def model(checkpoint):
    return checkpoint("qwen3_5")[0]


@pytest.fixture
def folder(checkpoint):
    return checkpoint("qwen3_5")[1]


def prefilled(engine, model, prompts, params):
    """How many tokens it takes to give the right samples, and those."""
    before = engine.stats()["prefill_tokens"]
    outputs = engine.generate(prompts, params)
    assert_matches_oracle(model, outputs)
    return engine.stats()["prefill_tokens"] - before, outputs


@pytest.mark.parametrize("length", [1, 16, 17, 321, 330])
def test_a_group_prefills_its_prompt_once(engine, model, length):
    tokens, _ = prefilled(engine, model, random_prompts(length), fixed(20, n=6))
    assert tokens == length - 1 + 5 * ((length - 1) % 16)


@pytest.mark.parametrize("room", [16 * 24, 16 * 60])
def test_so_it_does_if_its_samples_must_wait_for_memory(model, folder, device, room):
    with Engine(folder, device=device, kv_cache_bytes=cache_bytes(model.config, room, states=3)) as engine:
        tokens, _ = prefilled(engine, model, random_prompts(*[321] * 3), fixed(60, n=4))
    assert tokens < 4 * 320


def test_a_later_turn_starts_from_the_state_that_the_last_ended_with(engine, model):
    (prompt,), params = random_prompts(150), fixed(90, stop_token_ids=range(312, 320))
    episodes, reasons = [prompt] * 6, set()
    for turn in range(3):
        tokens, outputs = prefilled(engine, model, episodes, [replace(params, seed=6 * turn + i) for i in range(6)])
        assert not turn or tokens < 6 * (len(prompt[:20]) + 16)
        episodes = [each.prompt_token_ids + each.outputs[0].token_ids + prompt[:20] for each in outputs]
        reasons |= {each.outputs[0].finish_reason for each in outputs}
    assert reasons == {"stop", "length"}


def test_so_it_does_after_a_stop_string_which_the_device_runs_past(tmp_path, device):
    model = tiny_model("qwen3_5", vocab_size=49_152)
    model.save_pretrained(tmp_path)
    with Engine(tmp_path, device=device, tokenizer=SMOL, max_num_seqs=16) as engine:
        (output,) = engine.generate(random_prompts(20), fixed(60, n=16, min_tokens=20, stop=["ing"]))
        turns = [output.prompt_token_ids + sample.token_ids for sample in output.outputs]
        assert any((len(turn) - 1) % 16 > 12 for turn in turns), "the device entered no further block"
        assert prefilled(engine, model, turns, fixed(2))[0] == sum((len(turn) - 1) % 16 for turn in turns)
        assert prefilled(engine, model, [turn[:-4] + [5] * 4 for turn in turns], fixed(2))[0] < 16 * 20


@pytest.mark.parametrize("length", [321, 324])
def test_and_if_a_template_has_dropped_the_end_of_the_prompt(engine, model, length):
    prompt, reply = random_prompts(length, 30)
    engine.generate([prompt], fixed(40))
    assert prefilled(engine, model, [prompt[:-5] + reply], fixed(2))[0] < len(reply) + 32


def test_aborted_samples_resume_from_their_states_wherever_in_a_page_they_were(engine, model):
    futures = [engine.submit(prompt, fixed(900)) for prompt in random_prompts(*range(1, 17))]
    wait_for(lambda: engine.stats()["generated_tokens"] > 16 * 40)
    engine.abort_all()
    aborted = [future.result() for future in futures]
    turns = [output.prompt_token_ids + output.outputs[0].token_ids for output in aborted]
    assert prefilled(engine, model, turns, fixed(1))[0] == sum((len(turn) - 1) % 16 for turn in turns)


def test_prompts_with_a_common_start_share_it_from_the_third_on(engine, model):
    common, *ends = random_prompts(320, *[100] * 6)
    assert prefilled(engine, model, [common + end for end in ends], fixed(2))[0] == 2 * 320 + 6 * 99


def test_the_same_memory_serves_many_states_or_one_long_sequence(model, folder, device):
    size = cache_bytes(model.config, 16 * 20, states=20)
    with Engine(folder, device=device, kv_cache_bytes=size) as engine:
        for prompts, params in ((random_prompts(*[3] * 16), fixed(9)), (random_prompts(1000), fixed(20))):
            tokens, _ = prefilled(engine, model, prompts, params)
            assert tokens == sum(map(len, prompts)) - len(prompts)
        stats = engine.stats()
    assert (stats["preemptions"], stats["kv_used_tokens"]) == (0, 0)


def test_snapshots_are_evicted_oldest_first(model, folder, device):
    prompts = random_prompts(*[45] * 12)
    size = cache_bytes(model.config, 400, states=5)
    with Engine(folder, device=device, kv_cache_bytes=size, host_cache_bytes=0) as engine:
        for prompt in prompts:
            engine.generate([prompt], fixed(1))
        assert [prefilled(engine, model, [prompts[i]], fixed(1))[0] for i in (-1, 0)] == [12, 44]


def test_a_cache_with_no_room_for_states_is_refused(model, folder):
    with pytest.raises(ConfigError, match=r"holds 0 tokens beside \d+ bytes of recurrent states.*raise kv_cache_bytes"):
        Engine(folder, device="cpu", kv_cache_bytes=cache_bytes(model.config, 64, states=1))


def test_no_state_outlives_its_weights_and_a_sleeping_sample_goes_on(engine, model):
    (prompt,), new = random_prompts(100), tiny_model("qwen3_5", seed=1)
    future = under_way(engine, prompt, fixed(400))
    engine.sleep(running="keep")
    engine.wake_up()
    assert_matches_oracle(model, [future.result()])
    engine.update_weights(new)
    assert prefilled(engine, new, [prompt], fixed(5))[0] == 99


def test_scoring_in_chunks_agrees_with_transformers(model, folder, device):
    sequences = random_prompts(2, 16, 17, 33, 200)
    with Engine(folder, device=device, max_prefill_tokens=5) as engine:
        for ids, scores in zip(sequences, engine.score(sequences), strict=True):
            assert (torch.tensor(scores) - oracle_logprobs(model, ids)).abs().max() <= 1e-4


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_model_may_have_no_attention_at_all(tmp_path, device, family):
    model = tiny_model(family, layer_types=["linear_attention"] * 2, use_cache=False)
    model.save_pretrained(tmp_path)
    with Engine(tmp_path, device=device, max_num_seqs=8) as engine:
        assert prefilled(engine, model, random_prompts(33), fixed(20, n=3))[0] == 32


@pytest.mark.parametrize("options", [{}, {"family": "transformers"}], ids=["native", "transformers"])
def test_sequences_outgrow_a_cache_that_holds_little_more_than_their_windows(checkpoint, device, options):
    model, folder = checkpoint("mistral")
    with Engine(folder, device=device, kv_cache_bytes=cache_bytes(model.config, 320), **options) as engine:
        assert_matches_oracle(model, engine.generate(random_prompts(600, 5), fixed(100, n=2)))
        stats = engine.stats()
    assert (stats["preemptions"], stats["kv_used_tokens"]) == (0, 0)
    assert stats["prefill_tokens"] == 599 + 7 + 2 * 4


def test_only_the_layers_without_a_window_keep_all_their_pages(checkpoint, device):
    model, folder = checkpoint("qwen2_window")
    with Engine(folder, device=device, kv_cache_bytes=cache_bytes(model.config, 480)) as engine:
        (first,) = prefilled(engine, model, random_prompts(700), fixed(100))[1]
        assert prefilled(engine, model, [first.prompt_token_ids + first.outputs[0].token_ids], fixed(9))[0] == 15


def test_a_prefix_is_evicted_from_its_end_in_all_tables_alike(tmp_path, device):
    model, (first, second) = tiny_model("qwen2_window", sliding_window=500), random_prompts(160, 240)
    model.save_pretrained(tmp_path)
    with Engine(tmp_path, device=device, kv_cache_bytes=cache_bytes(model.config, 320), host_cache_bytes=0) as engine:
        counts = [prefilled(engine, model, [prompt], fixed(1))[0] for prompt in (first, second, first)]
    assert counts == [159, 239, 159 - (320 - 240)]
