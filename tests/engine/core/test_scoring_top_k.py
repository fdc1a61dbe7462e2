"""`score_top_k` on an engine. tests/test_rl_loop.py has it on a pool too."""

import numpy as np
import pytest
import torch

from rollout import Engine, InvalidRequestError, RolloutError
from rollout.engine import limits

from ...marks import slow_except
from ...models import FAMILIES, VOCAB, assert_top_k_matches_oracle, fixed, random_prompts, tiny_model
from ...waiting import wait_for

SEQUENCES = random_prompts(2, 150, 33)


@pytest.mark.parametrize("family", slow_except([*FAMILIES, "transformers"], "qwen3_5_moe"))
def test_every_family_matches_the_oracle_across_chunks(checkpoint, device, family):
    model, folder = checkpoint("qwen2" if family == "transformers" else family)
    options = {"max_num_seqs": 4, "max_prefill_tokens": 64, "kv_cache_bytes": 1 << 22}
    with Engine(folder, device=device, family=family if family == "transformers" else "auto", **options) as engine:
        assert_top_k_matches_oracle(model, SEQUENCES, engine.score_top_k(SEQUENCES, 7, temperature=1.5), 1.5)


def test_a_token_has_the_bits_that_score_gives_it(engine):
    for sequence in SEQUENCES:
        ((ids, logprobs),), (scores,) = engine.score_top_k([sequence], VOCAB), engine.score([sequence])
        assert logprobs[ids == np.array(sequence[1:])[:, None]].tolist() == scores


def test_a_sample_s_top_logprobs_break_ties_in_the_same_way(tmp_path, device):
    model, prompt = tiny_model("llama"), SEQUENCES[2]
    model.lm_head.weight.data[:] = model.lm_head.weight.data[torch.arange(VOCAB) % 8]
    model.save_pretrained(tmp_path)
    with Engine(tmp_path, device=device, max_num_seqs=4) as engine:
        (sample,) = engine.generate([prompt], fixed(3, top_logprobs=5))[0].outputs
        ((ids, _),) = engine.score_top_k([prompt + sample.token_ids], 5)
    assert list(map(list, sample.top_logprobs)) == ids[-3:].tolist()


def test_different_kinds_of_scoring_share_a_step_and_start_over_after_an_update(engine, model):
    (long,) = random_prompts(1000)
    batch, start_top_k = [long, long, *SEQUENCES], engine._start_top_k_scoring
    started = [start_top_k(batch, 3, 1.0), engine._start_scoring(batch, 1.0), start_top_k(batch, 5, 1.0)]
    wait_for(lambda: engine.stats()["prefill_tokens"])
    engine.update_weights(model, running="keep")
    three, plain, five = ([future.result() for future in futures] for futures in started)
    assert [len(scores) for scores in plain] == [999, 999, 1, 149, 32]
    for results, k in ((three, 3), (five, 5)):
        assert {ids.shape[1] for ids, _ in results} == {k}
        assert_top_k_matches_oracle(model, [long, *SEQUENCES], results[1:])


def test_bad_input_is_refused_before_anything_runs(engine, monkeypatch):
    for k in (0, -1, 1025, 2.0, True, None):
        with pytest.raises(InvalidRequestError, match="k must be an integer from 1 to 320"):
            engine.score_top_k(SEQUENCES, k)
    with pytest.raises(InvalidRequestError, match="sequence 1: it has 1025 tokens"):
        engine.score_top_k([[7], [7] * 1025], 1)
    monkeypatch.setattr(limits, "MAX_CANDIDATE_BYTES", 182 * 4 * 12)
    with pytest.raises(InvalidRequestError, match="k=5 for 182 tokens would take"):
        engine.score_top_k(SEQUENCES, 5)
    assert engine.stats()["prefill_tokens"] == 0
    assert len(engine.score_top_k(SEQUENCES, 4)) == 3


def test_logits_that_are_not_finite_fail_the_call(engine, model):
    engine.update_weights({"model.norm.weight": torch.full_like(model.model.norm.weight, 3e38)}, partial=True)
    with pytest.raises(RolloutError, match="NaN"):
        engine.score_top_k(SEQUENCES, 3)
