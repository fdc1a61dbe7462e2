"""Checkpoints in FP8 with a scale for each block, which are widened as they load."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from rollout import Engine, LoadError

from ...models import assert_matches_oracle, fixed, random_prompts, tiny_model
from ...multimodal import write_checkpoint
from ...trainers.adapters import lora

SMALL = {"max_num_seqs": 4, "kv_cache_bytes": 1 << 22}
PROMPTS = random_prompts(5, 40)
DOWN = "model.layers.0.mlp.down_proj.weight"


def quantise(weight, block):
    """The codes, the scales, and the values that they stand for."""
    (rows, columns), (height, width) = weight.shape[-2:], block or weight.shape[-2:]
    blocks = (
        functional.pad(weight, (0, -columns % width, 0, -rows % height))
        .unflatten(-1, (-1, width))
        .unflatten(-3, (-1, height))
    )
    scales = blocks.abs().amax(dim=(-3, -1), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    codes, values = (x.flatten(-2).flatten(-3, -2)[..., :rows, :columns] for x in (codes, codes.float() * scales))
    return codes, scales.squeeze((-3, -1)) if block else scales.squeeze(), values


def quantised(family, block):
    """The config and the tensors of a checkpoint, and the model that they stand for."""
    state = (model := tiny_model(family)).state_dict()
    for name in [name for name in state if "_proj" in name and state[name].ndim > 1]:
        weight = state[name]
        state[name], state[f"{name}_scale_inv"], values = quantise(weight, block)
        weight.copy_(values)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return model.config.to_dict() | {"quantization_config": settings}, state, model


@pytest.mark.parametrize(("family", "block"), [("qwen3", [40, 64]), ("qwen3_5_moe", [32, 32]), ("mixtral", None)])
def test_it_loads_with_the_scales_in_another_shard(tmp_path, device, family, block):
    config, state, model = quantised(family, block)
    state[DOWN.replace("weight", "activation_scale")] = torch.ones(())
    places = {name: f"model-0000{int(name.endswith('_inv'))}-of-00001.safetensors" for name in state}
    for file in set(places.values()):
        save_file({name: state[name].contiguous().clone() for name in state if places[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (tmp_path / "config.json").write_text(json.dumps(config))
    with Engine(tmp_path, device=device, dtype="float32", **SMALL) as engine:
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_in_bf16_and_in_fp8_it_has_the_bits_of_a_trainer_that_widened_it(tmp_path, quantization):
    write_checkpoint(tmp_path, *quantised("llama", [32, 32])[:2])
    widen = FineGrainedFP8Config(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, quantization_config=widen)
    with Engine(tmp_path, device="cpu", dtype="bfloat16", quantization=quantization, **SMALL) as engine:
        loaded = engine.score(PROMPTS)
        engine.update_weights(model)
        assert engine.score(PROMPTS) == loaded


def test_experts_stored_one_by_one_load_under_an_adapter(tmp_path):
    config, _, model = quantised("qwen3_moe", [8, 8])
    model.save_pretrained(tmp_path / "wide")
    state = load_file(tmp_path / "wide/model.safetensors")
    for name in [name for name in state if ".experts.0." in name]:
        state[name], state[f"{name}_scale_inv"], _ = quantise(state[name], [8, 8])
    base = write_checkpoint(tmp_path / "base", config, state)
    (model := lora(lora_alpha=1, target_modules=["q_proj"])(model)).save_pretrained(tmp_path / "adapter")
    with Engine(base, device="cpu", loader_options={"path": str(tmp_path / "adapter")}, **SMALL) as engine:
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize(
    ("changes", "block", "message"),
    [
        ({DOWN: None}, [32, 32], "holds .*down_proj.weight_scale_inv, but the checkpoint has no weight for it"),
        ({f"{DOWN}_scale_inv": None}, [32, 32], "down_proj.weight has dtype torch.float8_e4m3fn"),
        ({DOWN: torch.zeros(96, 160, dtype=torch.int8)}, [32, 32], "torch.int8 .* which is not FP8"),
        ({f"{DOWN}_scale_inv": torch.full((3, 5), torch.inf)}, [32, 32], "down_proj.weight holds (nan|-?inf)"),
        ({}, [16, 32], r"_scale_inv has shape \(3, 5\), but the blocks make \(6, 5\)"),
        ({}, [32, 0], "weight_block_size must be two positive integers"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, changes, block, message):
    config, state, _ = quantised("llama", [32, 32])
    config["quantization_config"]["weight_block_size"] = block
    write_checkpoint(tmp_path, config, {name: x for name, x in (state | changes).items() if x is not None})
    with pytest.raises(LoadError, match=message):
        Engine(tmp_path, device="cpu", **SMALL)
