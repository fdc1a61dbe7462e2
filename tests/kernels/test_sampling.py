import pytest
import torch

from rollout.kernels.logits_processing import ProcessedLogits, new_processed_logits
from rollout.kernels.logprobs import logprobs
from rollout.kernels.sampling import sample, sample_reference
from rollout.kernels.slots import FAILED, SamplerOutput, advance, advance_reference, new_sampler_output

from .helpers import ints, slot_state

VOCAB = 17_000
SETTINGS = {
    "plain": {},
    "greedy": {"temperature": 0.0},
    "cold": {"temperature": 0.6},
    "top_k": {"top_k": 5},
    "top_p": {"top_p": 0.8, "temperature": 1.3},
    "top_k_beyond_the_shortlist": {"top_k": 1000, "top_p": 0.99, "temperature": 3.0},
    "top_k_after_edits": {"top_k": 3, "bias": {5: 40.0}, "min_length": 9, "stop_ids": [7, 9]},
    "min_p": {"min_p": 0.1},
    "all_filters": {"top_k": 40, "top_p": 0.9, "min_p": 0.01},
    "top_k_beyond_vocabulary": {"top_k": 100_000},
    "penalties": {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": -0.7, "bias": {7: 9.0}},
    "greedy_with_bias": {"temperature": 0.0, "bias": {3000: 50.0, 16_999: 99.0}},
    "stop_held_back": {"min_length": 9, "stop_ids": [7, 2100]},
    "sparse_mask": {"allowed": [31, 32, 9000, 16_999], "bias": {7: 90.0}, "top_k": 40, "top_p": 0.99},
    "dense_mask_and_bad_words": {"allowed": range(8, VOCAB, 2), "bad_words": [[7, 2100], [16_960]], "top_k": 3},
}


def draw(op, logits, state, slots):
    scores = ProcessedLogits(*(x.fill_(torch.nan) for x in new_processed_logits(*logits.shape, logits.device)))
    draws = op(logits, state, slots, scores)
    return draws, (scores.table >= scores.cutoffs[:, None]).sum(dim=1) * state.processed


@pytest.mark.parametrize("name", SETTINGS)
def test_kernel_draws_what_the_reference_draws(triton_device, dtype, name):
    logits = (3 * torch.randn(4, VOCAB, device=triton_device)).to(dtype)
    logits[:, [7, 9, 2100, 16_960]] = 11.0
    state, slots = slot_state(4, triton_device, history=(9, 7, 7, 2100, 7), **SETTINGS[name])
    actual, expected = draw(sample, logits, state, slots), draw(sample_reference, logits, state, slots)
    assert 0 <= actual[0].tokens.min() <= actual[0].tokens.max() < VOCAB
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("op", [sample, sample_reference])
@pytest.mark.parametrize("settings", [{}, {"temperature": 0.0}, {"top_p": 0.5, "top_k": 3}])
def test_bad_logits_fail_their_own_row_only(triton_device, op, settings):
    logits = torch.randn(4, VOCAB, device=triton_device)
    logits[0, 3000], logits[1, 5], logits[2] = torch.nan, torch.inf, -torch.inf
    tokens = draw(op, logits, *slot_state(4, triton_device, **settings))[0].tokens
    assert (tokens == FAILED).tolist() == [True, True, True, False]


@pytest.mark.parametrize("op", [sample, sample_reference])
def test_masks_and_bad_words_exclude_exactly_their_tokens(triton_device, op):
    prompt, generated = [40, 41], list(range(50, 64))
    begun = [[1], [63, 2], [62, 63, 3], [*generated, 4]]
    others = [[62, 5], [61, 63, 6], [41, *generated, 7], *([9, 8] for _ in range(70))]
    words = [*others, *begun]
    state, slots = slot_state(3, triton_device, prompt + generated, bad_words=words, allowed=[*range(9), 31, 32, 99])
    state.masked[1], state.mask[2] = 0, 0
    scores = new_processed_logits(3, 100, triton_device)
    tokens = op(torch.randn(3, 100, device=triton_device), state, slots, scores).tokens
    kept = [row.isfinite().nonzero()[:, 0].tolist() for row in scores.table]
    assert kept == [[0, 5, 6, 7, 8, 31, 32, 99], [0, *range(5, 100)], []]
    assert (tokens == FAILED).tolist() == [False, False, True]


@pytest.mark.gpu
def test_scoring_gives_the_bits_that_sampling_reported(dtype):
    logits = (3 * torch.randn(300, 151_936, device="cuda")).to(dtype)
    state, slots = slot_state(300, "cuda", temperature=0.7, top_p=0.9)
    draws = sample(logits, state, slots, new_processed_logits(*logits.shape, "cuda"))
    assert torch.equal(logprobs(logits, draws.tokens[:, None], state.temperature)[:, 0], draws.logprobs)


@pytest.mark.parametrize("op", [advance, advance_reference])
def test_advance_appends_and_ends_sequences(triton_device, op):
    state, _ = slot_state(5, triton_device, stop_ids=[8])
    state.max_length[1], state.position[0] = 4, -1
    slots, counts = ints([4, 3, 2, 1, 0], triton_device), ints([1, 0, 0, 0, 0], triton_device)
    floats = torch.arange(5.0, device=triton_device)
    record = SamplerOutput(*(x.zero_() for x in new_sampler_output(5, 2, device=triton_device)))
    op(state, slots, SamplerOutput(ints([0, 8, FAILED, 6, 7], triton_device), -floats, floats), record, counts)
    assert state.position.tolist() == [-1, -1, -1, -1, 3]
    assert state.tokens[:, 3].tolist() == [0, 6, FAILED, 8, 0]
    assert counts.tolist() == [2, 1, 1, 1, 0]
    assert record.tokens[:, 0].tolist() == [0, 8, FAILED, 6, 0]
    assert record.logprobs[:, 0].tolist() == [0, -1, -2, -3, 0]
    assert record.sampler_logprobs[:, 0].tolist() == [0, 1, 2, 3, 0]
