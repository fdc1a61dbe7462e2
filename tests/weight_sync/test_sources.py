"""Every kind of trainer module is a source of weights."""

import copy
import os
import pickle
import signal

import peft
import pytest
import ray
import torch
from torch import nn

from rollout import Engine, NotReadyError, RolloutPool, UpdateReport, WeightSyncError
from rollout.weight_sync.modules import ModuleWeights

from ..buckets import SMALL_BUCKET, SMALL_CHECKSUM_ROW, use_small_checksum_rows
from ..models import assert_matches_oracle, fixed, oracle_errors
from ..trainers.adapters import WithValueHead, lora
from ..waiting import wait_for
from . import senders, training
from .recipes import RECIPES, WITH_EXPERTS, manifest_of, policy
from .training import PROMPTS

pytestmark = pytest.mark.any_device
NEEDS_PINNED_MEMORY = {"fsdp1-offload"}
QUICK = {"plain", "ddp", "zero1", "zero3", "fsdp1", "fsdp2", "lora-several", "lora-zero3", "value-lora-fsdp2"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By whether the head is tied."""
    found = {tied: tmp_path_factory.mktemp("policy") for tied in (True, False)}
    for tied, folder in found.items():
        policy(tied, seed=0).save_pretrained(folder)
    return found


def marks_of(name):
    return [pytest.mark.gpu] * (name in NEEDS_PINNED_MEMORY) + [pytest.mark.slow] * (name not in QUICK)


@pytest.fixture(scope="module", params=[pytest.param(name, marks=marks_of(name)) for name in RECIPES])
def run(request, on_two_ranks, folders):
    """A recipe, and what each rank saw when it trained by it."""
    recipe = RECIPES[request.param]
    return recipe, on_two_ranks(training.train_and_update, request.param, folders[recipe.tied])


@pytest.fixture(scope="module")
def tied_engine(folders):
    with Engine(folders[True], max_num_seqs=4, kv_cache_bytes=1 << 24) as engine:
        yield engine


@pytest.fixture(scope="module")
def tied_pool(local_ray, folders):
    """Its worker computes checksums as the ranks do."""
    devices = [0 if senders.ON_GPU else "cpu"]
    with RolloutPool(folders[True], devices=devices, max_num_seqs=4, kv_cache_bytes=1 << 24) as pool:
        ray.get(pool._actors[0].__ray_call__.remote(lambda _: use_small_checksum_rows()))
        yield pool


def test_the_engine_matches_the_oracle_after_three_steps(run):
    recipe, ranks = run
    for seen in ranks:
        assert_matches_oracle(recipe.oracle(seen["parameters"]), seen["outputs"])
    assert oracle_errors(recipe.model().float(), ranks[0]["outputs"]).max() > 0.01, "training changed too little"


def test_training_goes_on_as_if_there_had_been_no_update(run):
    for seen in run[1]:
        torch.testing.assert_close(seen["finally"], seen["finally_without_updates"], rtol=0, atol=0)


def test_extra_memory_stays_within_two_buckets_and_the_largest_tensor(run):
    recipe, ranks = run
    for seen in ranks:
        largest = max(tensor.nbytes for tensor in seen["parameters"].values())
        assert seen["update_bytes"] <= 2 * SMALL_BUCKET + largest
        assert recipe.split <= seen["stream_bytes"] <= largest


def test_the_ranks_are_found_under_another_wrapper_and_hold_each_value_once(run):
    recipe, ranks = run
    size = sum(tensor.numel() for _, tensor in ModuleWeights(recipe.model(), manifest_of(recipe.tied)).held())
    assert sum(seen["held"] for seen in ranks) == size * (1 if recipe.split else 2)
    for seen in ranks:
        assert seen["group"] == ([0, 1] if recipe.grouped else None)
        assert seen["collective"] == recipe.split


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_experts_match_the_oracle_after_three_steps(on_two_ranks, checkpoint, name):
    recipe = WITH_EXPERTS[name]
    for parameters, outputs in on_two_ranks(training.train_experts_and_update, name, checkpoint(recipe.family)[1]):
        assert_matches_oracle(recipe.oracle(parameters), outputs)


@pytest.mark.parametrize("name", ["ddp", "value-zero3", "fsdp1", "lora-fsdp2"])
def test_a_pool_gets_the_same_weights_within_the_same_memory(on_two_ranks, tied_pool, name):
    (_, parameters), _ = on_two_ranks(training.prepare, name)
    largest = max(tensor.nbytes for tensor in parameters.values())
    for report, peak in on_two_ranks(training.update_pool, name, pickle.dumps(tied_pool)):
        assert isinstance(report, UpdateReport), report
        assert report.transport == ("nccl" if senders.ON_GPU else "gloo")
        assert peak <= 2 * SMALL_BUCKET + largest
    assert_matches_oracle(RECIPES[name].oracle(parameters), tied_pool.generate(PROMPTS, fixed(4)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "gathers_done"), [("zero3", 0), ("zero3", 20), ("lora-fsdp2", 20)])
def test_a_rank_that_stalls_in_a_gather_holds_the_other_but_not_the_pool(
    ranks, on_two_ranks, tied_pool, tmp_path, monkeypatch, name, gathers_done
):
    monkeypatch.setattr("rollout.weight_sync.buckets._CHECKSUM_ROW_BYTES", SMALL_CHECKSUM_ROW)
    sealed, trace, old, other = pickle.dumps(tied_pool), tmp_path / "struck", policy(seed=0), policy(seed=2)
    (_, parameters), (pid, _) = on_two_ranks(training.prepare, name)
    tied_pool.update_weights(old)
    fault = ("weight_sync.modules.storage.Stored.rows", gathers_done + 1, "stop", trace)
    ray.get(ranks[1].run.remote(senders.plant, *fault, synchronize=True))
    calls = [rank.run.remote(training.update_pool, name, sealed, 8) for rank in ranks]
    try:
        wait_for(trace.exists)
        if gathers_done:
            with pytest.raises(NotReadyError):
                tied_pool.submit(PROMPTS[0], fixed(4)).result(timeout=30)
        else:
            assert_matches_oracle(old, [tied_pool.submit(PROMPTS[0], fixed(4)).result(timeout=30)])
        tied_pool.update_weights(other, timeout=30)
        assert senders.ON_GPU or not ray.wait(calls, timeout=0)[0]  # NCCL may hold only the other's stream
    finally:
        os.kill(pid, signal.SIGCONT)
    assert all(isinstance(error, WeightSyncError) for error, _ in ray.get(calls, timeout=60))
    assert_matches_oracle(other, tied_pool.generate(PROMPTS, fixed(4)))
    on_two_ranks(training.update_pool, name, sealed)
    assert_matches_oracle(RECIPES[name].oracle(parameters), tied_pool.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize("name", ["zero3", "fsdp1", "lora-fsdp2"])
def test_nan_in_one_ranks_shard_fails_both_ranks_before_any_byte_moves(on_two_ranks, folders, name):
    for message, outputs in on_two_ranks(training.update_with_nan_on_rank_1, name, folders[True]):
        assert "holds nan" in message and "rank 1" in message
        assert_matches_oracle(policy(seed=0), outputs)


@pytest.mark.parametrize(
    ("name", "how", "message"),
    [
        ("lora-zero3", "merged", "without merge_adapter"),
        ("lora-fsdp1-orig", "merged", "without merge_adapter"),
        ("fsdp1", "unwrapped", "pass that module"),
        ("plain", "stages", "pass named_parameters()"),
        *((name, "other maths", "rms_norm_eps=0.5") for name in ("compiled-ddp", "lora-zero3", "value-fsdp1", "fsdp2")),
    ],
)
def test_a_call_that_would_send_other_weights_is_refused(on_two_ranks, folders, name, how, message):
    for error in on_two_ranks(training.update_wrongly, name, how, folders[RECIPES[name].tied]):
        assert message in error


def test_adapters_count_as_they_do_in_the_forward_pass(tied_engine):
    def check():
        tied_engine.update_weights(model)
        assert_matches_oracle(model, tied_engine.generate(PROMPTS, fixed(4)))

    model = lora(modules_to_save=["norm"], alpha_pattern={"q_proj": 11})(policy()).eval()
    model.base_model.model.model.norm.modules_to_save["default"].weight.data *= 0.5
    check()
    with model.disable_adapter():
        check()
    model.merge_adapter()
    check()
    with model.disable_adapter():  # and still merged
        check()


def test_fp32_adapters_on_a_bf16_base_are_rounded_once(folders):
    model = lora(r=4, lora_alpha=2)(policy().bfloat16())
    for factor in (parameter for name, parameter in model.named_parameters() if "lora_" in name):
        factor.data = (factor.data * 256).round() / 256  # their products are exact in fp32, in any order
    merged = copy.deepcopy(model).float().merge_and_unload()
    with Engine(folders[True], dtype="bfloat16", max_num_seqs=4, kv_cache_bytes=1 << 24) as engine:
        engine.update_weights(merged)
        expected = engine.score(PROMPTS)
        engine.update_weights(policy(seed=0))
        engine.update_weights(model)
        assert engine.score(PROMPTS) == expected


def test_a_module_that_needs_no_work_gives_its_own_tensors():
    model = policy()
    plain = ModuleWeights(WithValueHead(model), manifest_of(tied=True)).plain
    assert {name: t.data_ptr() for name, t in plain} == {name: p.data_ptr() for name, p in model.named_parameters()}
    assert ModuleWeights(lora()(model), manifest_of(tied=True)).plain is None


def test_a_critic_or_a_second_name_for_the_policy_is_no_second_policy(tied_engine):
    model, critic = policy(seed=2), nn.ModuleDict({"model": policy(seed=3).model, "score": nn.Linear(96, 1)})
    tied_engine.update_weights(nn.ModuleDict({"critic": critic, "body": model.model, "actor": model, "lm": model}))
    assert_matches_oracle(model, tied_engine.generate(PROMPTS, fixed(4)))


def with_reference(model):
    return nn.ModuleDict({"policy": lora()(model), "reference": policy()})


def with_stray_weight(model):
    model.model.layers[1].mlp.gain = nn.Parameter(torch.ones(1))
    return WithValueHead(model)


def with_int8_base(model):
    model = lora()(model)
    base = model.base_model.model.model.layers[0].mlp.up_proj.base_layer
    base.weight = nn.Parameter(base.weight.to(torch.int8), requires_grad=False)
    return model


def without_norm(model):
    model.model.norm = nn.Identity()
    return model


def tuned(config):
    return lambda model: peft.get_peft_model(model, config)


REFUSALS = {
    "reference": (with_reference, "more than one policy, at 'policy.base_model.model' and 'reference'"),
    "stray": (with_stray_weight, "no weight 'model.layers.1.mlp.gain'"),
    "missing": (without_norm, "missing model.norm.weight"),
    "no-policy": (lambda model: model.model.layers, "none of the model's weights"),
    "critic": (lambda model: nn.ModuleDict({"model": model.model, "score": nn.Linear(96, 1)}), "not the critic"),
    "int8": (with_int8_base, "up_proj.weight has dtype torch.int8; quantised"),
    "untied": (lambda model: policy(tied=False), "lm_head.weight differs"),
    "lora-on-tied-head": (lora(target_modules=["lm_head"]), "lm_head.weight differs"),
    "dora": (lora(use_dora=True), "'default' uses DoraLinearVariant"),
    "lora-bias": (lora(lora_bias=True), "'default' uses lora_bias"),
    "trainable-tokens": (lora(trainable_token_indices=[5]), "trainable_tokens.* cannot be merged"),
    "prompt": (tuned(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), "prompt_tuning.* cannot"),
    "ia3": (tuned(peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])), "ia3.* cannot be merged"),
    "adalora": (tuned(peft.AdaLoraConfig(target_modules=["k_proj"], total_step=9)), "adalora.* cannot be merged"),
}


@pytest.mark.parametrize(("adapt", "message"), REFUSALS.values(), ids=REFUSALS)
def test_what_cannot_be_sent_is_named_and_the_engine_keeps_its_weights(tied_engine, adapt, message):
    before = policy(seed=0)
    tied_engine.update_weights(before)
    with pytest.raises(WeightSyncError, match=message):
        tied_engine.update_weights(adapt(policy()))
    assert_matches_oracle(before, tied_engine.generate(PROMPTS, fixed(2)))
