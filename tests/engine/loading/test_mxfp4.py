"""gpt-oss's checkpoints, whose experts are in MXFP4."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rollout import ConfigError, Engine, LoadError, WeightSyncError
from rollout.engine.loading.formats.entries import Entry
from rollout.engine.loading.formats.mxfp4 import widened

from ...models import assert_matches_oracle, fixed, random_model, random_prompts
from ...multimodal import TEXT, WINDOWS, write_checkpoint
from ...trainers.adapters import lora

SMALL = {"max_num_seqs": 4, "kv_cache_bytes": 1 << 21}
QUANTISED = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}}
DOWN = "model.layers.0.mlp.experts.down_proj"
PROMPTS = random_prompts(5, 40)


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture(scope="module")
def packed():
    """The config and the tensors of a checkpoint, and the model that they stand for."""
    config = AutoConfig.for_model("gpt_oss", **TEXT | WINDOWS, num_local_experts=3, num_experts_per_tok=2)
    model = random_model(config, 0, attn_implementation="eager")
    state = model.state_dict()
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = (weight := state.pop(name)).shape
        blocks = state[f"{name}_blocks"] = random_bytes(0, 256, experts, outputs, inputs // 32, 16)
        scales = state[f"{name}_scales"] = random_bytes(120, 124, experts, outputs, inputs // 32)
        weight.copy_(convert_moe_packed_tensors(blocks, scales))
    return config.to_dict() | QUANTISED | {"dtype": None}, state, model


def test_every_code_and_scale_gives_transformers_value_one_expert_at_a_time(tmp_path, device):
    blocks = torch.arange(256, dtype=torch.uint8).view(8, 2, 16).repeat(250, 1, 1).view(5, -1, 2, 16)
    scales = torch.arange(2, 252, dtype=torch.uint8).repeat_interleave(16).view(5, -1, 2)
    stored = [Entry(tmp_path, f"{DOWN}_scales", scales.clone), Entry(tmp_path, f"{DOWN}_blocks", blocks.clone)]
    experts = list(widened(stored, torch.device(device)))
    assert [(entry.name, entry.offsets) for entry in experts] == [(DOWN, (i, 0, 0)) for i in range(5)]
    ours = torch.cat([entry.tensor() for entry in experts]).cpu()
    torch.testing.assert_close(ours, convert_moe_packed_tensors(blocks, scales), rtol=0, atol=0)


def test_it_loads_with_blocks_and_scales_in_different_shards(packed, tmp_path, device):
    config, state, model = packed
    places = {name: f"model-0000{int(name.endswith('_blocks'))}-of-00001.safetensors" for name in state}
    for file in set(places.values()):
        save_file({name: state[name] for name in state if places[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (tmp_path / "config.json").write_text(json.dumps(config))
    with Engine(tmp_path, device=device, dtype="float32", **SMALL) as engine:
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))
    with Engine(tmp_path, device=device, **SMALL) as engine:
        assert engine._connection().model.manifest.dtype == (torch.bfloat16 if device == "cuda" else torch.float32)


def test_a_trainer_that_widened_the_same_checkpoint_updates_it_and_its_adapter_loads(packed, tmp_path):
    base = write_checkpoint(tmp_path / "base", *packed[:2])
    widen = {"quantization_config": Mxfp4Config(dequantize=True), "attn_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, **widen).float()
    model = lora(lora_alpha=1, target_modules=["q_proj"], target_parameters=["experts.down_proj"])(model).eval()
    model.save_pretrained(tmp_path / "adapter")
    with Engine(tmp_path / "adapter", device="cpu", **SMALL) as engine:
        outputs = engine.generate(PROMPTS, fixed(4))
        engine.update_weights(model)
        assert_matches_oracle(model, outputs + engine.generate(PROMPTS, fixed(4)))
        with pytest.raises(WeightSyncError, match=r"_blocks', which is in MXFP4; .*dequantize=True"):
            engine.update_weights(packed[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: None, f"holds {DOWN}_blocks, but the checkpoint has no {DOWN}_scales"),
        (lambda scales: scales[:, 1:], f"blocks and scales of {DOWN} are .* not MXFP4"),
        (lambda scales: torch.full_like(scales, 255), f"{DOWN} holds nan"),
    ],
)
def test_scales_that_are_missing_or_wrong_are_named(packed, tmp_path, change, message):
    config, state = packed[0], dict(packed[1])
    if (scales := change(state.pop(f"{DOWN}_scales"))) is not None:
        state[f"{DOWN}_scales"] = scales
    with pytest.raises(LoadError, match=message):
        Engine(write_checkpoint(tmp_path, config, state), device="cpu", **SMALL)


def test_other_quantisation_is_still_refused(packed, folder):
    for config in (packed[0] | {"quantization_config": {"quant_method": "awq"}}, QUANTISED):
        with pytest.raises(ConfigError, match="quantised weights are not supported; use a release .* in bf16"):
            Engine(folder, device="cpu", config=config)
