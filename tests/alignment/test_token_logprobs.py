"""`token_logprobs` on models that are not aligned."""

import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import ConfigError, InvalidRequestError, token_logprobs

from ..allocations import Allocations
from ..models import VOCAB, tiny_model
from ..trainers.adapters import lora
from .batches import assert_same_gradients, gradients_of, padded, plain_logprobs, relative_error, scored, sequences

SIZES = {"vocab_size": VOCAB, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
LIKE_LLAMA = {"intermediate_size": 96, "num_key_value_heads": 2, "initializer_range": 0.2}
OTHERS = {
    "gpt2": {"initializer_range": 0.2},  # learnt positions
    "bloom": {"initializer_range": 0.2},  # takes no position_ids
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "mamba": {"state_size": 4},  # recurrent, and reads its head's dtype
    "gemma2": LIKE_LLAMA | {"head_dim": 16, "final_logit_softcapping": 2.0},
    "cohere": LIKE_LLAMA | {"logit_scale": 0.3},
    "granite": LIKE_LLAMA | {"logits_scaling": 3.0},
    "phi": LIKE_LLAMA,  # a head with a bias
    "roberta": {"intermediate_size": 96, "is_decoder": True},  # a head inside a module
    "mixtral": LIKE_LLAMA | {"num_local_experts": 4},
}


def assert_matches(model, batch, side="right", temperature=1.0):
    ids, mask = padded(batch, side, model.device, pad=-100)
    actual, expected = (
        token_logprobs(model, ids, mask, temperature=temperature),
        plain_logprobs(model, batch, temperature),
    )
    assert (actual.shape, actual.dtype) == ((len(ids), ids.shape[1] - 1), torch.float32)
    assert actual.count_nonzero() == len(expected)
    torch.testing.assert_close(scored(actual, mask), expected, rtol=0, atol=1e-4)
    assert_same_gradients(gradients_of(model, scored(actual, mask)), gradients_of(model, expected))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("rollout.alignment.logprobs.chunks.CHUNK_TOKENS", 8)


@pytest.mark.parametrize("side", ["right", "left", "both"])
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_values_and_gradients_are_those_of_the_full_logits(device, side, temperature):
    assert_matches(tiny_model().to(device), [*sequences(), []], side, temperature)


@pytest.mark.parametrize("kind", OTHERS)
def test_any_causal_lm(device, kind):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | OTHERS[kind]))
    assert_matches(model.to(device).eval(), sequences(20, 7), "left", 0.7)


@pytest.mark.parametrize("settings", [{}, {"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}], ids=str)
@pytest.mark.parametrize("lengths", [(40, 9), (3,)])
def test_under_peft(settings, lengths):
    assert_matches(lora(task_type="CAUSAL_LM", **settings)(tiny_model("llama")), sequences(*lengths))


def test_a_tied_head_with_trainable_tokens():
    assert_matches(lora(trainable_token_indices=[5, 6])(tiny_model("qwen2")), sequences(20))


def test_the_full_logits_are_never_held():
    model, ids = tiny_model(vocab_size=50_000, hidden_size=8), torch.tensor(sequences(*[64] * 16))
    with Allocations() as allocations:
        token_logprobs(model, ids, None).sum().backward()
    assert allocations.peak < ids.numel() * 50_000 * 4 / 8


def test_many_chunks_do_not_wear_down_the_heads_gradient_in_bf16():
    model, batch = tiny_model("qwen3", initializer_range=0.05).bfloat16(), sequences(*[65] * 16)
    (ids, mask), wide = padded(batch), copy.deepcopy(model).float()
    exact, stock, chunked = (
        gradients_of(each, logprobs)["lm_head.weight"]
        for each, logprobs in (
            (wide, plain_logprobs(wide, batch)),
            (model, model(ids).logits[:, :-1].float().log_softmax(dim=2).gather(2, ids[:, 1:, None]).flatten()),
            (model, scored(token_logprobs(model, ids, mask), mask)),
        )
    )
    assert relative_error(chunked, exact) <= 1.5 * relative_error(stock, exact)


def test_a_second_thread_is_refused_and_the_first_goes_on():
    model, (ids, mask), others = tiny_model(), padded(sequences()), []
    expected = token_logprobs(model, ids, mask)

    def call_meanwhile(*_):
        with ThreadPoolExecutor() as threads:
            others.append(threads.submit(token_logprobs, model, ids, mask).exception())

    with model.model.norm.register_forward_hook(call_meanwhile):
        assert torch.equal(token_logprobs(model, ids, mask), expected)
    assert [(type(error), "another thread" in str(error)) for error in others] == [(ConfigError, True)]


def test_temperature_0_scores_as_greedy_sampling_does(model):
    ids, mask = padded(sequences())
    assert torch.equal(token_logprobs(model, ids, mask, temperature=0), token_logprobs(model, ids, mask.bool()))


@pytest.mark.parametrize("batch", [[[5], [6]], [[5, 6, 7]]], ids=["one-token", "all-padding"])
def test_with_nothing_to_score_every_gradient_is_zero(batch):
    model, ids = tiny_model(), torch.tensor(batch)
    logprobs = token_logprobs(model, ids, torch.full_like(ids, ids.shape[1] == 1))
    logprobs.sum().backward()
    assert logprobs.shape == (len(ids), ids.shape[1] - 1) and not logprobs.any()
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_a_compiled_model_gives_logits_before_and_after():
    model, (ids, mask) = tiny_model(), padded(sequences(9, 9))
    compiled = torch.compile(copy.deepcopy(model), backend="eager")
    for _ in range(2):
        torch.testing.assert_close(compiled(input_ids=ids, attention_mask=mask).logits, model(ids).logits)
        torch.testing.assert_close(token_logprobs(compiled, ids, mask), token_logprobs(model, ids, mask))


def test_the_model_is_left_as_it_was_also_after_an_error():
    model, (ids, mask) = tiny_model(), padded(sequences())
    before = [set(vars(module)) for module in model.modules()]
    token_logprobs(model, ids, mask)
    with model.model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        token_logprobs(model, ids, mask)
    assert [set(vars(module)) for module in model.modules()] == before


IDS = torch.tensor([[5, 6, 7]])


@pytest.mark.parametrize(
    ("ids", "mask", "temperature", "message"),
    [
        ([[5, 6]], None, 1, "input_ids must be a tensor .* not list"),
        (IDS.float(), None, 1, "not torch.float32"),
        (IDS[0], None, 1, r"\[rows, columns\] .* is \(3,\)"),
        (IDS[:0], None, 1, "not empty"),
        (IDS * 50, None, 1, "holds 350, but the model's ids are from 0 to 319"),
        (-IDS, None, 1, "holds -5"),
        (IDS, IDS[:, 1:], 1, r"attention_mask must be a tensor of shape \(1, 3\), not \(1, 2\)"),
        (IDS, IDS, 1, "only 0 and 1"),
        (IDS, None, -1, "temperature"),
        (IDS, None, float("nan"), "temperature"),
    ],
)
def test_bad_input_is_named(model, ids, mask, temperature, message):
    with pytest.raises(InvalidRequestError, match=message):
        token_logprobs(model, ids, mask, temperature=temperature)


class Wrapper(nn.Module):
    def __init__(self, model, then):
        super().__init__()
        self.model, self.then = model, then

    def forward(self, **inputs):
        return self.then(self.model(**inputs).logits)


@pytest.mark.parametrize("then", [lambda x: x.bfloat16(), lambda x: (x, None), lambda x: {"logits": x.double()}])
def test_a_wrapper_may_cast_and_repack_the_logits(model, then):
    assert torch.equal(token_logprobs(Wrapper(model, then), IDS, None), token_logprobs(model, IDS, None))


def with_hook_on_the_head(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.div_(2))
    return model


def with_virtual_tokens(model):
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda model: model.model, "Qwen2Model neither is nor holds"),
        (lambda model: "a name", "str neither is nor holds"),
        (lambda model: nn.ModuleDict({"a": model, "b": tiny_model()}), r"several language models, at \['a', 'b'\]"),
        (lambda model: Wrapper(model, torch.mean), "Wrapper does not return its logits as they are"),
        (lambda model: Wrapper(model, lambda logits: logits / 0.9), "a wrapper or a hook alters them"),
        (with_hook_on_the_head, "a wrapper or a hook alters them"),
        (nn.DataParallel, "use DistributedDataParallel"),
        (with_virtual_tokens, r"gets \(1, 5, 96\) for \(1, 3\) tokens"),
    ],
)
def test_what_has_no_logits_for_the_tokens_is_refused(wrap, message):
    with pytest.raises(ConfigError, match=message):
        token_logprobs(wrap(tiny_model()), IDS, None)
