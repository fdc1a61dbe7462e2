"""Qwen3.5 as its real checkpoints and TRL's trainers have it: inside a wrapper, with a vision tower and an MTP head."""

import functools

import pytest
import torch
from safetensors.torch import load_file

from rollout import Engine, LoadError
from rollout.engine.models.decoder import Decoder

from ...marks import slow_except
from ...models import assert_matches_oracle, fixed, random_prompts
from ...multimodal import text_model_of, tiny_wrapper, write_checkpoint
from ...processes import run_python
from ...trainers.adapters import lora

SMALL = {"max_num_seqs": 4, "kv_cache_bytes": 1 << 23}
KINDS = ["qwen3_5", "qwen3_5_moe"]
PROMPTS = random_prompts(3, 70)
MTP = {f"mtp.{name}.weight": torch.ones(8, 8) for name in ("fc", "norm", "layers.0.mlp.experts.0.up_proj")}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def make(kind):
        model, folder = tiny_wrapper(kind), tmp_path_factory.mktemp(kind)
        state = model.state_dict() | MTP
        if model.config.tie_word_embeddings:
            del state["lm_head.weight"]
        assert {"model.visual.pos_embed.weight", "model.language_model.norm.weight"} <= state.keys()
        return model, write_checkpoint(folder, model.config, state)

    return make


def assert_runs(engine, model):
    assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize("started_from", slow_except(["wrapper", "text"], "wrapper"))
@pytest.mark.parametrize("kind", KINDS)
def test_it_runs_natively_and_takes_the_wrapper_or_the_text_model(saved, kind, started_from, device):
    (old, folder), new = saved(kind), tiny_wrapper(kind, seed=1)
    config = old.config.text_config if started_from == "text" else None
    with Engine(folder, device=device, config=config, **SMALL) as engine:
        assert isinstance(engine._parts[0].core.runner._model, Decoder)
        assert_runs(engine, old)
        size = 4 * engine._connection().model.manifest.size
        sources = ((new, new), (old, text_model_of(old)), (new, new.state_dict() | MTP), (old, old.named_parameters()))
        for model, source in sources:
            assert engine.update_weights(source).num_bytes == size
            assert_runs(engine, model)


@pytest.mark.parametrize("kind", KINDS)
def test_its_family_may_be_named_by_the_wrapper_s_type(saved, kind):
    model, folder = saved(kind)
    with Engine(folder, family=kind, **SMALL) as engine:
        assert_runs(engine, model)


@pytest.mark.slow
def test_it_loads_as_save_pretrained_writes_it(saved, tmp_path):
    model = saved("qwen3_5_moe")[0]
    model.save_pretrained(tmp_path)
    assert any(".experts." in name for name in load_file(tmp_path / "model.safetensors"))
    with Engine(tmp_path, **SMALL) as engine:
        assert_runs(engine, model)


@pytest.mark.parametrize("kind", slow_except(KINDS, "qwen3_5_moe"))
def test_lora_on_all_linears_is_merged_live_and_saved(saved, tmp_path, kind, device):
    experts = ["experts.gate_up_proj", "experts.down_proj"] if "moe" in kind else None
    model = lora(lora_alpha=1, target_modules="all-linear", target_parameters=experts)(tiny_wrapper(kind)).eval()
    assert all(any(f"{part}.lora_A" in name for name in model.state_dict()) for part in ("attn.qkv", "in_proj_qkv"))
    model.save_pretrained(tmp_path)
    with Engine(saved(kind)[1], device=device, loader_options={"path": tmp_path}, **SMALL) as engine:
        assert_runs(engine, model)
    with Engine(saved(kind)[1], device=device, loader="empty", **SMALL) as engine:
        engine.update_weights(model)
        assert_runs(engine, model)


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
def test_lora_on_the_convolution_is_refused_by_name(saved, tmp_path):
    model = tiny_wrapper("qwen3_5")
    channels = model.get_decoder().layers[0].linear_attn.conv1d.groups  # PEFT takes no lower rank
    lora(r=channels, target_modules=["conv1d"])(model).save_pretrained(tmp_path)
    with pytest.raises(LoadError, match="conv1d is a convolution"):
        Engine(saved("qwen3_5")[1], loader_options={"path": tmp_path}, **SMALL)


@pytest.mark.slow
def test_starting_it_does_not_import_transformers_model(saved):
    """That would add seconds to every start."""
    start = f"rollout.Engine({str(saved('qwen3_5')[1])!r}, device='cpu', **{SMALL}).close()"
    imported = "'transformers.models.qwen3_5.modeling_qwen3_5' in sys.modules"
    assert run_python("-c", f"import sys, rollout; {start}; print({imported})") == "False\n"
