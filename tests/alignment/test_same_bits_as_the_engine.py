"""On a GPU, in half precision, an aligned model's logprobs are the engine's. Each comparison is `torch.equal`."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import Engine, align, to_tensors, token_logprobs

from ..engine.core.test_same_bits import SHAPES, VOCAB
from ..models import fixed
from ..processes import ROOT
from .batches import gradients_of, padded, plain_logprobs, relative_error, scored, sequences

pytestmark = pytest.mark.gpu


def two_layers(family, **settings):
    return AutoConfig.for_model(family, num_hidden_layers=2, vocab_size=VOCAB, **SHAPES[family] | settings)


WINDOWS = {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1}
MODELS = {
    "qwen2.5-1.5b": (AutoConfig.from_pretrained(ROOT / "benchmarks/shapes/qwen2.5-1.5b"), torch.bfloat16),
    "qwen3": (two_layers("qwen3", **WINDOWS), torch.bfloat16),
    "llama": (two_layers("llama", attention_bias=True, mlp_bias=True, max_position_embeddings=4096), torch.float16),
}


@pytest.fixture(scope="module", params=MODELS)
def stock(request):
    config, dtype = MODELS[request.param]
    torch.manual_seed(0)
    with torch.device("cuda"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="module")
def aligned(stock):
    return align(copy.deepcopy(stock))


@pytest.fixture(scope="module")
def samples(aligned, tmp_path_factory):
    """By temperature. The longest sequences have 4,096 tokens."""
    aligned.config.save_pretrained(folder := tmp_path_factory.mktemp("shape"))
    options = {"dtype": aligned.dtype, "max_model_len": 4096, "max_num_seqs": 8, "kv_cache_bytes": 1 << 30}
    with Engine(folder, loader="empty", **options) as engine:
        engine.update_weights(aligned)
        prompts, lengths = sequences(3500, 1, 300, vocab=VOCAB), (596, 1500, 41)
        return {t: engine.generate(prompts, [fixed(n, n=2, temperature=t) for n in lengths]) for t in (1.0, 0.7)}


def assert_equal(model, outputs, side):
    pairs = [(output.prompt_token_ids, sample) for output in outputs for sample in output.outputs]
    ids, mask = padded([prompt + sample.token_ids for prompt, sample in pairs], side, "cuda")
    logprobs = token_logprobs(model, ids, mask, temperature=outputs[0].params.temperature).detach()
    for row, (_, sample) in enumerate(pairs):
        own = scored(logprobs[row, None], mask[row, None])[-len(sample.logprobs) :]
        assert torch.equal(own.cpu(), torch.tensor(sample.logprobs))


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("side", ["right", "left"])
@torch.no_grad()
def test_every_sampled_token(aligned, samples, temperature, side):
    assert_equal(aligned, samples[temperature], side)


def test_in_any_batch_and_while_training(aligned, samples):
    for output in samples[0.7]:
        assert_equal(aligned.train(), [output], "both")


@torch.no_grad()
def test_with_fp32_weights_under_autocast(aligned, samples):
    with torch.autocast("cuda", aligned.dtype):
        assert_equal(copy.deepcopy(aligned).float(), samples[0.7], "right")


@torch.no_grad()
def test_without_align_they_differ(stock, samples):
    batch = to_tensors(samples[1.0], device="cuda")
    gaps = token_logprobs(stock, batch["input_ids"], batch["attention_mask"]) - batch["logprobs"][:, 1:]
    assert 0 < gaps[batch["completion_mask"][:, 1:] == 1].abs().mean() < 0.1


def test_each_gradient_is_about_as_close_to_fp32_as_the_stock_models(stock, aligned):
    batch = sequences(1100, 333, 2, vocab=VOCAB)
    ids, mask = padded(batch, "left", "cuda")
    wide = copy.deepcopy(stock).float()
    exact = gradients_of(wide, plain_logprobs(wide, batch))

    def errors(model, logprobs):
        found = {name: relative_error(grad, exact[name]) for name, grad in gradients_of(model, logprobs).items()}
        model.zero_grad()
        return found

    usual = errors(stock, plain_logprobs(stock, batch))
    own = errors(aligned, scored(token_logprobs(aligned, ids, mask), mask))
    ratios = {name: own[name] / usual[name] for name in exact}
    print(f"relative to stock: worst {max(ratios.values()):.2f}, mean {sum(ratios.values()) / len(ratios):.2f}")
    assert not {name: ratio for name, ratio in ratios.items() if not ratio <= 1.5}
