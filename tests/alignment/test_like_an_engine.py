"""`align(model, like=engine)`, in bf16, and the updates that are refused without it.

The CPU's ops add in an order that depends on the shapes. With its matmuls in fp64, a sequence that is scored alone
still shows whether the trainer rounds wherever the engine does. On a GPU, sampled tokens must agree as well.
"""

import gc
import weakref

import pytest
import torch
from torch.distributed.fsdp import MixedPrecision
from torch.nn import functional

from rollout import ConfigError, Engine, WeightSyncError, align, to_tensors, token_logprobs
from rollout.engine.models.family import find_family
from rollout.kernels import experts, linear
from rollout.kernels.activation import swiglu_reference
from rollout.kernels.fp8 import Quantised
from rollout.weights.arithmetic import Arithmetic

from ..cluster.test_tensor_parallelism import ON_GPU, start
from ..fp8 import BOTH, FORMATS, with_fp8
from ..marks import slow_except
from ..models import fixed, tiny_model
from ..trainers.adapters import lora
from ..trainers.wrappers import DEVICE, fsdp1, unchanged
from .batches import (
    assert_close,
    assert_like_stock,
    assert_same_gradients,
    gradients_of,
    plain_logprobs,
    relative_error,
    sequences,
)
from .test_adapters import CASES

pytestmark = pytest.mark.any_device
LIMITS = {"max_num_seqs": 8, "kv_cache_bytes": 1 << 24}
# The MLPs do not split evenly, and there are fewer key heads than ranks.
WIDE = {"num_attention_heads": 8, "head_dim": 32, "intermediate_size": 168}
MIXTURE = WIDE | {"linear_num_value_heads": 8, "moe_intermediate_size": 72, "shared_expert_intermediate_size": 88}
PARALLEL = {
    "2-llama": (2, "llama_biased", WIDE, lora(target_modules="all-linear")),
    "3-mistral": (3, "mistral", WIDE | {"num_attention_heads": 6, "num_key_value_heads": 3}, unchanged),
    "4-qwen3.5-moe": (4, "qwen3_5_moe", MIXTURE, CASES["experts"][1]),
    "8-qwen3": (8, "qwen3", WIDE, unchanged),
}


def exact_linear(x, weight, bias=None, gated=False, out=None):
    operands = ((each.widened() if isinstance(each, Quantised) else each).double() for each in (x, weight))
    result = functional.linear(*operands, None if bias is None else bias.double()).to(x.dtype)
    return swiglu_reference(result) if gated else result if out is None else out.copy_(result)


def use_exact_linear(assign=setattr):
    for module in (linear, experts):
        assign(module, "linear_reference", exact_linear)


def family_with_exact_linear(config):
    """A worker calls it as it starts."""
    use_exact_linear()
    return find_family(config.model_type)(config)


@pytest.fixture(autouse=True)
def order_free(monkeypatch):
    use_exact_linear(monkeypatch.setattr)


def largest_gap(model, engine):
    (sequence,) = batch = sequences(60)
    with torch.no_grad():
        gaps = token_logprobs(model, torch.tensor(batch, device=DEVICE))[0].cpu() - torch.tensor(engine.score(batch)[0])
        if ON_GPU:
            samples = to_tensors(engine.generate([sequence, *sequences()], fixed(20, n=2)), device=DEVICE)
            own = token_logprobs(model, samples["input_ids"], samples["attention_mask"])
            gaps = torch.cat([gaps, (own - samples["logprobs"][:, 1:])[samples["completion_mask"][:, 1:] == 1].cpu()])
    return gaps.abs().max().item()


@pytest.mark.parametrize("case", slow_except([*PARALLEL, "2-llama in fp8", "4-qwen3.5-moe in fp8"], "2-llama"))
def test_it_rounds_as_the_ranks_of_a_pool_do(local_ray, tmp_path, case):
    case, _, fp8 = case.partition(" in ")
    (size, family, settings, adapt), options = PARALLEL[case], LIMITS | (BOTH if fp8 else {})
    (stock := tiny_model(family, **settings)).config.save_pretrained(tmp_path)
    model = adapt(stock).to(DEVICE)
    with start(tmp_path, size, loader="empty", dtype="bfloat16", family=family_with_exact_linear, **options) as pool:
        pool.update_weights(align(model, like=pool))
        assert largest_gap(model, pool) == 0
        with torch.autocast(DEVICE.type, torch.bfloat16):
            assert largest_gap(align(model), pool) > 0.01


@pytest.mark.parametrize("case", PARALLEL)
def test_rank_by_rank_it_has_the_stock_values_and_gradients(monkeypatch, case):
    size, family, settings, adapt = PARALLEL[case]
    monkeypatch.setattr("rollout.alignment.align._arithmetic_of", lambda _: Arithmetic(torch.float32, size))
    stock, model = (adapt(tiny_model(family, initializer_range=0.1, **settings)).to(DEVICE) for _ in range(2))
    assert_like_stock(align(model), stock, sequences())


@pytest.mark.parametrize("case", CASES)
def test_it_rounds_lora_as_an_update_does(tmp_path, small_buckets, case):
    family, adapt = CASES[case]
    (stock := tiny_model(family, tie_word_embeddings=False)).config.save_pretrained(tmp_path)
    model = adapt(stock).to(DEVICE)
    with Engine(tmp_path, loader="empty", dtype="bfloat16", **LIMITS) as engine:
        engine.update_weights(model)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            assert largest_gap(model, engine) > 0.01
        engine.update_weights(align(model, like=engine))
        assert largest_gap(model, engine) == 0


@pytest.mark.parametrize("formats", FORMATS)
@pytest.mark.parametrize("case", ["qwen2_window", "llama_biased", "qwen3_5_moe", "experts"])
def test_it_rounds_to_fp8_as_the_engine_does(tmp_path, case, formats):
    family, adapt = CASES.get(case, (case, unchanged))
    (stock := tiny_model(family)).config.save_pretrained(tmp_path)
    model = adapt(stock).to(DEVICE)
    with Engine(tmp_path, loader="empty", dtype="bfloat16", **FORMATS[formats], **LIMITS) as engine:
        engine.update_weights(align(model, like=engine))
        assert largest_gap(model, engine) == 0
        with torch.autocast(DEVICE.type, torch.bfloat16):
            assert largest_gap(align(model), engine) > 0.05


@pytest.mark.parametrize("family", ["qwen3", "llama_biased", "qwen3_5_moe"])
def test_its_gradients_pass_straight_through_the_roundings_to_fp8(monkeypatch, family):
    """The backward pass of the experts has a router weight's gradient from its expert's unrounded last product."""
    monkeypatch.setattr("rollout.alignment.align._arithmetic_of", lambda _: Arithmetic(torch.float32, **BOTH))
    oracle, model = with_fp8(tiny_model(family), **BOTH), align(tiny_model(family))
    ids = torch.tensor(batch := sequences(20))
    actual, expected = token_logprobs(model, ids)[0], plain_logprobs(oracle, batch)
    assert_close(actual, expected)
    actual, expected = gradients_of(model, actual), gradients_of(oracle, expected)
    if "moe" in family:
        assert relative_error(*(torch.cat([x.flatten() for x in each.values()]) for each in (actual, expected))) < 0.02
    else:
        assert_same_gradients(actual, expected)


def test_it_keeps_no_reference_to_the_engine_and_can_still_generate(checkpoint):
    with Engine(checkpoint("qwen3_5")[1], dtype="bfloat16", **LIMITS) as engine:
        model, reference = align(tiny_model("qwen3_5").to(DEVICE), like=engine), weakref.ref(engine)
    del engine
    gc.collect()
    assert reference() is None
    assert model.generate(torch.tensor(sequences(5), device=DEVICE), max_new_tokens=3, min_new_tokens=3).shape == (1, 8)


def test_like_must_be_a_native_engine(folder):
    with pytest.raises(ConfigError, match="like must be an Engine or a RolloutPool, but is a str"):
        align(tiny_model(), like="pool")
    with Engine(folder, family="transformers", **LIMITS) as engine, pytest.raises(ConfigError, match="native family"):
        align(tiny_model(), like=engine)


def as_on_a_gpu(engine, **arithmetic):
    """The CPU promises no equal bits, so it refuses nothing."""
    sender = engine._connection()._sender
    own = sender.engine.arithmetic
    sender.engine = sender.engine._replace(on_gpu=sender.engine.on_gpu or not ON_GPU)
    sender.engine = sender.engine._replace(arithmetic=own and own._replace(**arithmetic))
    return engine


@pytest.mark.parametrize(
    ("options", "arithmetic", "message"),
    [
        ({"dtype": "float16"}, {}, "dtype=torch.bfloat16 and the engine dtype=torch.float16.*like=engine"),
        ({"dtype": "bfloat16"}, {"tensor_parallel_size": 2}, "tensor_parallel_size=1 and the engine .*=2.*like="),
        ({"dtype": "bfloat16", "quantization": "fp8"}, {}, "quantization=None and the engine quantization=fp8.*like="),
        ({"dtype": "bfloat16", "kv_cache_dtype": "fp8"}, {}, "kv_cache_dtype=auto and the engine kv_cache_dtype=fp8"),
        ({"dtype": "bfloat16", "family": "transformers"}, {}, "the engine runs transformers' modules"),
    ],
)
def test_an_update_into_another_arithmetic_is_refused_and_loses_nothing(folder, options, arithmetic, message):
    stock = tiny_model(seed=1).to(DEVICE, torch.bfloat16)
    with Engine(folder, **options, **LIMITS) as engine:
        before = as_on_a_gpu(engine, **arithmetic).score(sequences(9))
        with pytest.raises(WeightSyncError, match=message):
            engine.update_weights(align(stock))
        assert (engine.weight_version, engine.score(sequences(9))) == (0, before)
        assert engine.update_weights(stock, allow_inexact=True).version == 1
        assert engine.update_weights(tiny_model(seed=1).bfloat16()).version == 2


def test_fp32_weights_are_judged_by_how_they_run(folder):
    ids = torch.tensor(sequences(9), device=DEVICE)
    with Engine(folder, dtype="bfloat16", **LIMITS) as engine:
        as_on_a_gpu(engine).update_weights(model := align(tiny_model().to(DEVICE)))
        with torch.autocast(DEVICE.type, torch.bfloat16):
            assert largest_gap(model, engine) == 0
        with pytest.raises(ConfigError, match="computes in torch.float32, but has updated an engine .*like=engine"):
            largest_gap(model, engine)
        engine.update_weights(model, allow_inexact=True)
        assert model(ids).logits.dtype == torch.float32
        engine.update_weights(align(model, like=engine))
        assert largest_gap(model, engine) == 0


def test_an_adapter_that_peft_has_merged_for_the_update_is_refused(folder):
    with Engine(folder, dtype="bfloat16", **LIMITS) as engine:
        (model := align(lora()(tiny_model()).to(DEVICE), like=engine)).merge_adapter()
        with pytest.raises(WeightSyncError, match="leave merge_adapter out"):
            as_on_a_gpu(engine).update_weights(model)


def update_from_fsdp1_in_bf16(folder):
    with Engine(folder, dtype="float16", **LIMITS) as engine:
        model = align(tiny_model().to(DEVICE), like=engine)
        module = fsdp1(mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))(model)
        with pytest.raises(WeightSyncError) as refusal:
            as_on_a_gpu(engine).update_weights(module)
    return str(refusal.value)


@pytest.mark.slow
def test_weights_that_fsdp_rounds_to_another_dtype_first_are_refused(on_two_ranks, folder):
    assert all("set param_dtype=torch.float16" in error for error in on_two_ranks(update_from_fsdp1_in_bf16, folder))
