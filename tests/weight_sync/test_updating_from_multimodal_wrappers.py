"""Multimodal wrappers that two trainer ranks hold together."""

import pytest

from rollout import Engine
from rollout.weight_sync.modules import ModuleWeights

from ..marks import slow_except
from ..models import assert_matches_oracle, fixed, random_prompts
from ..multimodal import tiny_wrapper
from ..trainers.adapters import lora
from ..trainers.wrappers import DEVICE, ddp, fsdp1, fsdp2, unchanged, zero

pytestmark = pytest.mark.any_device
EVERYWHERE = lora(target_modules=["q_proj", "patch_conv", "linear_1"])
RECIPES = {
    "ddp": ("mistral3", ddp, unchanged),
    "zero3": ("llava", zero(3), unchanged),
    "fsdp1": ("gemma3", fsdp1(), unchanged),
    "fsdp2": ("gemma3", fsdp2(), unchanged),
    "qwen3_5-zero3": ("qwen3_5", zero(3), unchanged),
    "qwen3_5_moe-fsdp2": ("qwen3_5_moe", fsdp2(), unchanged),
    "lora-zero3": ("mistral3", zero(3), EVERYWHERE),
    "lora-fsdp2": ("mistral3", fsdp2(), EVERYWHERE),
}


def update_and_sample(recipe, folder):
    """Returns the samples, the names of the weights that were gathered, and those of the engine's."""
    kind, wrap, adapt = RECIPES[recipe]
    model = wrap(adapt(tiny_wrapper(kind)).to(DEVICE))
    with Engine(folder, device=DEVICE, loader="empty", max_num_seqs=4, kv_cache_bytes=1 << 23) as engine:
        engine.update_weights(model)
        manifest = engine._connection().model.manifest
        gathered = {name for name, _ in ModuleWeights(model, manifest).stream(1 << 20)}
        return engine.generate(random_prompts(3, 40), fixed(4)), gathered, set(manifest.shapes)


@pytest.mark.parametrize("recipe", slow_except(list(RECIPES), "lora-fsdp2"))
def test_only_the_text_model_is_gathered_and_sent(on_two_ranks, tmp_path, recipe):
    kind, _, adapt = RECIPES[recipe]
    (model := tiny_wrapper(kind)).config.save_pretrained(tmp_path)
    model = adapt(model).eval()
    for outputs, gathered, needed in on_two_ranks(update_and_sample, recipe, tmp_path):
        assert_matches_oracle(model, outputs)
        assert gathered == needed
