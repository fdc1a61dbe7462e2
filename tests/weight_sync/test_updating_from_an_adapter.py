"""`LoraSource`, against PEFT's own forward pass."""

import peft
import pytest
import torch

from rollout import Engine, LoraSource, WeightSyncError
from rollout.engine.loading.formats.auto import stored_weights

from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model
from ..trainers.adapters import lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROMPTS = random_prompts(9, 4)


def adapted(family="qwen2", **settings):
    """A PEFT model whose saved modules differ from the base's too, its adapter's tensors, and its config."""
    model = lora(**settings)(tiny_model(family)).eval()
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data *= 1.5
    return model, peft.get_peft_model_state_dict(model), model.peft_config["default"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj"]}),
    ],
    ids=str,
)
def test_the_engine_computes_what_peft_does(checkpoint, device, family, settings):
    (base, folder), (model, tensors, config) = checkpoint(family), adapted(family, **settings)
    with Engine(folder, device=device, loader="empty", dtype="float32", max_model_len=32) as engine:
        for weights in (base.state_dict(), stored_weights(str(folder))):
            engine.update_weights(LoraSource(weights, tensors, config, device=device))
            assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


def test_the_base_may_have_peft_s_names(engine):
    model, tensors, config = adapted()
    base = {name: tensor for name, tensor in model.state_dict().items() if ".lora_" not in name}
    engine.update_weights(LoraSource(base, tensors, config.to_dict()))
    assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


def test_earlier_adapters_leave_no_rounding_behind(model, folder, device):
    _, tensors, config = adapted(target_modules="all-linear")
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with Engine(folder, device=device, dtype="bfloat16", max_model_len=32) as engine:
        before = engine.score(PROMPTS)
        for scale in (1, 3, 7, 0):
            engine.update_weights(LoraSource(base, {name: scale * each for name, each in tensors.items()}, config))
            assert (engine.score(PROMPTS) == before) == (scale == 0)
    assert all(torch.equal(base[name], tensor) for name, tensor in model.state_dict().items())


def test_a_bad_adapter_is_refused_before_any_weight_is_written(engine, model):
    _, tensors, config = adapted()
    first, settings = next(iter(tensors)), config.to_dict()
    for bad_tensors, bad_settings, message in [
        (None, settings, "a mapping that holds its tensors"),
        ({}, settings, "is empty; PEFT 0.21"),
        (tensors | {first: None}, settings, "is a NoneType"),
        (tensors | {first: tensors[first] / 0}, settings, "lora_A.weight holds .*not finite"),
        (dict(list(tensors.items())[1:]), settings, "only one of its two LoRA factors"),
        (tensors, settings | {"use_dora": True}, "uses use_dora"),
        (tensors, {"peft_type": "LORA"}, "has no lora_alpha"),
        (tensors, None, "must be a LoraConfig or a mapping"),
        (adapted(target_modules=["lm_head"])[1], settings, "ties them; use PEFT's ensure_weight_tying"),
    ]:
        with pytest.raises(WeightSyncError, match=message):
            engine.update_weights(LoraSource(model.state_dict(), bad_tensors, bad_settings))
    assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))
