"""Trainers that speak vLLM's protocol send only parameters, and some models hold weights as buffers."""

import pytest
import torch

import rollout

from ...engine.models.test_kinds_of_attention import PROMPTS, SMALL, tiny
from ...models import assert_matches_oracle, fixed
from .trainers import Refused


@pytest.mark.parametrize("options", [{}, {"stage_updates": True}, {"loader": "dummy"}, {"loader": "empty"}], ids=str)
@torch.no_grad()
def test_buffers_keep_their_values_if_those_are_real(tmp_path, serving, connect, stack, options):
    old, new = tiny("glm4_moe_lite"), tiny("glm4_moe_lite", seed=1)
    old.save_pretrained(tmp_path)
    new.load_state_dict(dict(old.named_buffers()), strict=False)
    engine = stack.enter_context(rollout.Engine(tmp_path, device="cpu", **SMALL, **options))
    trainer, parameters = connect(serving(engine)), {name: x.detach() for name, x in new.named_parameters()}
    if "loader" in options:
        with pytest.raises(Refused, match=r"400 .*missing .*e_score_correction_bias"):
            trainer.update(parameters)
        trainer.update(old.state_dict())
    trainer.update(parameters)
    assert_matches_oracle(new, engine.generate(PROMPTS, fixed(4)))
    del parameters["model.norm.weight"]
    with pytest.raises(Refused, match=r"400 .*missing model.norm.weight"):
        trainer.update(parameters)
