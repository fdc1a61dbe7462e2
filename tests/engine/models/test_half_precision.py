"""The engine's error against fp32, beside that of transformers in the same dtype. `pytest -s` prints both."""

import contextlib

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollout import Engine

from ...models import SMOL, fixed, oracle_logits, oracle_logprobs, random_prompts, tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)]
TOKENS = 128
REAL_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
"""A tiny head's output is now and then nearly zero, and its norm makes the largest error a matter of chance."""


def model_of(family):
    return tiny_model(family, **(REAL_HEADS if "qwen3_5" in family else {}))


def sampled(source, dtype, folder, **settings):
    """The same weights in fp32 and in `dtype`, and the engine's samples with their ids from the prompt on."""
    source.to(dtype).save_pretrained(folder)
    exact, stock = (AutoModelForCausalLM.from_pretrained(folder, dtype=own).cuda() for own in (torch.float32, dtype))
    with Engine(folder, max_num_seqs=16, kv_cache_bytes=1 << 29) as engine:
        outputs = engine.generate(random_prompts(5, 60, 300, 600), fixed(TOKENS, n=4, **settings))
    return exact, stock, [(own, group.prompt_token_ids + own.token_ids) for group in outputs for own in group.outputs]


def logprobs(model, ids):
    return oracle_logits(model, ids[:-1])[-TOKENS:].log_softmax(dim=1)[range(TOKENS), ids[-TOKENS:]]


def errors(exact, stock, samples):
    """Ours and theirs."""
    truth = torch.stack([logprobs(exact, ids) for _, ids in samples])
    ours, theirs = [own.logprobs for own, _ in samples], [logprobs(stock, ids) for _, ids in samples]
    return (torch.tensor(ours) - truth).abs(), (torch.stack(theirs) - truth).abs()


def ratios(label, ours, theirs):
    """Of the mean errors, and of the largest."""
    print(f"{label}: mean {ours.mean():.5f} / {theirs.mean():.5f}, max {ours.max():.4f} / {theirs.max():.4f}")
    return ours.mean() / theirs.mean(), ours.max() / theirs.max()


@contextlib.contextmanager
def before_experts(model, hook):
    """`hook(router, hidden, chosen)` may return other experts and their shares."""

    def call(router, hidden, chosen, shares):
        return hidden, *(hook(router, hidden, chosen) or (chosen, shares))

    with contextlib.ExitStack() as hooks:
        for block in (layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")):
            hooks.enter_context(block.experts.register_forward_pre_hook(lambda _, args, b=block: call(b.gate, *args)))
        yield


def on_routes(model, ids, routes):
    """`routes` has each layer's experts for every token."""
    remaining = iter(routes)

    def replay(router, hidden, _):
        chosen = torch.as_tensor(next(remaining), device=hidden.device).long()
        shares = (hidden @ router.weight.T).softmax(dim=1).gather(1, chosen)
        renormalise = getattr(model.config, "norm_topk_prob", True)
        return chosen, shares / shares.sum(dim=1, keepdim=True) if renormalise else shares

    with before_experts(model, replay):
        return logprobs(model, ids)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "qwen3_5", SMOL])
def test_a_dense_model_is_about_as_close_as_transformers(family, dtype, tmp_path):
    source = AutoModelForCausalLM.from_pretrained(SMOL) if family == SMOL else model_of(family)
    assert max(ratios(f"{family} {dtype}", *errors(*sampled(source, dtype, tmp_path)))) <= 1.5


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "qwen3_5_moe"])
def test_so_are_experts(family, dtype, tmp_path):
    """A rounding can tip a router, by chance and on either side, so the errors are also compared on equal routes."""
    exact, stock, samples = sampled(model_of(family), dtype, tmp_path, return_routed_experts=True)
    mean, largest = ratios(f"{family} {dtype}", *errors(exact, stock, samples))
    assert mean <= 1.5
    if (family, dtype) != ("mixtral", torch.float16):  # there, a tipped router gives twice transformers' largest error
        assert largest <= 1.5

    ours, theirs, routes = [], [], []
    for sample, ids in samples:
        ours.append(torch.tensor(sample.logprobs) - on_routes(exact, ids, sample.routed_experts.swapaxes(0, 1)))
        routes.clear()
        with before_experts(stock, lambda router, hidden, chosen: routes.append(chosen)):
            rounded = logprobs(stock, ids)
        theirs.append(rounded - on_routes(exact, ids, routes))
    assert max(ratios(f"{family} {dtype}, routes replayed", torch.cat(ours).abs(), torch.cat(theirs).abs())) <= 1.5


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_over_8000_tokens_a_recurrent_state_is_no_further_off_than_transformers(family, dtype, tmp_path):
    sizes = {"hidden_size": 512, "head_dim": 256, **REAL_HEADS}
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    source = tiny_model(family, **sizes, **layers, max_position_embeddings=8192, initializer_range=0.05)
    source.to(dtype).save_pretrained(tmp_path)
    exact, stock = (AutoModelForCausalLM.from_pretrained(tmp_path, dtype=own).cuda() for own in (torch.float32, dtype))
    with Engine(tmp_path, max_num_seqs=4, kv_cache_bytes=1 << 28) as engine:
        (output,) = engine.generate([[5]], fixed(8000, n=2))
    truth, theirs = (
        torch.stack([oracle_logprobs(model, [5, *sample.token_ids]) for sample in output.outputs])
        for model in (exact, stock)
    )
    ours = torch.tensor([sample.logprobs for sample in output.outputs])
    for first in (0, 6000):
        errors = ((each - truth)[:, first:].abs() for each in (ours, theirs))
        assert ratios(f"{family} {dtype}, tokens {first} to 8000", *errors)[0] <= 1
