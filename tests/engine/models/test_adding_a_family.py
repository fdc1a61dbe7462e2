"""Runs the code of docs/models.md as a user's package."""

import sys

import pytest
from transformers import AutoConfig

from rollout import ConfigError, Engine, Family

from ...manual.pages import code_of, install_entry_points
from ...models import assert_matches_oracle, fixed, random_prompts, tiny_model

PROMPTS = random_prompts(5, 70)
MODELS = {
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None, "bos_token_id": None},
    "exaone4": {"sliding_window": 20, "sliding_window_pattern": 2},
}


@pytest.fixture
def package(tmp_path_factory, monkeypatch):
    """Installs the page's module with the page's entry points."""
    site = tmp_path_factory.mktemp("site")
    (site / "my_models.py").write_text("\n".join(code_of("models#adding-a-native-family")))
    install_entry_points("models#adding-a-native-family", site, renamed_llama="renamed:family")
    monkeypatch.syspath_prepend(site)
    yield site
    sys.modules.pop("my_models", None)


@pytest.mark.parametrize("model_type", MODELS)
def test_a_family_from_an_installed_package_matches_the_oracle(package, model_type, device, tmp_path):
    model, new = (tiny_model("llama", seed, model_type=model_type, **MODELS[model_type]) for seed in (0, 1))
    model.save_pretrained(tmp_path)
    with Engine(tmp_path, device=device, max_num_seqs=4, max_prefill_tokens=33, kv_cache_bytes=1 << 22) as engine:
        assert "my_models" in sys.modules
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(20, n=2)))
        engine.update_weights(new)
        assert_matches_oracle(new, engine.generate(PROMPTS, fixed(4)))


def test_a_package_may_bring_its_own_config_class(package, checkpoint):
    (package / "renamed.py").write_text(
        "from transformers import AutoConfig, LlamaConfig\n"
        "from rollout import Family\n"
        "class Renamed(LlamaConfig): model_type = 'renamed_llama'\n"
        "AutoConfig.register('renamed_llama', Renamed)\n"
        "def family(config): return Family()\n"
    )
    model, folder = checkpoint("llama")
    config = AutoConfig.from_pretrained(folder).to_dict() | {"model_type": "renamed_llama"}
    with Engine(folder, device="cpu", config=config) as engine:
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize("family", ["llama", lambda config: Family(attention_scale=config.attention_multiplier)])
def test_a_family_may_be_given_as_an_option(family, tmp_path):
    model = tiny_model("llama", model_type="granite", attention_multiplier=24**-0.5 if family == "llama" else 0.1)
    model.save_pretrained(tmp_path)
    with Engine(tmp_path, device="cpu", family=family) as engine:
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"window": [8]}, "2 layers, but its family gives window for 1"),
        ({"window": 0}, "window must be an integer from 1"),
        ({"experts": 4, "expert_size": 8}, "experts_per_token must be an integer from 1 to 4"),
        ({"norms": ["ln_1", "ln_2"]}, "needs a `layer`"),
        ({"windows": 8}, "cannot describe this 'qwen2' model: TypeError: .*'windows'"),
    ],
)
def test_what_a_family_gets_wrong_is_named(folder, fields, message):
    with pytest.raises(ConfigError, match=message):
        Engine(folder, device="cpu", family=lambda config: Family(**fields))
