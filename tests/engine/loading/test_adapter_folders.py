"""Folders that PEFT saved, against PEFT's own forward pass."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, GPT2Config, PreTrainedTokenizerFast

from rollout import ConfigError, Engine, LoadError

from ...models import assert_matches_oracle, tiny_model
from .checkpoints import generate

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning:peft"), pytest.mark.any_device]
UNTIED = {"tie_word_embeddings": False}
WEIGHTS = "adapter_model.safetensors"


def adapt(base, home, vocab_size=None, safe_serialization=True, **settings):
    """Everything that trains is moved from where it starts, so that whatever is left out shows."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(base)
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        defaults = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"]}
        model = peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(home, safe_serialization=safe_serialization)
    return model.eval()


def edit_settings(home, **changes):
    path = home / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"target_modules": "all-linear"}),
        ("qwen2", {"safe_serialization": False, "use_rslora": True, "bias": "all"}),
        ("qwen2", {"rank_pattern": {"q_proj": 7}, "alpha_pattern": {r"layers\.1\.mlp\.down_proj": 11}}),
        ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj"], "use_rslora": True}),
        ("mixtral", {"target_modules": "all-linear"}),
    ],
    ids=str,
)
def test_an_adapter_folder_gives_what_peft_computes(checkpoint, tmp_path, family, settings):
    adapted = adapt(checkpoint(family)[1], tmp_path, **settings)
    assert_matches_oracle(adapted, generate(tmp_path))


def test_an_adapter_on_conv1d_layers_and_a_linear_head(tmp_path):
    config = GPT2Config(vocab_size=320, n_embd=64, n_layer=2, n_head=2, initializer_range=0.2, **UNTIED)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    adapted = adapt(tmp_path / "base", tmp_path, target_modules=["c_attn", "c_proj", "lm_head"], fan_in_fan_out=True)
    assert_matches_oracle(adapted, generate(tmp_path))


def test_an_adapter_on_single_experts_as_transformers_4_had_them(checkpoint, tmp_path):
    adapt(checkpoint("mixtral")[1], tmp_path, target_modules=["q_proj"])
    generator, model = torch.Generator().manual_seed(0), tiny_model("mixtral")
    a, b = (0.2 * torch.randn(shape, generator=generator) for shape in ((3, 96), (64, 3)))
    expert = "base_model.model.model.layers.0.block_sparse_moe.experts.2.w3"
    save_file({f"{expert}.lora_A.weight": a, f"{expert}.lora_B.weight": b}, tmp_path / WEIGHTS)
    model.model.layers[0].mlp.experts.gate_up_proj.data[2, 64:] += 5 / 3 * b @ a
    assert_matches_oracle(model, generate(tmp_path))


@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["embed_tokens"]}, {"modules_to_save": ["lm_head"]}, {"modules_to_save": ["embed_tokens"]}],
    ids=str,
)
def test_an_adapter_that_unties_the_head_needs_an_untied_config(folder, tmp_path, settings):
    adapted = adapt(folder, tmp_path, **settings)
    with pytest.raises(LoadError, match="the config ties them; pass config={'tie_word_embeddings': False}"):
        generate(tmp_path)
    assert_matches_oracle(adapted, generate(tmp_path, config=UNTIED))


def test_a_resized_vocabulary_comes_from_the_adapter_s_own_config(folder, tmp_path):
    adapted = adapt(folder, tmp_path, vocab_size=328)
    with pytest.raises(LoadError, match="has 328 rows.* pass config={'vocab_size': 328}"):
        generate(tmp_path)
    adapted.config.save_pretrained(tmp_path)
    assert_matches_oracle(adapted, generate(tmp_path))


def test_the_tokenizer_is_the_adapter_s_or_else_the_base_s(folder, tmp_path):
    base, home = shutil.copytree(folder, tmp_path / "base"), tmp_path / "adapter"
    adapt(base, home)
    for place in (base, home):
        words = Tokenizer(models.BPE({place.name: 0}, []))
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(place)
        with Engine(home, device="cpu") as engine:
            assert place.name in engine.tokenizer.get_vocab()


def test_a_base_that_has_moved_is_given_as_the_model(folder, tmp_path):
    adapted = adapt(folder, tmp_path)
    edit_settings(tmp_path, base_model_name_or_path="/gone/sft")
    with pytest.raises(ConfigError, match="base model of .*adapter_config.json: .*/gone/sft.*loader_options"):
        generate(tmp_path)
    assert_matches_oracle(adapted, generate(folder, loader_options={"path": tmp_path}))


def test_an_adapter_does_not_hide_that_its_base_lacks_a_head(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("llama")[1], tmp_path / "base")
    adapt(base, tmp_path / "lora")
    config, stored = json.loads((base / "config.json").read_text()), load_file(base / "model.safetensors")
    del config["tie_word_embeddings"], stored["lm_head.weight"]
    (base / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.clone() for name, tensor in stored.items()}, base / "model.safetensors")
    with pytest.raises(LoadError, match="missing lm_head.weight"):
        generate(tmp_path / "lora")


def test_an_adapter_beside_whole_weights_is_ambiguous(folder, tmp_path):
    adapted = adapt(folder, tmp_path)
    adapted.merge_and_unload().save_pretrained(tmp_path)
    with pytest.raises(LoadError, match=f"several sets of weights: {WEIGHTS}, model.safetensors"):
        generate(tmp_path)
    for path in (WEIGHTS, "model.safetensors"):
        assert_matches_oracle(adapted, generate(tmp_path, loader_options={"path": path}))
    edit_settings(tmp_path, base_model_name_or_path="/gone/sft")
    assert_matches_oracle(adapted, generate(tmp_path, loader_options={"path": "model.safetensors"}))


@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"lora_bias": True}, {"init_lora_weights": "pissa"}, {"trainable_token_indices": [4]}],
    ids=str,
)
def test_a_variant_of_lora_is_refused_by_name(folder, tmp_path, settings):
    adapt(folder, tmp_path, **settings)
    with pytest.raises(LoadError, match=f"adapter_config.json: the adapter uses {next(iter(settings))}"):
        generate(tmp_path)


def test_another_method_is_refused_by_name(folder, tmp_path):
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), peft.IA3Config()).save_pretrained(tmp_path)
    with pytest.raises(LoadError, match="the adapter uses peft_type='IA3'"):
        generate(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {k.replace("layers.1", "layers.7"): v for k, v in s.items()}, "no weight 'model.layers.7"),
        (lambda s: {k: v for k, v in s.items() if "q_proj.lora_B" not in k}, "q_proj has only one of its two"),
        (lambda s: {k.replace("q_proj", "k_proj"): v for k, v in s.items()}, "do not fit model.layers.0.*k_proj"),
        (lambda s: s | {"base_model.model.score.weight": torch.ones(1, 96)}, "no weight 'score.weight'"),
        (lambda s: {k: torch.empty(0) for k in s}, "ZeRO-3's placeholders"),
        (lambda s: {}, "holds no"),
    ],
)
def test_a_broken_adapter_is_named(folder, tmp_path, change, message):
    adapt(folder, tmp_path)
    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / WEIGHTS).items()}
    save_file(change(stored), tmp_path / WEIGHTS)
    with pytest.raises(LoadError, match=f"{tmp_path.name}.*{message}"):
        generate(tmp_path)
