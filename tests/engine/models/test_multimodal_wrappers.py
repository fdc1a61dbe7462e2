"""The text side of multimodal wrappers: loading, updating, and configs."""

import itertools
import json

import pytest
import torch
from transformers import AutoConfig, LlavaConfig, LlavaForConditionalGeneration
from transformers import AutoModelForMultimodalLM as AutoWrapper

from rollout import ConfigError, Engine, InvalidRequestError, LoadError, RolloutPool, SamplingParams, WeightSyncError
from rollout.engine.models.decoder import Decoder

from ...marks import slow_except
from ...models import EOS, assert_matches_oracle, fixed, random_prompts, saving
from ...multimodal import (
    WRAPPERS,
    random_wrapper,
    text_model_of,
    tiny_wrapper,
    with_old_names,
    wrapper_config,
    write_checkpoint,
)
from ...trainers.adapters import WithValueHead, lora

SMALL = {"max_num_seqs": 4, "kv_cache_bytes": 1 << 23}
NATIVE = {"mistral3", "llava", "idefics3", "qwen3_5", "qwen3_5_moe"}
PROMPTS = random_prompts(3, 40)
HEAD = "lm_head.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return saving(tiny_wrapper, tmp_path_factory)


def assert_runs(engine, model):
    assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


def is_native(engine):
    return isinstance(engine._parts[0].core.runner._model, Decoder)


def manifest_of(engine):
    return engine._connection().model.manifest


@pytest.mark.parametrize("kind", slow_except(list(WRAPPERS), "mistral3", "gemma3", "qwen2_5_vl"))
def test_the_text_side_loads_and_takes_updates_with_no_option(saved, kind, device):
    (old, folder), new = saved(kind), tiny_wrapper(kind, seed=1)
    with Engine(folder, device=device, max_prefill_tokens=17, **SMALL) as engine:
        assert is_native(engine) == (kind in NATIVE)
        assert_runs(engine, old)
        pairs = itertools.chain(new.named_parameters(), new.named_buffers())
        for model, source in ((new, new), (old, old.state_dict()), (new, pairs)):
            assert engine.update_weights(source).num_bytes == 4 * manifest_of(engine).size
            assert_runs(engine, model)


@pytest.mark.parametrize("names", [dict, with_old_names])
@pytest.mark.parametrize("kind", slow_except(["mistral3", "gemma3"], "mistral3"))
def test_checkpoints_load_under_new_and_old_names_with_an_mtp_head(saved, tmp_path, kind, names):
    model = saved(kind)[0]
    mtp = {"mtp.fc.weight": torch.ones(2, 2), "mtp.layers.0.self_attn.q_proj.weight": torch.ones(2, 2)}
    with Engine(write_checkpoint(tmp_path, model.config, names(model.state_dict()) | mtp), **SMALL) as engine:
        assert_runs(engine, model)


@pytest.mark.parametrize("kind", slow_except(["mistral3", "llava", "gemma3"], "llava"))
def test_the_wrapper_and_its_text_model_update_an_engine_started_from_either(saved, kind):
    wrapper, folder = saved(kind)
    other = tiny_wrapper(kind, seed=1)
    text = text_model_of(other)
    for config in (wrapper.config, text.config):
        with Engine(folder, device="cpu", config=config, **SMALL) as engine:
            assert_runs(engine, wrapper)
            inside = WithValueHead(text)
            inside.pretrained_model = wrapper
            for model, source in ((other, text), (wrapper, inside), (other, other.state_dict())):
                engine.update_weights(source)
                assert_runs(engine, model)


@pytest.mark.slow
def test_a_native_text_model_is_split_among_ranks(saved, local_ray):
    (old, folder), new = saved("mistral3"), tiny_wrapper("mistral3", seed=1)
    with RolloutPool(folder, devices=["cpu"] * 2, tensor_parallel_size=2, **SMALL) as pool:
        assert_runs(pool, old)
        pool.update_weights(new)
        assert_runs(pool, new)


@pytest.mark.parametrize("typo", ["model.language_model.nrom.weight", "model.langauge_model.norm.weight"])
def test_a_misspelt_text_weight_is_an_error(saved, tmp_path, typo):
    model, folder = saved("mistral3")
    state = model.state_dict() | {typo: torch.ones(64)}
    message = f"has no weight '{typo}' .nearest: 'model.*norm.weight'"
    with pytest.raises(LoadError, match=message):
        Engine(write_checkpoint(tmp_path, model.config, state), **SMALL)
    with Engine(folder, **SMALL) as engine, pytest.raises(WeightSyncError, match=message):
        engine.update_weights({typo: state[typo]}, partial=True)


ADAPTERS = {
    "mistral3": {"target_modules": ["q_proj", "up_proj", "patch_conv"], "modules_to_save": ["multi_modal_projector"]},
    "gemma3": {"target_modules": "all-linear", "alpha_pattern": {"language_model.layers.0.mlp.up_proj": 1}},
    "llava": {"target_modules": ["fc1"]},
    "qwen3_vl_moe": {"target_modules": ["qkv", "proj"], "target_parameters": ["experts.gate_up_proj"], "lora_alpha": 1},
}


@pytest.mark.parametrize("kind", slow_except(list(ADAPTERS), "mistral3"))
def test_adapters_that_touch_the_towers_too_are_merged_live_and_saved(saved, tmp_path, kind, device):
    folder = saved(kind)[1]
    model = lora(**ADAPTERS[kind])(tiny_wrapper(kind)).eval()
    assert any("lora_A" in name and "language_model" not in name for name in model.state_dict())
    model.save_pretrained(tmp_path)
    with Engine(folder, device=device, loader_options={"path": tmp_path}, **SMALL) as engine:
        assert_runs(engine, model)
    with Engine(folder, device=device, loader="empty", **SMALL) as engine:
        engine.update_weights(model)
        assert_runs(engine, model)


@pytest.mark.parametrize("has_head", [True, False])
def test_the_checkpoint_decides_on_tying_where_the_two_configs_disagree(tmp_path, has_head):
    """Mistral Small 3.1 states the field in neither, and their defaults differ."""
    model = tiny_wrapper("mistral3")
    state, config = model.state_dict(), model.config.to_dict()
    del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]
    if not has_head:
        model.lm_head.weight = model.get_input_embeddings().weight
        del state[HEAD]
    write_checkpoint(tmp_path, config, with_old_names(state))
    if has_head:
        places = dict.fromkeys(with_old_names(state), "model.safetensors")
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places, "metadata": {}}))
    with Engine(tmp_path, **SMALL) as engine:
        assert (HEAD in manifest_of(engine).shapes) == has_head
        assert_runs(engine, model)
    trainers = AutoWrapper.from_pretrained(tmp_path)
    with Engine(tmp_path, config=trainers.config, loader="empty", **SMALL) as engine:
        engine.update_weights(trainers)
        assert_runs(engine, model)
    assert trainers.config.tie_word_embeddings != trainers.config.text_config.tie_word_embeddings


YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize("nested", [False, True])
def test_overrides_reach_the_text_config_and_the_loader(saved, nested):
    overrides, contexts = {"rope_scaling": YARN, "rms_norm_eps": 0.1, "tie_word_embeddings": False}, []
    model = tiny_wrapper("llava", rope_parameters=YARN | {"rope_theta": 1e4}, rms_norm_eps=0.1)

    def loader(context):
        contexts.append(context)
        return model.state_dict()

    config = {"text_config": overrides} if nested else overrides
    with Engine(saved("llava")[1], config=config, loader=loader, **SMALL) as engine:
        assert_runs(engine, model)
        assert (engine.max_model_len, manifest_of(engine).tied) == (1024, {})
        engine.update_weights(model)
        with pytest.raises(WeightSyncError, match="trainer's config has rms_norm_eps=1e-06 where the engine's has 0.1"):
            engine.update_weights(saved("llava")[0])
    assert (contexts[0].config.model_type, contexts[0].config.text_config.rms_norm_eps) == ("llava", 0.1)


@pytest.mark.slow
def test_overrides_reach_a_text_config_that_is_stored_flat(saved, tmp_path):
    model = tiny_wrapper("qwen2_5_vl", rms_norm_eps=0.1)
    stored = saved("qwen2_5_vl")[0].config.to_dict()
    flat = stored.pop("text_config") | stored
    with Engine(write_checkpoint(tmp_path, flat, model.state_dict()), config={"rms_norm_eps": 0.1}, **SMALL) as engine:
        assert_runs(engine, model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rms_norm_esp": 0.1}, "did you mean 'rms_norm_eps'"),
        ({"text_config": {"image_seq_length": 1}}, "unknown config field 'image_seq_length'"),
        ({"text_config": 1}, "text_config must be a mapping"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, "quantised weights are not supported"),
    ],
)
def test_wrong_overrides_are_named(saved, config, message):
    with pytest.raises(ConfigError, match=message):
        Engine(saved("llava")[1], config=config, **SMALL)


def test_samples_end_on_the_text_config_s_eos_or_on_an_override(saved, tmp_path):
    model = saved("mistral3")[0]
    write_checkpoint(tmp_path, model.config, model.state_dict())
    for config, eos in ((None, EOS), ({"eos_token_id": 7}, 7)):
        with Engine(tmp_path, config=config, **SMALL) as engine:
            (output,) = engine.generate([[5]], SamplingParams(max_tokens=4, logit_bias={eos: 100}))
        assert output.outputs[0].token_ids == [eos]


@pytest.mark.gpu
def test_the_dtype_may_be_in_the_text_config_alone(saved):
    config = saved("mistral3")[0].config.to_dict() | {"dtype": None}
    config["text_config"]["dtype"] = "bfloat16"
    with Engine(saved("mistral3")[1], device="cuda", config=config, **SMALL) as engine:
        assert manifest_of(engine).dtype == torch.bfloat16


class CappedConfig(LlavaConfig):
    model_type = "capped_llava"


class Capped(LlavaForConditionalGeneration):
    """Its text model has a native family, and knows nothing of the cap."""

    config_class = CappedConfig

    def forward(self, input_ids, **inputs):
        output = super().forward(input_ids, **inputs)
        output.logits = 30 * torch.tanh(output.logits / 30)
        return output


def test_a_wrapper_that_changes_the_logits_runs_itself_and_takes_no_text_model(tmp_path):
    AutoConfig.register("capped_llava", CappedConfig)
    AutoWrapper.register(CappedConfig, Capped)
    stock = wrapper_config("llava")
    model = random_wrapper(CappedConfig(text_config=stock.text_config, vision_config=stock.vision_config))
    with Engine(write_checkpoint(tmp_path, model.config, model.state_dict()), **SMALL) as engine:
        assert not is_native(engine)
        assert_runs(engine, model)
        engine.update_weights(model)
        with pytest.raises(WeightSyncError, match="model_type='qwen2' where the engine's has 'capped_llava'"):
            engine.update_weights(text_model_of(model))


@pytest.mark.slow
def test_experts_that_a_checkpoint_holds_transposed_load(saved, tmp_path, device):
    model = saved("qwen3_vl_moe")[0]
    state = {name: x.mT if ".experts." in name else x for name, x in model.state_dict().items()}
    with Engine(write_checkpoint(tmp_path, model.config, state), device=device, **SMALL) as engine:
        assert_runs(engine, model)


@pytest.mark.parametrize("kind", slow_except(["gemma4", "gemma3", "qwen3_5", "mistral3"], "gemma4"))
def test_a_few_placeholders_are_read_as_the_wrapper_reads_them_and_an_image_s_are_refused(tmp_path, kind):
    config = wrapper_config(kind)
    config.image_token_id = 99
    (model := random_wrapper(config)).save_pretrained(tmp_path)
    with Engine(tmp_path, **SMALL) as engine:
        assert_matches_oracle(model, engine.generate([[5, 99, 99, 99, 9, 99]], fixed(4)))
        for call in (engine.generate, engine.score):
            with pytest.raises(InvalidRequestError, match=r"from position 3 on stand for an image.* text only"):
                call([[5, 99, 6, 99, 99, 99, 99, 9]])
