"""TRL's trainers with an aligned model, whose head takes the place of TRL's."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import AutoModelForCausalLM

from rollout import ConfigError, InvalidRequestError, WeightSyncError, align, token_logprobs
from rollout.integrations.trl import attach
from rollout.integrations.trl.head import HeadOutput, use_aligned_heads

from ..alignment.batches import assert_close, assert_same_gradients, gradients_of, padded, sequences
from ..alignment.test_like_an_engine import as_on_a_gpu
from ..fp8 import BOTH
from ..models import tiny_model
from ..trainers import wrappers
from ..trainers.adapters import lora_config
from .trl_runs import TOKENS, RecordingEngine, gaps, new_trainer

pytestmark = pytest.mark.any_device
ON_GPU = torch.cuda.is_available()
DEVICE = {"use_cpu": not ON_GPU, "bf16": ON_GPU}


def policy(family):
    return tiny_model(family, vocab_size=len(TOKENS), initializer_range=0.1)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    policy("qwen3_5_moe").config.save_pretrained(folder := tmp_path_factory.mktemp("policy"))
    with RecordingEngine(folder, dtype="bfloat16" if ON_GPU else "float32") as engine:
        yield engine


@pytest.mark.parametrize("replay", [False, True])
def test_the_logprobs_entropy_auxiliary_loss_and_their_gradients_are_trls(engine, tmp_path, replay):
    batch = sequences(30, 12, 9, vocab=len(TOKENS))
    ids, mask = padded(batch, "left")
    kept_ids = torch.stack(
        [ids, (ids + 1) % len(TOKENS), torch.where(ids % 2 == 0, -1, (ids + 5) % len(TOKENS))], dim=2
    )

    def results(model):
        trainer = new_trainer(engine, tmp_path, model=model, temperature=0.7)
        use_aligned_heads(trainer)
        asked = {
            "compute_entropy": True,
            "compute_aux_loss": True,
            "sampling_mask": kept_ids[:, -8:] if replay else None,
        }
        found = trainer._get_per_token_logps_and_entropies(model, ids, mask, 8, **asked)
        return (flat := torch.cat([each.flatten() for each in found])), gradients_of(model, flat)

    (own, own_gradients), (stock, stock_gradients) = map(results, (align(policy("qwen3_5_moe")), policy("qwen3_5_moe")))
    assert_close(own, stock)
    assert_same_gradients(own_gradients, stock_gradients)


@pytest.mark.parametrize(("order", "settings"), [("before", {}), ("after", {"top_k": 5, "temperature": 0.7})])
def test_with_lora_trl_logs_no_gap(engine, tmp_path, order, settings):
    model = policy("qwen3_5_moe")
    adapter = lora_config(target_modules=["in_proj_qkv", "o_proj"], target_parameters=["experts.down_proj"])
    model = align(model, like=engine) if order == "before" else model
    trainer = new_trainer(
        engine, tmp_path, model=model, oracle=False, extras={"peft_config": adapter}, **DEVICE | settings
    )
    attach(trainer, engine)
    if order == "after":
        align(trainer.model, like=engine)
    trainer.train()
    assert len(gaps(trainer)) == 2 and max(gaps(trainer)) <= (0 if ON_GPU else 1e-4)
    ids = torch.tensor([[5, 6]], device=model.device)
    assert isinstance(trainer.model(input_ids=ids, labels=ids, fused_lm_head=True), HeadOutput)


def test_with_an_engine_in_fp8_trl_logs_a_gap_only_for_a_stock_model(tmp_path):
    policy("qwen3").config.save_pretrained(tmp_path)
    with RecordingEngine(tmp_path, dtype="bfloat16" if ON_GPU else "float32", **BOTH) as engine:
        stock, aligned = (new_trainer(engine, tmp_path, model=policy("qwen3"), oracle=False, **DEVICE) for _ in "ab")
        align(aligned.model, like=engine)
        for trainer in (stock, aligned):
            attach(trainer, engine)
            trainer.train()
    assert min(gaps(stock)) > 1e-2 and max(gaps(aligned)) <= (0 if ON_GPU else 1e-4)


def test_the_reference_model_is_aligned_too_so_the_kl_starts_at_0(tmp_path):
    policy("qwen3").save_pretrained(tmp_path)
    with RecordingEngine(tmp_path, dtype="bfloat16" if ON_GPU else "float32", **BOTH) as engine:
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
        trainer = new_trainer(engine, tmp_path, model=model, oracle=False, beta=0.1, max_steps=1, **DEVICE)
        align(trainer.model, like=engine)
        attach(trainer, engine)
        trainer.train()
    assert trainer.state.log_history[0]["kl"] <= 1e-8 and max(gaps(trainer)) <= (0 if ON_GPU else 1e-4)


def test_the_reference_model_follows_the_policy_to_another_engine(tmp_path):
    policy("qwen3").save_pretrained(tmp_path)
    model, dtype = AutoModelForCausalLM.from_pretrained(tmp_path), "bfloat16" if ON_GPU else "float32"
    options, ids = {"dtype": dtype, "kv_cache_bytes": 1 << 24}, torch.tensor(sequences(30, vocab=len(TOKENS)))
    with RecordingEngine(tmp_path, **options) as first, RecordingEngine(tmp_path, **options | BOTH) as second:
        trainer = new_trainer(first, tmp_path, model=model, oracle=False, beta=0.1, learning_rate=0.0, **DEVICE)
        for engine in (first, second):
            align(trainer.model, like=engine)
            attach(trainer, engine)
            trainer.train()
            own, reference = (token_logprobs(each, ids.to(each.device)) for each in (trainer.model, trainer.ref_model))
            assert torch.equal(own, reference)


def test_an_engine_with_another_arithmetic_needs_allow_inexact(tmp_path):
    policy("qwen3").config.save_pretrained(tmp_path)
    with RecordingEngine(tmp_path, dtype="bfloat16" if ON_GPU else "float32", **BOTH) as engine:
        trainer = new_trainer(engine, tmp_path, model=align(policy("qwen3")), oracle=False, **DEVICE)
        attach(trainer, as_on_a_gpu(engine))
        with pytest.raises(WeightSyncError, match="allow_inexact"):
            trainer.train()
        attach(trainer, engine, allow_inexact=True)
        trainer.train()
    assert min(gaps(trainer)) > 1e-2


def test_a_reference_model_that_cannot_be_aligned_is_named_once(caplog):
    trainer = SimpleNamespace(model=align(policy("qwen3")), ref_model=tiny_model(hidden_act="gelu"), temperature=1.0)
    for _ in range(2):
        use_aligned_heads(trainer)
    assert caplog.text.count("the KL term includes") == 1 and "hidden_act" in caplog.text


def test_a_second_trainer_of_one_model_gets_the_head_too(engine, tmp_path):
    model, ids = align(policy("qwen3_5_moe")), torch.tensor(sequences(9, vocab=len(TOKENS)))
    for temperature in (0.7, 1.3):
        use_aligned_heads(new_trainer(engine, tmp_path, model=model, temperature=temperature))
        found = model(input_ids=ids, labels=ids, fused_lm_head=True)
        assert isinstance(found, HeadOutput)
        assert torch.equal(found.log_probs, token_logprobs(model, ids, temperature=temperature))


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_copy_of_a_trained_policy_uses_its_own_weights(engine, tmp_path, with_lora):
    extras = {"peft_config": lora_config(target_modules=["o_proj"])} if with_lora else {}
    settings = DEVICE | {"max_steps": 1, "temperature": 0.7}
    trainer = new_trainer(engine, tmp_path, model=policy("qwen3_5_moe"), oracle=False, extras=extras, **settings)
    model = align(trainer.model, like=engine)
    attach(trainer, engine)
    trainer.train()
    ids = torch.tensor(sequences(9, vocab=len(TOKENS)), device=model.device)
    copied, expected = copy.deepcopy(model), token_logprobs(model, ids, temperature=0.7)
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert torch.equal(copied(input_ids=ids, labels=ids, fused_lm_head=True).log_probs, expected)
    assert torch.equal(token_logprobs(copied, ids, temperature=0.7), expected)


def test_neftune_is_refused(engine, tmp_path):
    model = align(policy("qwen3_5_moe"), like=engine)
    trainer = new_trainer(engine, tmp_path, model=model, oracle=False, neftune_noise_alpha=5, **DEVICE)
    attach(trainer, engine)
    with pytest.raises(ConfigError, match="neftune_noise_alpha=5"):
        trainer.train()


def scores_under_fsdp2():
    """With an output in bf16, as accelerate asks for."""
    model = align(policy("qwen3").to(wrappers.DEVICE))
    use_aligned_heads(SimpleNamespace(model=model, temperature=0.7))
    ids, mask = padded(sequences(30, 12, vocab=len(TOKENS)), "left", wrappers.DEVICE)
    with torch.autocast(wrappers.DEVICE.type, torch.bfloat16):
        expected = token_logprobs(model, ids, mask, temperature=0.7).detach()
        wrappers.fsdp2(mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.bfloat16))(model)
        labels = ids.masked_fill(mask.cumsum(dim=1) < 2, -100)
        found = model(input_ids=ids, attention_mask=mask, labels=labels, fused_lm_head=True).log_probs
    found.sum().backward()
    return found.detach().cpu(), expected.cpu(), all(p.grad.to_local().any() for p in model.parameters())


@pytest.mark.slow
def test_fsdp_does_not_round_the_logprobs(on_two_ranks):
    for found, expected, has_gradients in on_two_ranks(scores_under_fsdp2):
        assert torch.equal(found, expected) and has_gradients


def test_a_head_in_fp32_is_refused(engine, tmp_path):
    trainer = new_trainer(engine, tmp_path, model=align(policy("qwen3_5_moe")), cast_lm_head_to_fp32=True)
    with pytest.raises(ConfigError, match="cast_lm_head_to_fp32"):
        attach(trainer, engine)


def test_the_asynchronous_trainers_tree_of_prefixes_is_refused():
    with pytest.raises(InvalidRequestError, match="tree"):
        align(policy("llama"))(torch.tensor([[5, 6]]), tree_kv_index=torch.arange(2))
