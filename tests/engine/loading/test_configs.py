"""Configs as people edit and override them."""

import json
import shutil

import pytest
from transformers import AutoConfig, PreTrainedConfig

from rollout import ConfigError, Engine
from rollout.engine.loading.checkpoint import Checkpoint
from rollout.engine.loading.config import load_config

from ...models import assert_matches_oracle, fixed, random_prompts, tiny_model

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
PROMPTS = random_prompts(50)


def assert_runs_like(model, folder, **overrides):
    with Engine(folder, device="cpu", config=overrides) as engine:
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))
        return engine.max_model_len


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_yarn_in_its_old_spelling_keeps_the_base_and_lengthens_the_context(checkpoint, family):
    model = tiny_model(family, head_dim=24, rope_theta=1e6, rope_scaling=dict(YARN))
    assert assert_runs_like(model, checkpoint(family)[1], rope_scaling=YARN) == 4096


@pytest.mark.parametrize("added", [{"rope_scaling": YARN}, {"rope_theta": 5e6}])
def test_a_file_whose_two_spellings_disagree_on_the_base_is_refused(folder, tmp_path, added):
    path = shutil.copytree(folder, tmp_path / "edited") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | added))
    with pytest.raises(ConfigError, match="states rope_theta=.* but transformers would use"):
        Engine(path.parent, device="cpu")


def test_a_new_scaling_leaves_the_share_that_is_rotated(tmp_path):
    rope, linear = {"rope_theta": 1e4, "partial_rotary_factor": 0.5}, {"rope_type": "linear", "factor": 2.0}
    tiny_model("llama", model_type="gpt_neox", rope_parameters=dict(rope)).save_pretrained(tmp_path)
    model = tiny_model("llama", model_type="gpt_neox", rope_parameters=rope | linear)
    assert_runs_like(model, tmp_path, rope_scaling=linear)


def test_rope_by_kind_of_layer_is_overridden_whole(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    settings = {"model_type": "gemma3_text", "head_dim": 16, "layer_types": kinds}
    tiny_model("llama", **settings).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="no single RoPE; .* an entry for each of"):
        Engine(tmp_path, device="cpu", config={"rope_theta": 100.0})
    rope = {kind: {"rope_type": "default", "rope_theta": 100.0} for kind in kinds}
    assert_runs_like(tiny_model("llama", **settings, rope_parameters=rope), tmp_path, rope_parameters=rope)


@pytest.mark.parametrize("name", ["num_experts", "num_local_experts"])
def test_a_field_may_be_overridden_by_either_of_its_names(checkpoint, name):
    with Engine(checkpoint("qwen3_moe")[1], device="cpu", loader="empty", config={name: 5}) as engine:
        engine.update_weights(model := tiny_model("qwen3_moe", num_experts=5))
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


def test_special_floats_are_read_by_every_route(tmp_path):
    AutoConfig.for_model("nemotron_h", time_step_limit=(0.0, float("inf"))).save_pretrained(tmp_path)
    values = json.loads((tmp_path / "config.json").read_text())
    assert values["time_step_limit"][1] == {"__float__": "Infinity"}
    override = {"time_step_limit": values["time_step_limit"]}
    for given in (None, str(tmp_path), str(tmp_path / "config.json"), values, override, {"vocab_size": 64}):
        assert list(load_config(Checkpoint(str(tmp_path)), given).time_step_limit) == [0.0, float("inf")]
    with pytest.raises(ConfigError, match="'nemotron_h' is not supported: it has recurrent layers"):
        Engine(tmp_path, device="cpu")


@pytest.mark.parametrize("trusted", [False, True])
def test_a_model_that_needs_remote_code_is_named_and_not_run(tmp_path, trusted):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    values = {"auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(values | {"model_type": "custom"}))
    for config in (None, {"vocab_size": 5}, PreTrainedConfig(**values)):
        with pytest.raises(ConfigError, match="needs remote code .* or add a family"):
            Engine(tmp_path, device="cpu", config=config, trust_remote_code=trusted)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["auto", "transformers"])
@pytest.mark.parametrize("prefix", ["", "_"])
def test_code_that_a_known_model_s_config_names_is_not_used(checkpoint, tmp_path, family, prefix):
    model, folder = checkpoint("mixtral")
    path = shutil.copytree(folder, tmp_path / "copy") / "config.json"
    (path.parent / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    added = {f"{prefix}{kind}_implementation": "absent/kernel" for kind in ("attn", "experts")}
    added["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    path.write_text(json.dumps(json.loads(path.read_text()) | added))
    with Engine(path.parent, device="cpu", family=family) as engine:
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))
    assert not (tmp_path / "ran").exists()


def test_an_unknown_type_and_endless_nesting_are_named(folder):
    with pytest.raises(ConfigError, match="does not know model_type 'qwen9'; .* upgrade transformers"):
        Engine(folder, device="cpu", config={"model_type": "qwen9"})
    (endless := []).extend([endless, endless])
    with pytest.raises(ConfigError, match="the config option is nested too deep"):
        Engine(folder, device="cpu", config={"architectures": endless})
