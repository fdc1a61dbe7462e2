"""What trainers add to a policy, which changes what it computes: LoRA adapters and value heads."""

import peft
import torch
from torch import nn


def lora_config(**settings):
    """Both factors start random, so that an adapter that is left out shows."""
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}
    return peft.LoraConfig(**defaults | settings)


def lora(**settings):
    def adapt(model):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return peft.get_peft_model(model, lora_config(**settings))

    return adapt


def two_of_three_adapters(model):
    model = lora()(model)
    model.add_adapter("second", lora_config(r=5, target_modules=["q_proj", "down_proj"], use_rslora=True))
    model.add_adapter("idle", lora_config())
    model.base_model.set_adapter(["default", "second"])
    return model


class WithValueHead(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.pretrained_model = model
        self.v_head = nn.Sequential(nn.Linear(model.config.hidden_size, 1))

    def forward(self, ids, labels=None, **others):
        output = self.pretrained_model(ids, labels=labels, output_hidden_states=True, **others)
        if labels is not None:
            output.loss = output.loss + self.v_head(output.hidden_states[-1]).square().mean()
        return output

    @property
    def device(self):
        return self.pretrained_model.device


def head_beside(model):
    model.value_head = nn.Linear(model.config.hidden_size, 1)
    return model
