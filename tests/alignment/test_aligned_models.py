"""In fp32 an aligned model is the model that it was, and agrees with the engine within 1e-4."""

import copy
import functools
import io
import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import ConfigError, Engine, InvalidRequestError, align, to_tensors, token_logprobs
from rollout.alignment.align import align_with
from rollout.weights.arithmetic import Arithmetic

from ..manual.pages import code_of
from ..marks import slow_except
from ..models import FAMILIES, fixed, tiny_model
from ..trainers.adapters import lora
from .batches import (
    assert_close,
    assert_like_stock,
    assert_same_gradients,
    gradients_of,
    padded,
    plain_logprobs,
    scored,
    sequences,
)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_its_logprobs_are_the_engines(checkpoint, device, family, temperature):
    model, folder = checkpoint(family)
    with Engine(folder, device=device, max_num_seqs=8, kv_cache_bytes=1 << 24) as engine:
        outputs = engine.generate(sequences(300, 5), [fixed(n, n=2, temperature=temperature) for n in (10, 30)])
    batch, model = to_tensors(outputs, device=device), align(copy.deepcopy(model).to(device))
    logprobs = token_logprobs(model, batch["input_ids"], batch["attention_mask"], temperature=temperature)
    assert_close(logprobs * batch["completion_mask"][:, 1:], batch["logprobs"][:, 1:])


def test_the_manuals_snippet_finds_no_gap(engine, device):
    (snippet,) = code_of("exact-logprobs")
    names = {"model": tiny_model(seed=1).to(device), "engine": engine, "prompts": sequences(9, 30)}
    exec(snippet, names)
    assert names["logprobs"].requires_grad
    assert names["gap"].abs().max() <= 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_its_values_and_gradients_are_the_stock_models(device, family):
    # With the usual weights, their last bits alone move this family's logprobs by 9e-5 over so many tokens.
    stock = tiny_model(family, **{"initializer_range": 0.1} if family == "qwen3_5_moe" else {}).to(device)
    assert_like_stock(align(copy.deepcopy(stock)), stock, sequences(530, 9, 1))


@pytest.mark.parametrize("family", slow_except(["qwen2_window", "qwen3", "mixtral", "qwen3_5_moe"], "qwen2_window"))
def test_the_same_with_the_triton_kernels(triton_device, family):
    assert_like_stock(align(tiny_model(family).to(triton_device)), tiny_model(family).to(triton_device), sequences())


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_gradient_checkpointing(device, reentrant):
    model, calls = align(tiny_model("qwen3").to(device)).train(), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(None))
    assert_like_stock(model, tiny_model("qwen3").to(device), sequences())
    assert len(calls) == 2


@pytest.mark.parametrize("side", ["right", "left", "both"])
def test_a_plain_call_gives_logits_and_hidden_states_for_the_real_tokens(model, side):
    batch = sequences()
    ids, mask = padded(batch, side)
    aligned = align(copy.deepcopy(model))
    output = aligned(ids, mask, output_hidden_states=True)
    for row, sequence in enumerate(batch):
        expected = model(torch.tensor([sequence]), output_hidden_states=True)
        for own, stock in zip(
            (output.logits, *output.hidden_states), (expected.logits, *expected.hidden_states), strict=True
        ):
            torch.testing.assert_close(own[row, mask[row] == 1], stock[0], rtol=1e-4, atol=1e-4)
    embedded = aligned(inputs_embeds=model.model.embed_tokens(ids), attention_mask=mask, return_dict=False)
    assert torch.equal(embedded[0], output.logits)
    assert torch.equal(aligned(ids, mask, (mask.cumsum(dim=1) - 1).clamp(min=0)).logits, output.logits)


def test_labels_and_logits_to_keep_work_as_before(model):
    aligned, ids = align(copy.deepcopy(model)), torch.tensor(sequences(20, 20))
    assert_close(aligned(ids, labels=ids).loss, model(ids, labels=ids).loss)
    assert_close(aligned(ids, logits_to_keep=3).logits, model(ids).logits[:, -3:])


@pytest.mark.parametrize("arithmetic", [Arithmetic(), Arithmetic(torch.bfloat16, 2, "fp8")], ids=["plain", "split-fp8"])
def test_an_input_with_no_rows_gives_empty_logits_and_zero_gradients(triton_device, arithmetic):
    align_with(model := tiny_model().to(triton_device), arithmetic)
    hidden = torch.zeros(0, model.config.hidden_size, device=triton_device)
    logits = model.lm_head(model.model.layers[0].mlp(hidden))
    logits.sum().backward()
    assert logits.shape == (0, model.config.vocab_size)
    assert not model.model.layers[0].mlp.up_proj.weight.grad.any()


def test_position_ids_that_return_to_0_part_packed_sequences(model):
    batch = sequences()
    ids, positions = (
        torch.cat(parts)[None] for parts in (list(map(torch.tensor, batch)), [torch.arange(len(s)) for s in batch])
    )
    expected = torch.cat([model(torch.tensor([sequence])).logits for sequence in batch], dim=1)
    assert_close(align(copy.deepcopy(model))(ids, position_ids=positions).logits, expected)


@pytest.mark.parametrize(("family", "use_cache"), [("qwen3", True), ("qwen3", False), ("qwen3_5_moe", True)])
def test_generate_still_works(family, use_cache):
    ids, mask = padded(sequences(9, 4), "left")
    settings = {"attention_mask": mask, "max_new_tokens": 6, "do_sample": False, "use_cache": use_cache}
    assert torch.equal(
        align(tiny_model(family)).generate(ids, **settings), tiny_model(family).generate(ids, **settings)
    )


def test_decoding_by_hand_must_ask_for_a_cache(model, caplog):
    aligned, ids = align(copy.deepcopy(model)), torch.tensor(sequences(9))
    with pytest.raises(InvalidRequestError, match="only in a call with use_cache=True"):
        aligned(ids[:, -1:], past_key_values=aligned(ids[:, :-1]).past_key_values)
    cache = aligned(ids[:, :-1], use_cache=True).past_key_values
    assert_close(aligned(ids[:, -1:], past_key_values=cache).logits, model(ids).logits[:, -1:])
    assert caplog.text.count("logprobs are not the engine's") == 1


def test_a_new_head_needs_align_again():
    model, ids = align(tiny_model("llama")), torch.tensor(sequences(9))
    model.resize_token_embeddings(328, mean_resizing=False)
    with pytest.raises(ConfigError, match="call align again"):
        token_logprobs(model, ids, None)
    with pytest.raises(ConfigError, match="call align again"):
        model(ids)
    assert_close(token_logprobs(align(model), ids, None)[0], plain_logprobs(model, ids.tolist()))


@pytest.mark.parametrize("family", slow_except(FAMILIES, "qwen2", "qwen3"))
def test_a_model_from_disk_stays_aligned_in_both_modes(checkpoint, family):
    built, folder = checkpoint(family)
    loaded, ids = AutoModelForCausalLM.from_pretrained(folder), torch.tensor(sequences(40))
    loaded, built = (align(model).bfloat16() for model in (loaded, copy.deepcopy(built).cpu()))
    for training in (True, False):
        assert torch.equal(token_logprobs(loaded.train(training), ids), token_logprobs(built, ids))


def test_a_forward_pass_that_is_replaced_later_is_refused():
    model = align(tiny_model())
    patched(model.model.norm)
    with pytest.raises(ConfigError, match="Qwen2RMSNorm has been replaced since align"):
        model(torch.tensor([[5, 6]]))


@pytest.mark.parametrize("kind", ["RMSNorm", "Attention", "MLP"])
def test_with_its_parts_in_torchs_checkpoint_wrapper(kind):
    model, stock, (ids, mask) = tiny_model("qwen3"), tiny_model("qwen3"), padded(sequences())
    how = checkpoint_wrapper.CheckpointImpl["REENTRANT" if kind == "RMSNorm" else "NO_REENTRANT"]
    wrap = functools.partial(checkpoint_wrapper.checkpoint_wrapper, checkpoint_impl=how)
    checkpoint_wrapper.apply_activation_checkpointing(model, wrap, lambda module: type(module).__name__.endswith(kind))
    found = gradients_of(model, scored(token_logprobs(align(model), ids, mask), mask))
    found = {name.replace("_checkpoint_wrapped_module.", ""): grad for name, grad in found.items()}
    assert_same_gradients(found, gradients_of(stock, plain_logprobs(stock, sequences())))


def test_names_checkpoints_and_weight_updates_stay_as_they_were(folder, tmp_path):
    stock, model = tiny_model(seed=3), tiny_model(seed=3)
    parameters = dict(model.named_parameters())
    assert align(align(model)) is model
    model(torch.tensor(sequences(9)))
    assert all(parameters.pop(name) is parameter for name, parameter in model.named_parameters()) and not parameters
    assert (repr(model), list(model.state_dict())) == (repr(stock), list(stock.state_dict()))
    for name, each in (("aligned", model), ("stock", stock)):
        each.save_pretrained(tmp_path / name)
    assert (tmp_path / "aligned/config.json").read_text() == (tmp_path / "stock/config.json").read_text()
    saved = [load_file(tmp_path / name / "model.safetensors") for name in ("aligned", "stock")]
    torch.testing.assert_close(*saved, rtol=0, atol=0)
    with Engine(folder, max_num_seqs=4, kv_cache_bytes=1 << 24) as engine:
        engine.update_weights(model)
        assert_close(torch.tensor(engine.score(sequences(30))[0]), plain_logprobs(stock, sequences(30)))


def test_no_class_flag_or_other_instance_changes():
    def state():
        matmul, classes = torch.backends.cuda.matmul, {type(module) for module in other.modules()}
        flags = (
            matmul.allow_bf16_reduced_precision_reduction,
            matmul.allow_tf32,
            torch.are_deterministic_algorithms_enabled(),
        )
        return flags, dict(os.environ), torch.get_rng_state().tolist(), {kind: dict(vars(kind)) for kind in classes}

    other, ids = tiny_model(), torch.tensor(sequences(20))
    logits, before = other(ids).logits, state()
    token_logprobs(align(tiny_model()), ids, None).sum().backward()
    assert state() == before
    assert torch.equal(other(ids).logits, logits)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_aligned_and_has_its_own_weights(duplicate):
    model, (ids, mask) = align(tiny_model("qwen3")), padded(sequences())
    expected, twin = model(ids, mask).logits, duplicate(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(twin(ids, mask).logits, expected)


def test_training_may_follow_a_call_in_inference_mode():
    model = align(tiny_model())
    with torch.inference_mode():
        token_logprobs(model, *padded(sequences()))
    assert_like_stock(model, tiny_model(), sequences())


def test_under_torch_compile(model):
    ids, mask = padded(sequences())
    aligned = align(copy.deepcopy(model))
    assert torch.equal(torch.compile(aligned, backend="eager")(ids, mask).logits, aligned(ids, mask).logits)


def test_under_autocast_fp32_weights_give_what_their_bf16_copy_gives(device):
    ids, mask = padded(sequences(), device=device)
    model = align(tiny_model("qwen3").to(device))
    with torch.autocast(device, torch.bfloat16):
        mixed = token_logprobs(model, ids, mask)
    mixed.sum().backward()
    assert all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())
    expected = token_logprobs(model.bfloat16(), ids, mask)
    assert torch.equal(mixed, expected)


class Quantised(nn.Linear):
    def forward(self, x):
        return super().forward(x.round())


def altered(path, change):
    def make():
        model = tiny_model()
        model.set_submodule(path, change(model.get_submodule(path)))
        return model

    return make


def patched(module):
    module.forward = lambda x: x
    return module


REFUSED = {
    "GPT2LMHeadModel: its model_type is 'gpt2'": lambda: AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gpt2", n_layer=1, n_embd=8, n_head=1)
    ),
    "router_jitter_noise=0.01": lambda: tiny_model("mixtral", router_jitter_noise=0.01),
    "hidden_act='gelu'": lambda: tiny_model(hidden_act="gelu"),
    "attention_dropout=0.1": lambda: tiny_model(attention_dropout=0.1),
    "rope_type='dynamic'": lambda: tiny_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
    "up_proj is a Quantised, which has a forward pass of its own": altered(
        "model.layers.1.mlp.up_proj", lambda _: Quantised(96, 160)
    ),
    "a Identity, not a Linear": altered("model.layers.1.mlp.up_proj", nn.Identity),
    "its model.norm is a LayerNorm": altered("model.norm", lambda _: nn.LayerNorm(96)),
    "its Qwen2MLP has been replaced": altered("model.layers.1.mlp", patched),
    "lm_head is a TrainableTokensWrapper": lambda: lora(trainable_token_indices=[5])(tiny_model()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_unsupported_model_is_refused_by_name_and_left_alone(message):
    model = REFUSED[message]()
    before = [dict(vars(module)).get("forward") for module in model.modules()]
    with pytest.raises(ConfigError, match=f"cannot align .*{message}"):
        align(model)
    assert [vars(module).get("forward") for module in model.modules()] == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 3, 3)}, r"attention_mask must be a tensor of shape \(1, 3\)"),
        ({"attention_mask": torch.tensor([[1, 1, 2]])}, "only 0 and 1"),
        ({"position_ids": torch.tensor([[0, 1, 5]])}, "must rise by 1"),
        ({"position_ids": torch.tensor([0, 1, 2])}, r"must have shape \(1, 3\)"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "is_causal"),
        ({"cu_seq_lens_q": torch.tensor([0, 1, 3])}, "position_ids, which are missing"),
        ({"cu_seq_lens_q": torch.tensor([0, 1, 3]), "position_ids": torch.tensor([[0, 1, 2]])}, "do not return to 0"),
    ],
)
def test_a_call_that_the_engine_has_no_match_for_is_refused(arguments, message):
    with pytest.raises(InvalidRequestError, match=message):
        align(tiny_model())(torch.tensor([[5, 6, 7]]), **arguments)
