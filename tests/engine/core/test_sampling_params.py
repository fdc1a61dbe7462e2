import json
import shutil

import pytest

from rollout import Engine, SamplingParams

from ...models import EOS, fixed, oracle_logits, random_prompts

(PROMPT,) = random_prompts(12)
pytestmark = pytest.mark.usefixtures("several_steps")


def sample_of(engine, params):
    return engine.generate([PROMPT], params)[0].outputs[0]


def test_settings_mix_freely_within_a_batch(engine):
    each = [
        fixed(20, seed=seed, **settings)
        for seed, settings in enumerate(
            [
                {},
                {"temperature": 0},
                {"top_k": 3, "top_logprobs": 4},
                {"top_p": 0.5, "return_kept_ids": True},
                {"min_p": 0.2, "temperature": 1.5, "top_logprobs": 1},
                {"repetition_penalty": 3.0, "presence_penalty": -2, "frequency_penalty": 1},
                {"logit_bias": {9: 6, "10": 6}},
                {"stop_token_ids": range(100), "min_tokens": 3},
            ]
        )
    ]
    for together, params in zip(engine.generate([PROMPT] * len(each), each), each, strict=True):
        alone, (mixed,) = sample_of(engine, params), together.outputs
        assert (mixed.token_ids, mixed.kept_ids, mixed.finish_reason) == (
            alone.token_ids,
            alone.kept_ids,
            alone.finish_reason,
        )
        assert mixed.sampler_logprobs == pytest.approx(alone.sampler_logprobs, abs=1e-4)


def test_penalties_see_the_prompt_and_the_completion_as_they_should(engine, model):
    params = fixed(30, repetition_penalty=1.4, presence_penalty=-3.0, frequency_penalty=0.7, logit_bias={PROMPT[0]: 5})
    sample = sample_of(engine, params)
    assert len(set(sample.token_ids)) < 30
    logits = oracle_logits(model, PROMPT + sample.token_ids)[len(PROMPT) - 1 : -1]
    logits[:, PROMPT[0]] += 5
    for at, (x, token) in enumerate(zip(logits, sample.token_ids, strict=True)):
        earlier = sample.token_ids[:at]
        for seen in {*PROMPT, *earlier}:
            x[seen] = x[seen] / 1.4 if x[seen] > 0 else x[seen] * 1.4
            x[seen] -= 0.7 * earlier.count(seen) - 3.0 * (seen in earlier)
        assert sample.sampler_logprobs[at] == pytest.approx(x.log_softmax(0)[token].item(), abs=1e-4)


def test_top_logprobs_and_kept_ids_let_a_trainer_replay_the_draw(engine, model):
    sample = sample_of(engine, fixed(9, temperature=0.8, top_k=20, top_p=0.8, top_logprobs=130, return_kept_ids=True))
    logprobs = (oracle_logits(model, PROMPT + sample.token_ids)[len(PROMPT) - 1 : -1] / 0.8).log_softmax(1)
    rows = zip(logprobs, sample.token_ids, sample.top_logprobs, sample.kept_ids, sample.sampler_logprobs, strict=True)
    for row, token, top, kept, drawn in rows:
        best = row.topk(130)
        assert list(top.values()) == pytest.approx(best.values.tolist(), abs=2e-4)
        assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=2e-4)
        count = int((best.values[:20].softmax(0).cumsum(0) < 0.8).sum()) + 1
        assert kept == sorted(best.indices[:count].tolist())
        assert drawn == pytest.approx((row[token] - row[kept].logsumexp(0)).item(), abs=1e-4)
    assert sample_of(engine, fixed(1)).top_logprobs is sample_of(engine, fixed(1)).kept_ids is None


def test_extras_stay_with_their_rows_in_a_large_batch(folder, device):
    with Engine(folder, device=device, max_num_seqs=200, kv_cache_bytes=1 << 22) as engine:
        (output,) = engine.generate([[5]], fixed(3, n=200, top_k=4, top_logprobs=4, return_kept_ids=True))
    for sample in output.outputs:
        assert [sorted(top) for top in sample.top_logprobs] == sample.kept_ids
        assert [top[token] for top, token in zip(sample.top_logprobs, sample.token_ids, strict=True)] == sample.logprobs


def test_stop_ids_end_a_sample_but_not_before_min_tokens(engine):
    eager = {"logit_bias": {EOS: 50}, "max_tokens": 9}
    sample = sample_of(engine, SamplingParams(**eager))
    assert (sample.token_ids, sample.finish_reason, sample.stop_reason, sample.text) == ([EOS], "stop", EOS, None)
    assert sample_of(engine, SamplingParams(min_tokens=5, **eager)).token_ids.index(EOS) == 5
    sample = sample_of(engine, SamplingParams(ignore_eos=True, **eager))
    assert (sample.token_ids, sample.finish_reason, sample.stop_reason) == ([EOS] * 9, "length", None)
    assert sample_of(engine, SamplingParams(ignore_eos=True, stop_token_ids=[EOS], **eager)).token_ids == [EOS]


def test_every_eos_id_of_the_checkpoint_counts_and_nothing_else_of_its_generation_config(
    folder, tmp_path, engine, device
):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [7, 8], "repetition_penalty": 9, "top_k": 1})
    )
    with Engine(tmp_path, device=device, max_num_seqs=4) as other:
        for token in (7, 8):
            assert sample_of(other, SamplingParams(logit_bias={token: 50})).token_ids == [token]
        assert sample_of(other, fixed(20)).token_ids == sample_of(engine, fixed(20)).token_ids


def test_a_vanishing_temperature_is_greedy(engine):
    greedy = sample_of(engine, fixed(10, temperature=0))
    assert sample_of(engine, fixed(10, temperature=1e-9)).token_ids == greedy.token_ids
    assert sample_of(engine, fixed(10, top_p=1e-9)).token_ids == greedy.token_ids
    assert greedy.sampler_logprobs == [0.0] * 10
