"""Checkpoints as they lie on people's disks: each gives the clean result, or an error with the file and the cause."""

import argparse
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from rollout import ConfigError, Engine, LoadError

from ...models import SMOL, assert_matches_oracle, tiny_model
from ...processes import run_fresh_python
from .checkpoints import DOWN, NORM, POINTER, Payload, cut_short, generate

pytestmark = pytest.mark.any_device
EMBEDDING = "model.embed_tokens.weight"
SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@pytest.fixture
def home(folder, tmp_path):
    """A folder with the config alone."""
    (home := tmp_path / "my [best] run").mkdir()
    shutil.copy(folder / "config.json", home)
    return home


def save(state, path):
    (save_file if path.suffix == ".safetensors" else torch.save)(state, path)


def save_shards(state, home, name="model.safetensors", index=True, first=1):
    stem, suffix = name.split(".")
    places = {key: f"{stem}-{first + i % 3:05}-of-00003.{suffix}" for i, key in enumerate(state)}
    for file in set(places.values()):
        save({key: state[key] for key in state if places[key] == file}, home / file)
    if index:
        (home / f"{name}.index.json").write_text(json.dumps({"weight_map": places}))


def zeroed(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def without(state, name):
    return {key: value for key, value in state.items() if key != name}


def training_state(state):
    moments = {name: {"exp_avg": tensor} for name, tensor in zeroed(state).items()}
    return {"ema": zeroed(state), "optimizer": {"state": moments}, "step": torch.tensor(3), "epoch": 1}


LAYOUTS = {
    "head stored too": lambda s, home: save(s, home / "model.safetensors"),
    "head alone": lambda s, home: save(without(s, EMBEDDING), home / "model.safetensors"),
    "float64": lambda s, home: save({k: v.double() for k, v in s.items()}, home / "model.safetensors"),
    "shards": save_shards,
    "shards without an index": lambda s, home: save_shards(s, home, index=False),
    "shards from zero": lambda s, home: save_shards(s, home, index=False, first=0),
    "shards by another name": lambda s, home: save_shards(s, home, "policy.safetensors"),
    "bin": lambda s, home: save(s, home / "pytorch_model.bin"),
    "bin shards": lambda s, home: save_shards(s, home, "pytorch_model.bin"),
    "legacy bin": lambda s, home: torch.save(s, home / "pytorch_model.bin", _use_new_zipfile_serialization=False),
    "column-major": lambda s, home: save(s | {DOWN: s[DOWN].T.contiguous().T}, home / "weights.pth"),
    "under model": lambda s, home: save(training_state(s) | {"model": s}, home / "step_3.pt"),
    "under state_dict": lambda s, home: save(training_state(s) | {"state_dict": s}, home / "last.ckpt"),
    "under module": lambda s, home: save({"module": s}, home / "mp_rank_00_model_states.pt"),
    "under any lone key": lambda s, home: save({"run": {"policy": s}, "step": 3}, home / "policy.pt"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_loads_among_stray_files(model, state, home, layout):
    LAYOUTS[layout](state, home)
    strays = "optimizer.pt training_args.bin rng_state_0.pth scheduler.pt scaler.pt ._model.safetensors ._policy.pt"
    for name in strays.split():
        (home / name).write_text("not weights")
    assert_matches_oracle(model, generate(home))


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.module.", "_fsdp_wrapped_module.", "base_model.model.", "module.pretrained_model."]
)
def test_wrappers_prefixes_and_a_value_head_are_dropped(model, state, home, prefix):
    wrapped = {prefix + k.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): v for k, v in state.items()}
    save(wrapped | {"module.v_head.summary.weight": torch.ones(1, 96)}, home / "pytorch_model.bin")
    assert_matches_oracle(model, generate(home))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_transformers_4_checkpoint_in_half_precision_under_the_home_folder(state, home, monkeypatch, dtype):
    config = json.loads((home / "config.json").read_text())
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    config = {name: value for name, value in config.items() if name not in ("dtype", "layer_types")}
    config |= {"torch_dtype": str(dtype).removeprefix("torch."), "transformers_version": "4.40.0"}
    (home / "config.json").write_text(json.dumps(config))
    state = {name: tensor.to(dtype) for name, tensor in state.items()}
    save(state | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(12)}, home / "pytorch_model.bin")
    (rounded := tiny_model()).load_state_dict(state)
    monkeypatch.setenv("HOME", str(home.parent))
    assert_matches_oracle(rounded, generate(f"~/{home.name}"))


def test_what_transformers_wrote_wins_over_what_lies_beside_it(model, state, home):
    for name in ("pytorch_model.bin", "consolidated.safetensors", "model.safetensors"):
        save(zeroed(state), home / name)
    (home / "global_step5").mkdir()
    (home / "global_step5" / "mp_rank_00_model_states.pt").touch()
    (home / "latest").write_text("global_step5")
    save_shards(state, home)
    save(zeroed(state), home / "model-00001-of-00002.safetensors")
    assert_matches_oracle(model, generate(home))

    for shard in home.glob("model-*-of-00003.safetensors"):
        shard.unlink()
    save(state, home / "model.safetensors")
    assert_matches_oracle(model, generate(home))


def test_a_path_settles_an_ambiguity(model, folder, state, home):
    save(zeroed(state), home / "first.pt")
    save(state, home / "second.safetensors")
    with pytest.raises(LoadError, match="several sets of weights: first.pt, second.safetensors; .*loader_options"):
        generate(home)
    for path in ("second.safetensors", home / "second.safetensors", folder):
        assert_matches_oracle(model, generate(home, loader_options={"path": path}))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SHARD, cut_short, f"{SHARD}: it is cut short"),
        (SHARD, lambda path: path.write_bytes(b""), f"{SHARD}: it is cut short"),
        (SHARD, lambda path: path.unlink(), f"has no {SHARD}"),
        (SHARD, lambda path: path.write_text(POINTER), f"{SHARD} is a Git LFS pointer"),
        (SHARD, lambda path: save({NORM: torch.ones(96)}, path), f"{SHARD}: it lacks model.*the index places there"),
        ("model.safetensors.index.json", lambda path: path.write_text(POINTER), "index.json is a Git LFS pointer"),
        ("model.safetensors.index.json", cut_short, "index.json is not valid JSON"),
        ("model.safetensors.index.json", lambda path: path.write_text("{}"), "index.json .* has no weight_map"),
    ],
)
def test_a_broken_shard_or_index_is_named(state, home, file, damage, message):
    save_shards(state, home)
    damage(home / file)
    with pytest.raises(LoadError, match=f"loader 'auto' failed on rank 0: .*{message}"):
        generate(home)


def test_shards_without_an_index_must_be_one_whole_set(state, home):
    save_shards(state, home, index=False)
    (home / SHARD).unlink()
    with pytest.raises(LoadError, match=f"has no {SHARD}"):
        generate(home)
    save(state, home / "model-00001-of-00002.safetensors")
    with pytest.raises(LoadError, match="several sets of weights: model-00001-of-00002.*model-00001-of-00003"):
        generate(home)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_cut_pickle_is_named(state, home, zipped):
    torch.save(state, home / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    cut_short(home / "pytorch_model.bin")
    with pytest.raises(LoadError, match="pytorch_model.bin: it is cut short"):
        generate(home)


def quantised(*suffixes):
    return lambda state: without(state, DOWN) | {DOWN.replace("weight", end): torch.ones(4) for end in suffixes}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {"model": s, "args": argparse.Namespace()}, "argparse.Namespace, which weights_only refuses"),
        (lambda s: {"actor": s, "critic": s}, "several models, under 'actor' and 'critic'"),
        (lambda s: [1, 2], "no state dict"),
        (lambda s: s | {DOWN: torch.empty(0)}, f"{DOWN} is empty, as ZeRO-3's placeholders are"),
        (lambda s: s | {DOWN: s[DOWN].to(torch.float8_e4m3fn)}, "float8_e4m3fn; quantised"),
        (lambda s: s | {DOWN: s[DOWN][:5]}, rf"{DOWN} has shape \(5, 160\)"),
        (
            lambda s: s | {"score.weight": torch.ones(1, 96)},
            "no weight 'score.weight', .* reward model.* give it the policy",
        ),
        (lambda s: {DOWN.replace("weight", "base_layer.weight"): s[DOWN]}, "adapter unmerged"),
        (quantised("qweight", "qzeros", "scales"), "quantised with GPTQ or AWQ"),
        (quantised("weight", "weight.absmax"), "quantised with bitsandbytes"),
        (quantised("weight", "weight_scale_inv"), "quantised with FP8"),
    ],
)
def test_a_file_with_the_wrong_content_is_named(state, home, change, message):
    save(change(state), home / "policy.pt")
    with pytest.raises(LoadError, match=f"policy.pt.*{message}"):
        generate(home)


def test_a_stored_head_that_the_config_ties_comes_with_advice_that_works(state, home):
    untied = tiny_model(tie_word_embeddings=False)
    save(untied.state_dict(), home / "model.safetensors")
    with pytest.raises(LoadError, match="lm_head.weight differs .* config={'tie_word_embeddings': False}"):
        generate(home)
    assert_matches_oracle(untied, generate(home, config={"tie_word_embeddings": False}))


@pytest.mark.parametrize("family", ["auto", "transformers"])
def test_buffers_that_older_code_saved_are_passed_over(model, state, home, family):
    tables = "cos_cached sin_cached _cos_cached _sin_k_cached inv_freq original_inv_freq"
    names = [f"model.layers.0.self_attn.rotary_emb.{name}" for name in tables.split()]
    names += ["model.rotary_emb.cos_cached", "model.rope.inv_freq", "model.rotary_emb_local.inv_freq", "freqs_cis"]
    masks = ["model.position_ids", "model.causal_mask", "model.layers.1.self_attn.masked_bias", "model.h.0.attn.bias"]
    stale = {name: torch.ones(4, 6) for name in names} | {name: torch.ones(4, dtype=torch.int64) for name in masks}
    save(state | stale, home / "model.safetensors")
    assert_matches_oracle(model, generate(home, family=family))
    save(state | {"model.layers.0.self_attn.o_proj.bias": torch.ones(96)}, home / "model.safetensors")
    with pytest.raises(LoadError, match="no weight .*o_proj.bias"):
        generate(home, family=family)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "policy.pt", "adapter_model.bin"])
def test_a_torch_file_runs_no_code(folder, home, name, zipped):
    torch.save({NORM: (payload := Payload(home / "ran"))}, home / name, _use_new_zipfile_serialization=zipped)
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(folder)}
    (home / "adapter_config.json").write_text(json.dumps(settings))
    with pytest.raises(LoadError, match=f"{name}: .*weights_only refuses"):
        generate(home)
    assert not payload.marker.exists()


def test_torch_s_switch_that_forbids_other_unpicklers_is_named(state, home, monkeypatch):
    save({"module": state}, home / "mp_rank_00_model_states.pt")
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(LoadError, match="TORCH_FORCE_WEIGHTS_ONLY_LOAD .* unset it"):
        generate(home)


def test_an_index_or_a_tag_cannot_lead_out_of_the_folder(state, home):
    save(state, outside := home.parent / "other.safetensors")
    for place in (str(outside), "../other.safetensors", 3):
        (home / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(state, place)}))
        with pytest.raises(LoadError, match="index.json in .* no path inside the checkpoint's folder"):
            generate(home)
    (home / "model.safetensors.index.json").unlink()
    (home / "latest").write_text("..")
    with pytest.raises(LoadError, match="latest names '..', which is no path inside"):
        generate(home)


@pytest.mark.parametrize("depth", [100, 100_000])
@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors.index.json", "adapter_config.json"]
)
def test_json_that_is_nested_too_deep_is_named(state, home, name, depth):
    save(state, home / ("adapter_model.safetensors" if "adapter" in name else "model.safetensors"))
    (home / name).write_text('{"model_type": "qwen2", "x": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises((ConfigError, LoadError), match=f"/{name} is nested too deep"):
        generate(home)


def test_a_folder_without_usable_weights_says_what_it_holds(home):
    (home / "checkpoint-500").mkdir()
    with pytest.raises(LoadError, match="found no weights in .*run, which holds checkpoint-500, config.json"):
        generate(home)
    (home / "q4.gguf").write_bytes(b"GGUF" + bytes(20))
    for options in (None, {"path": "q4.gguf"}):
        with pytest.raises(LoadError, match="q4.gguf.* GGUF .*not supported"):
            generate(home, loader_options=options)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_pointer_in_place_of_a_small_file_is_named(home, name):
    (home / name).write_text(POINTER)
    with pytest.raises(ConfigError, match=f"{name} is a Git LFS pointer"):
        generate(home)


@pytest.mark.parametrize("extra_tokens", [0, 60_000], ids=["small", "above-100000"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_a_windows_editor_does_not_upset_the_tokenizer(home, encoding, extra_tokens):
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(home)
    whole = json.loads((home / "tokenizer.json").read_text())
    vocabulary = whole["model"]["vocab"]
    vocabulary |= {f"extra{token}": token for token in range(len(vocabulary), len(vocabulary) + extra_tokens)}
    (home / "tokenizer.json").write_text(json.dumps(whole))

    def loaded():
        with Engine(home, loader="empty", device="cpu") as engine:
            tokenizer = engine.tokenizer
            return type(tokenizer), tokenizer.encode("It is 2024."), tokenizer.eos_token, tokenizer.chat_template

    expected, config, settings = loaded(), home / "config.json", home / "tokenizer_config.json"
    config.write_bytes(config.read_text().encode(encoding))
    assert loaded() == expected
    settings.write_bytes(settings.read_text().encode(encoding))
    with pytest.raises(ConfigError, match=f"tokenizer_config.json is malformed: it is in {encoding}, but must be in"):
        loaded()


def test_a_hub_model_loads_offline_once_it_is_cached():
    script = f"import rollout; print(rollout.Engine({SMOL!r}, device='cpu').score([[5, 6, 7]]))"
    with Engine(SMOL, device="cpu") as engine:
        expected = engine.score([[5, 6, 7]])
    assert json.loads(run_fresh_python("-c", script, HF_HUB_OFFLINE="1"))[0] == pytest.approx(expected[0], abs=1e-4)


def test_a_hub_model_that_is_not_cached_is_named_offline(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ConfigError, match="is not in the cache, and the hub is out of reach"):
        Engine(SMOL, device="cpu")
