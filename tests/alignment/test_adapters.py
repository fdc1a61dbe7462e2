"""An aligned model merges LoRA into its weights as it runs, and refuses what it cannot merge."""

import copy

import peft
import pytest
import torch

from rollout import ConfigError, InvalidRequestError, align, token_logprobs

from ..models import tiny_model
from ..multimodal import tiny_wrapper
from ..trainers.adapters import lora, lora_config, two_of_three_adapters
from .batches import assert_close, assert_like_stock, gradients_of, padded, relative_error, scored, sequences

EXPERTS = ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]
CASES = {
    "copies": ("qwen3", lora(target_modules=["gate_proj", "o_proj"], modules_to_save=["lm_head", "q_norm"])),
    "ends": ("llama", lora(target_modules=["embed_tokens", "lm_head"])),
    "several": ("qwen2", two_of_three_adapters),
    "recurrent": ("qwen3_5", lora(target_modules="all-linear")),
    "experts": ("qwen3_5_moe", lora(target_modules=["down_proj", "shared_expert_gate"], target_parameters=EXPERTS)),
}


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("case", CASES)
def test_its_values_and_gradients_are_pefts(case, order):
    family, adapt = CASES[case]
    stock = adapt(tiny_model(family, initializer_range=0.1))
    if order == "before":
        model = adapt(align(tiny_model(family, initializer_range=0.1)))
        model.load_state_dict(stock.state_dict())
    else:
        model = align(copy.deepcopy(stock))
    assert_like_stock(model, stock, sequences())


def test_an_embedding_may_be_adapted_as_a_parameter():
    stock = lora(target_modules=[], target_parameters=["embed_tokens.weight"])(tiny_model("llama"))
    assert_like_stock(align(copy.deepcopy(stock)), stock, sequences(9))


def test_with_the_triton_kernels(triton_device):
    stock = lora(r=17)(tiny_model()).to(triton_device)
    assert_like_stock(align(copy.deepcopy(stock)), stock, sequences(9))


def test_in_bf16_each_factors_gradient_is_exact_but_for_rounding(device):
    """One block gets the same input in both dtypes, so no error comes from other layers or from a changed route."""
    adapt = lora(r=16, lora_alpha=8, target_modules=["gate_proj", "down_proj"], target_parameters=EXPERTS[:2])
    stock = adapt(tiny_model("qwen3_5_moe", initializer_range=0.1)).to(device, torch.bfloat16)
    model = align(copy.deepcopy(stock))
    model(padded(sequences(3), device=device)[0])  # the first pass takes over PEFT's layers
    own, wide = (each.get_submodule("model.model.layers.0.mlp") for each in (model, stock.float()))
    x = torch.randn(500, stock.config.hidden_size, generator=torch.Generator().manual_seed(0)).to(device).bfloat16()
    logits, chosen = (x.float() @ wide.gate.weight.T).sort(descending=True).values, stock.config.num_experts_per_tok
    x = x[logits[:, chosen - 1] - logits[:, chosen] > 0.1][None]
    found, exact = gradients_of(own, own(x).flatten()), gradients_of(wide, wide(x.float()).flatten())
    errors = {name: relative_error(found[name], grad) for name, grad in exact.items()}
    assert len(errors) == 8 and max(errors.values()) < 0.015, errors


@pytest.mark.parametrize("case", ["several", "experts"])
def test_no_merged_weight_is_kept_for_the_backward_pass(case):
    family, adapt = CASES[case]
    model, saved = align(adapt(tiny_model(family))), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(torch.tensor(sequences(7)))
    weights = [p for name, p in model.named_parameters() if "base_layer" in name and p.ndim > 1 and len(p) > 1]
    shaped_alike = {x.data_ptr() for x in saved if x.shape in {weight.shape for weight in weights}}
    assert shaped_alike and shaped_alike <= {p.data_ptr() for p in model.parameters()}


def test_adapters_may_be_switched_off_and_merged():
    stock, batch = lora()(tiny_model()), padded(sequences())
    model = align(copy.deepcopy(stock))
    adapted = token_logprobs(model, *batch)
    with model.disable_adapter():
        assert torch.equal(token_logprobs(model, *batch), token_logprobs(align(tiny_model()), *batch))
    model.merge_adapter()
    assert_close(token_logprobs(model, *batch), adapted)
    with model.disable_adapter():
        assert_close(token_logprobs(model, *batch), token_logprobs(tiny_model(), *batch))
    assert_close(token_logprobs(model.merge_and_unload(), *batch), adapted)


def test_a_wrappers_embedding_is_merged_from_the_first_call_on():
    model, batch = (
        lora(target_modules=["embed_tokens"])(align(tiny_wrapper("qwen3_5_moe").bfloat16())),
        padded(sequences()),
    )
    assert torch.equal(token_logprobs(model, *batch), token_logprobs(model, *batch))


@pytest.mark.parametrize("order", ["before", "after"])
def test_dropout_is_refused_while_it_is_active(order):
    adapt, batch = lora(lora_dropout=0.05), padded(sequences())
    model = adapt(align(tiny_model())) if order == "before" else align(adapt(tiny_model()))
    assert_like_stock(model.eval(), adapt(tiny_model()).eval(), sequences())
    for call in (lambda: model(*batch), lambda: token_logprobs(model, *batch), lambda: model(*batch, use_cache=True)):
        with pytest.raises(ConfigError, match="lora_dropout=0.05, which is active in training mode"):
            model.train()
            call()
    with model.disable_adapter():
        model(*batch)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("qwen2", lora_config(use_dora=True), "uses DoraLinearVariant"),
        ("qwen2", lora_config(target_modules=["q_proj"], lora_bias=True, init_lora_weights=True), "uses lora_bias"),
        ("qwen2", peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "not a peft.tuners.ia3"),
        ("qwen3_5", lora_config(target_modules=[], target_parameters=["conv1d.weight"]), "into its Conv1d"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(family, config, message):
    model = peft.get_peft_model(align(tiny_model(family)), config)
    with pytest.raises(ConfigError, match=message):
        model(*padded(sequences()))


def test_adapters_cannot_be_chosen_row_by_row():
    with pytest.raises(InvalidRequestError, match="takes no adapter_names"):
        align(lora()(tiny_model())).eval()(torch.tensor(sequences(9)), adapter_names=["default"])


def test_steps_far_below_the_weights_last_bit_add_up_and_learn(device):
    """At first the merged weights round back to the base, but the factors go on gathering their gradients."""
    ids, mask = padded(sequences(24, 24), device=device)

    def gain(prepare):
        adapt = lora(r=8, lora_alpha=8, target_modules="all-linear", init_lora_weights=True)
        model = prepare(adapt(tiny_model(initializer_range=0.05).to(device, torch.bfloat16)))
        optimizer, means = torch.optim.AdamW(model.parameters(), lr=1e-4), []
        for step in range(21):
            means.append(scored(token_logprobs(model, ids, mask), mask).mean())
            (-means[-1]).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 0:
                layer = model.get_submodule("model.model.layers.0.mlp.up_proj")
                merged = (layer.weight + layer.get_delta_weight("default")).bfloat16()
                assert (merged == layer.weight).float().mean() > 0.9
        return (means[-1] - means[0]).item()

    assert gain(align) > 0.8 * gain(lambda model: model) > 0.03
