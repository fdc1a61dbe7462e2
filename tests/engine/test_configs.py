"""Configs as people edit and override them."""

import json
import shutil

import pytest

from rollout import ConfigError, Engine

from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model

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
