"""Sampled frequencies against distributions that are worked out here, independently and in float64."""

import numpy as np
import pytest
import torch
from scipy import stats

from rollout.kernels import sampling
from rollout.kernels.logits_processing import new_processed_logits
from rollout.kernels.sampling import sample, sample_reference

from ..marks import slow_except
from .helpers import slot_state

VOCAB = 24
HISTORY, PROMPT_LENGTH = (3, 9, 9, 17, 5, 17, 17), 3
CASES = {
    "plain": {},
    "temperature": {"temperature": 0.6},
    "top_k": {"top_k": 6},
    "top_p": {"top_p": 0.7},
    "min_p": {"min_p": 0.25},
    "repetition_penalty": {"repetition_penalty": 2.5},
    "presence_penalty": {"presence_penalty": -1.5},
    "frequency_penalty": {"frequency_penalty": -0.8},
    "logit_bias": {"bias": {0: 3.0, 9: -2.0, 17: -np.inf}},
    "min_tokens": {"min_length": 9, "stop_ids": [9, 12]},
    "together": {
        "temperature": 1.4,
        "top_k": 12,
        "top_p": 0.9,
        "min_p": 0.05,
        "repetition_penalty": 1.3,
        "presence_penalty": -0.4,
        "frequency_penalty": 0.3,
        "bias": {5: 1.0},
    },
}


def logits_row():
    logits = np.random.default_rng(0).normal(size=VOCAB)
    logits[[3, 5, 9, 17, 23]] = [1.9, 1.2, 2.1, 1.7, 3.0]
    return logits.astype(np.float32)


def exact_distribution(settings):
    x = logits_row().astype(np.float64)
    for token, bias in settings.get("bias", {}).items():
        x[token] += bias
    for token in set(HISTORY):
        x[token] *= settings.get("repetition_penalty", 1) ** (-1 if x[token] > 0 else 1)
        if count := HISTORY[PROMPT_LENGTH:].count(token):
            x[token] -= settings.get("presence_penalty", 0) + count * settings.get("frequency_penalty", 0)
    p = np.exp(x / settings.get("temperature", 1))
    p[settings.get("stop_ids", [])] = 0
    p[p < settings.get("min_p", 0) * p.max()] = 0
    ranked = np.argsort(-p)
    p[ranked[settings.get("top_k", VOCAB) :]] = 0
    p[ranked[np.cumsum(p[ranked]) - p[ranked] >= settings.get("top_p", 2) * p.sum()]] = 0
    return p / p.sum()


def fit(counts, p):
    """The chi-square p-value, with rare tokens pooled so that every cell expects at least five."""
    expected, order = p * counts.sum(), np.argsort(p)
    pooled = max(int((expected < 5).sum()), int((np.cumsum(expected[order]) < 5).sum()) + 1)
    cells = [[x[order[:pooled]].sum(), *x[order[pooled:]]] for x in (counts, expected)]
    return stats.chisquare(*cells).pvalue


def check(op, device, rows, settings):
    logits = torch.tensor(logits_row(), device=device).repeat(rows, 1)
    state, slots = slot_state(rows, device, HISTORY, PROMPT_LENGTH, **settings)
    tokens, logprobs, sampler_logprobs = (
        x.cpu().numpy() for x in op(logits, state, slots, new_processed_logits(rows, VOCAB, device))
    )

    p, counts = exact_distribution(settings), np.bincount(tokens, minlength=VOCAB)
    assert not counts[p == 0].any()
    assert fit(counts, p) > 1e-3
    np.testing.assert_allclose(sampler_logprobs, np.log(p[tokens]), atol=1e-5)
    raw = torch.tensor(logits_row() / settings.get("temperature", 1)).log_softmax(0).numpy()
    np.testing.assert_allclose(logprobs, raw[tokens], atol=1e-5)
    if settings:
        assert fit(counts, exact_distribution({})) < 1e-3, "too few draws to tell this setting from none"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that this vocabulary has several blocks, and both levels of the draw take part."""
    monkeypatch.setattr(sampling, "BLOCK", 8)


@pytest.mark.parametrize("name", CASES)
def test_the_reference_draws_from_the_exact_distribution(name):
    check(sample_reference, "cpu", 5000, CASES[name])


@pytest.mark.parametrize("name", slow_except(CASES, "together"))
def test_the_kernel_draws_from_the_exact_distribution(triton_device, name):
    check(sample, triton_device, 50_000 if triton_device.type == "cuda" else 150, CASES[name])


@pytest.mark.gpu
def test_the_kernel_draws_from_the_exact_distribution_of_a_whole_vocabulary(monkeypatch):
    monkeypatch.undo()
    row = (3 * torch.randn(151_936, device="cuda")).bfloat16()
    logits, scores = row.repeat(2000, 1), new_processed_logits(2000, len(row), "cuda")
    state, slots = slot_state(2000, "cuda")
    tokens = []
    for position in range(200):
        state.position.fill_(position)
        tokens.append(sample(logits, state, slots, scores).tokens)
    counts = torch.cat(tokens).bincount(minlength=len(row)).cpu().numpy()
    assert fit(counts, row.double().softmax(0).cpu().numpy()) > 1e-3
