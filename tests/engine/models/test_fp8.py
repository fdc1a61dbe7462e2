"""`quantization="fp8"` and `kv_cache_dtype="fp8"`, against transformers with the same roundings."""

import pytest
import torch
from transformers import AutoConfig

from rollout import ConfigError, Engine, LoadError, Shard, WeightSyncError
from rollout.distributed.tensor_parallel import TPGroup
from rollout.engine.core.cache_layout import CacheLayout
from rollout.engine.models.registry import choose_model, text_side

from ...fp8 import BOTH, FORMATS, with_fp8
from ...models import FAMILIES, fixed, oracle_errors, random_prompts, repeatable, tiny_model
from ...processes import ROOT

LIMITS = {"max_num_seqs": 16, "kv_cache_bytes": 1 << 24}
PROMPTS = random_prompts(*range(12, 28))


def assert_rounds_like(oracle, stock, outputs):
    """Noise of 1e-7 now and then tips a rounding, which moves the rest of that sample by far more."""
    errors = torch.stack([oracle_errors(oracle, [output]).max() for output in outputs])
    assert errors.median() <= 1e-4 and oracle_errors(stock, outputs).median() > 1e-2


@pytest.mark.parametrize(
    ("family", "formats"),
    [*((family, "both") for family in FAMILIES), ("qwen3_5_moe", "weights"), ("qwen3_5_moe", "cache")],
)
def test_it_rounds_where_the_manual_says(checkpoint, family, formats):
    model, folder = checkpoint(family)
    with Engine(folder, device="cpu", **FORMATS[formats], **LIMITS) as engine:
        assert_rounds_like(with_fp8(model, **FORMATS[formats]), model, engine.generate(PROMPTS, fixed(12)))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's short sums tip too many roundings")
@pytest.mark.parametrize("family", ["qwen2_window", "qwen3_5_moe"])
def test_so_do_the_triton_kernels(checkpoint, triton_device, family):
    model, folder = checkpoint(family)
    with Engine(folder, **BOTH, **LIMITS) as engine:
        assert_rounds_like(with_fp8(model, **BOTH), model, engine.generate(random_prompts(3, 5, 17), fixed(3)))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_in_bf16_it_is_about_as_far_from_fp32_as_those_roundings_alone(checkpoint, device, family):
    model, folder = checkpoint(family)
    with Engine(folder, device=device, dtype="bfloat16", **BOTH, **LIMITS) as engine:
        outputs = engine.generate(PROMPTS, fixed(24))
    ours, oracle = oracle_errors(model, outputs), oracle_errors(with_fp8(model, **BOTH), outputs)
    assert ours.mean() < 1.5 * oracle.mean() and oracle.mean() < 1.5 * ours.mean()


def test_transformers_modules_can_have_the_cache_but_not_the_weights(checkpoint):
    model, folder = checkpoint("qwen2_window")
    with Engine(folder, device="cpu", family="transformers", kv_cache_dtype="fp8_e4m3", **LIMITS) as engine:
        assert_rounds_like(with_fp8(model, kv_cache_dtype="fp8"), model, engine.generate(PROMPTS, fixed(12)))
    with pytest.raises(ConfigError, match="quantization='fp8' needs a native family"):
        Engine(folder, family="transformers", quantization="fp8")


@pytest.mark.parametrize("option", BOTH)
def test_a_gpu_without_fp8_is_refused_by_name(monkeypatch, option):
    from rollout.weights.arithmetic import Arithmetic

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    with pytest.raises(ConfigError, match=f"{option}='fp8' needs .* 8.9 .* cuda:1 is a NVIDIA A100, of 8.0"):
        Arithmetic(**{option: "fp8"}).check_for(torch.device("cuda", 1))


@pytest.mark.parametrize(("shape", "share"), [("qwen3-8b", 0.58), ("qwen3-30b-a3b", 0.52), ("qwen3.5-9b", 0.62)])
def test_the_weights_take_about_half_and_the_cache_holds_nearly_twice_as_much(shape, share):
    config = text_side(AutoConfig.from_pretrained(ROOT / "benchmarks/shapes" / shape), "auto").config
    wide, narrow = (
        choose_model(config, "auto", torch.bfloat16, torch.device("cpu"), TPGroup(), x) for x in (False, True)
    )
    assert sum(narrow.layout.sizes(torch.bfloat16)) <= share * sum(wide.layout.sizes(torch.bfloat16))
    wide, narrow = (CacheLayout(wide.dimensions, torch.bfloat16, fp8) for fp8 in (False, True))
    assert wide.page_bytes * len(wide.needs.windows) >= 1.9 * narrow.page_bytes * len(narrow.needs.windows)
    assert narrow.page_bytes * narrow.needs.state_pages <= 1.02 * wide.page_bytes * wide.needs.state_pages


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5"])
def test_pages_keep_their_scales_when_they_are_parked(checkpoint, device, family):
    prompts, options = random_prompts(*[200] * 12), BOTH | repeatable(device)
    with Engine(checkpoint(family)[1], device=device, max_num_seqs=1, max_model_len=256, **options) as engine:
        _, cached, *_ = (engine.generate([prompt], fixed(3)) for prompt in [prompts[0], *prompts])
        assert engine.generate(prompts[:1], fixed(3))[0].outputs == cached[0].outputs
        assert engine.stats()["reloaded_tokens"]


def checksum(engine):
    return engine._parts[0].weights.checksum()


def in_columns(model, parts=3):
    """As Megatron's ranks send a row-parallel weight: all of one rank's slices, and then the next one's."""
    for part in reversed(range(parts)):
        for name, weight in model.named_parameters():
            first, stop = (weight.shape[-1] * edge // parts for edge in (part, part + 1))
            yield name, Shard(weight[..., first:stop], (0,) * (weight.ndim - 1) + (first,))


@pytest.mark.parametrize("staged", [False, True])
def test_an_update_gives_the_bits_of_a_load_however_it_is_cut(checkpoint, device, small_buckets, staged):
    model, folder = checkpoint("qwen3_5_moe")
    other = tiny_model("qwen3_5_moe", seed=1, initializer_range=50.0)
    with Engine(folder, device=device, dtype="bfloat16", stage_updates=staged, **BOTH, **LIMITS) as engine:
        loaded, before = checksum(engine), engine.score(PROMPTS)
        for source, partial in ((model, False), (in_columns(model), False), (in_columns(model), True)):
            engine.update_weights(other)
            assert checksum(engine) != loaded
            engine.update_weights(source, partial=partial)
            assert checksum(engine) == loaded
        engine.sleep()
        engine.wake_up()
        assert engine.score(PROMPTS) == before


def test_a_staged_update_that_fails_changes_nothing(checkpoint, device, small_buckets):
    with Engine(checkpoint()[1], device=device, stage_updates=True, **BOTH, **LIMITS) as engine:
        loaded = checksum(engine)
        with pytest.raises(WeightSyncError, match="missing"):
            engine.update_weights(iter(list(in_columns(tiny_model(seed=1)))[:-1]))
        assert (checksum(engine), engine.weight_version) == (loaded, 0)


@pytest.mark.parametrize("cut", [lambda model: model.named_parameters(), in_columns])
def test_a_weight_that_is_not_finite_is_named(folder, device, cut):
    model = tiny_model().requires_grad_(False)
    model.model.layers[1].mlp.up_proj.weight[5, 7] = torch.inf
    with pytest.raises(LoadError, match=r"layers\.1\.mlp\.up_proj\.weight holds (inf|nan)"):
        Engine(folder, device=device, loader=lambda _: cut(model), quantization="fp8", **LIMITS)
