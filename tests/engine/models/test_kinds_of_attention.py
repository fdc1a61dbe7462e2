"""Sinks, layers of unequal heads, shared KV and MLA, through transformers' modules."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import ConfigError, Engine, LoadError
from rollout.kernels.kv_layout import KVSpec

from ...marks import slow_except
from ...models import assert_matches_oracle, fixed, oracle_errors, oracle_logprobs, random_model, random_prompts, saving
from ...multimodal import GEMMA4, TEXT, WINDOWS, write_checkpoint
from ...trainers.adapters import lora

MLA = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 2,
    "topk_group": 1,
    "num_nextn_predict_layers": 1,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
# With four layers and larger weights, transformers' own fp32 result is nearly 1e-4 from its fp64 one.
SHARING = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": 2 * WINDOWS["layer_types"]}
MODELS = {
    "gpt_oss": (
        "gpt_oss",
        WINDOWS | {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": YARN},
    ),
    "gemma4_sharing": ("gemma4_text", GEMMA4 | SHARING | {"use_double_wide_mlp": True, "initializer_range": 0.05}),
    "gemma4_experts": (
        "gemma4_text",
        GEMMA4
        | GEMMA4_EXPERTS
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        MLA | {"v_head_dim": 16, "first_k_dense_replace": 1, "rope_parameters": YARN | {"mscale_all_dim": 1.0}},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", MLA | {"v_head_dim": 32}),
}
CACHED = {
    "gpt_oss": [KVSpec(4, 2, 16, 21), KVSpec(4, 2, 16)],
    "gemma4_sharing": [KVSpec(4, 2, 16, 21), KVSpec(4, 2, 32)],
    "gemma4_experts": [KVSpec(4, 2, 16, 21), KVSpec(4, 1, 32)],
    "deepseek_v3": [KVSpec(4, 4, 24)] * 2,
    "glm4_moe_lite": [KVSpec(4, 4, 32)] * 2,
}
SMALL = {"max_num_seqs": 4, "kv_cache_bytes": 1 << 21}
PROMPTS = random_prompts(5, 40)


def tiny(name, seed=0):
    kind, settings = MODELS[name]
    return random_model(AutoConfig.for_model(kind, **TEXT | settings), seed, attn_implementation="eager")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return saving(tiny, tmp_path_factory)


@pytest.mark.parametrize("name", slow_except(list(MODELS), "gpt_oss", "gemma4_sharing", "deepseek_v3"))
def test_logprobs_match_through_chunking_preemption_cache_hits_and_an_update(saved, name, device, several_steps):
    (model, folder), new = saved(name), tiny(name, seed=1)
    prompts, params = random_prompts(1, 17, 40, 130), fixed(45, n=3)
    token_bytes = sum(2 * spec.kv_heads * spec.head_dim * 4 for spec in CACHED[name])
    options = {"max_num_seqs": 16, "max_prefill_tokens": 37, "kv_cache_bytes": 320 * token_bytes, "max_model_len": 192}
    with Engine(folder, device=device, **options) as engine:
        assert list(engine._parts[0].core.runner._model.dimensions.layers) == CACHED[name]
        outputs = engine.generate(prompts, params)
        assert engine.stats()["preemptions"] > 0
        engine.generate(prompts[-1:], fixed(1))
        before = engine.stats()["cached_tokens"]
        outputs += engine.generate(prompts[-1:], fixed(4))
        assert engine.stats()["cached_tokens"] - before >= 128
        engine.update_weights(new)
        updated, (score,) = engine.generate(prompts[-2:], fixed(8)), engine.score(prompts[-1:])
    assert_matches_oracle(model, outputs)
    assert_matches_oracle(new, updated)
    assert (torch.tensor(score) - oracle_logprobs(new, prompts[-1])).abs().max() <= 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_sharing", "deepseek_v3"])
def test_they_run_on_the_triton_kernels(saved, name, triton_device, several_steps):
    model, folder = saved(name)
    with Engine(folder, device=triton_device, **SMALL) as engine:
        assert_matches_oracle(model, engine.generate(random_prompts(3, 30), [fixed(2), fixed(4)]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gpt_oss", {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}),
        ("gemma4_experts", {"num_attention_heads": 16, "head_dim": 256, "global_head_dim": 512}),
        ("gemma4_sharing", {"num_attention_heads": 8, "num_key_value_heads": 1, "global_head_dim": 512}),
        ("deepseek_v3", {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 128}),
        ("glm4_moe_lite", {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 256}),
    ],
)
def test_the_kernels_take_the_real_models_heads(tmp_path, name, sizes):
    kind, settings = MODELS[name]
    config = AutoConfig.for_model(kind, **TEXT | settings | sizes | {"initializer_range": 0.05})
    (model := random_model(config, 0, attn_implementation="eager")).save_pretrained(tmp_path)
    assert_as_close_as_transformers(model, tmp_path, "cuda")


def assert_as_close_as_transformers(model, folder, device):
    """In bf16. The median is taken, since a token whose experts change with the rounding is far off in either."""
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager").to(device)
    with Engine(folder, device=device, dtype="bfloat16", max_num_seqs=8, kv_cache_bytes=1 << 25) as engine:
        outputs = engine.generate(random_prompts(5, 200), fixed(32, n=4))
    ours = oracle_errors(model, outputs)
    for output in outputs:
        for completion in output.outputs:
            completion.logprobs = oracle_logprobs(stock, output.prompt_token_ids + completion.token_ids)[-32:].tolist()
    assert ours.median() <= 1.5 * oracle_errors(model, outputs).median()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_half_precision_is_about_as_close_to_fp32_as_transformers_own(saved, name, device):
    assert_as_close_as_transformers(*saved(name), device)


@pytest.mark.parametrize("name", slow_except(["glm4_moe_lite", "deepseek_v3"], "glm4_moe_lite"))
def test_the_layer_after_the_last_is_an_mtp_head_and_is_left_out(saved, tmp_path, name):
    model = saved(name)[0]
    parts = ["eh_proj", "embed_tokens", "shared_head.head", "self_attn.o_proj", "mlp.experts.0.up_proj"]
    state = model.state_dict() | {f"model.layers.2.{part}.weight": torch.ones(2, 2) for part in parts}
    with Engine(write_checkpoint(tmp_path, model.config, state), **SMALL) as engine:
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))
        engine.update_weights(state)
    write_checkpoint(tmp_path, model.config, state | {"model.layers.3.eh_proj.weight": torch.ones(2, 2)})
    with pytest.raises(LoadError, match="no weight 'model.layers.3.eh_proj.weight'"):
        Engine(tmp_path, **SMALL)


def test_the_unused_projections_of_layers_that_share_kv_are_left_out(saved, tmp_path):
    model = saved("gemma4_sharing")[0]
    unused = {f"model.language_model.layers.3.self_attn.{x}.weight": torch.ones(2) for x in ("k_proj", "k_norm")}
    with Engine(write_checkpoint(tmp_path, model.config, unused | model.state_dict()), **SMALL) as engine:
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


def test_lora_on_experts_that_are_held_inputs_first_is_merged_live_and_saved(saved, tmp_path):
    """gpt-oss's `down_proj` is square, so its shape does not show which way round the factors go."""
    folder, parameters = saved("gpt_oss")[1], ["experts.gate_up_proj", "experts.down_proj"]
    model = lora(lora_alpha=1, target_modules=["q_proj"], target_parameters=parameters)(tiny("gpt_oss")).eval()
    model.save_pretrained(tmp_path)
    with Engine(folder, loader_options={"path": tmp_path}, **SMALL) as engine:
        outputs = engine.generate(PROMPTS, fixed(4))
        engine.update_weights(model)
        assert_matches_oracle(model, outputs + engine.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize(
    "settings", [{"target_modules": "all-linear"}, {"target_modules": ["o_proj"], "modules_to_save": ["mlp.gate"]}]
)
def test_a_router_s_bias_is_found_behind_peft_s_wrappers(saved, settings):
    model = lora(lora_alpha=1, **settings)(tiny("glm4_moe_lite", seed=1)).eval()
    with Engine(saved("glm4_moe_lite")[1], **SMALL) as engine:
        engine.update_weights(model)
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


def test_a_known_architecture_under_another_name_runs_with_the_override_that_its_refusal_gives(saved, tmp_path):
    model = saved("deepseek_v3")[0]
    remote = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration.Config"}}
    write_checkpoint(tmp_path, model.config.to_dict() | remote, model.state_dict())
    with pytest.raises(ConfigError, match="pass config={'model_type': 'deepseek_v3'}"):
        Engine(tmp_path, **SMALL)
    with Engine(tmp_path, config={"model_type": "deepseek_v3"}, **SMALL) as engine:
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))
