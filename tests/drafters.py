"""Draft models and MTP heads for tiny checkpoints, and the head's forward pass in transformers' modules."""

import copy
import itertools

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from rollout.engine.core import batch_planner
from rollout.engine.core.draft_policy import DraftPolicy
from rollout.engine.models.family import find_family

from .models import random_model


def draft_always(assign=setattr):
    def widths(policy, *_):
        policy.rounds = getattr(policy, "rounds", -1) + 1
        most = (4, 4, 2, 4, 3, 1)[policy.rounds % 6]
        return [width for width in (*reversed(policy._widths), 1) if width <= most]

    unsplit = itertools.cycle([True, False, True])
    assign(DraftPolicy, "widths", widths)
    assign(batch_planner, "unsplit_is_faster", lambda *_: next(unsplit))


def family_that_drafts_always(config):
    """A worker calls it as it starts."""
    draft_always()
    return find_family(config.model_type)(config)


@torch.no_grad()
def save_a_likeness(model, folder, noise=0.05):
    """A draft model that is right about two times in three."""
    likeness, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in likeness.parameters():
        weight *= 1 + noise * torch.randn(weight.shape, generator=generator)
    likeness.save_pretrained(folder)
    return folder


class Head(nn.Module):
    """With the names that Qwen3.5's checkpoints give it after `mtp.`."""

    def __init__(self, model, seed=5):
        super().__init__()
        config = copy.deepcopy(model.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        body, size = random_model(config, seed).model, config.hidden_size
        self.layers, self.norm, self.fc = body.layers, body.norm, nn.Linear(2 * size, size, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = copy.deepcopy(body.norm), copy.deepcopy(body.norm)
        generator = torch.Generator().manual_seed(seed)
        for weight in (self.fc.weight, self.pre_fc_norm_embedding.weight, self.pre_fc_norm_hidden.weight):
            nn.init.normal_(weight, std=0.2, generator=generator)
        self._others = model, body

    def named(self):
        return {f"mtp.{name}": weight.detach() for name, weight in self.named_parameters()}

    def forward(self, hidden, tokens):
        model, body = self._others
        inputs = self.pre_fc_norm_embedding(model.model.embed_tokens(tokens)), self.pre_fc_norm_hidden(hidden)
        return body(inputs_embeds=self.fc(torch.cat(inputs, dim=-1)), use_cache=False).last_hidden_state

    @torch.no_grad()
    def greedy_drafts(self, ids, count, allowed):
        model, ids = self._others[0], torch.tensor([ids])
        hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
        for _ in range(count):
            hidden = torch.cat([hidden, self(hidden, ids[:, 1:])[:, -1:]], dim=1)
            ids = torch.cat(
                [ids, torch.tensor(allowed)[model.lm_head(hidden[:, -1:])[..., allowed].argmax(dim=-1)]], dim=1
            )
        return ids[0, -count:].tolist()


def save_with_a_head(model, folder):
    model.save_pretrained(folder)
    save_file(load_file(folder / "model.safetensors") | (head := Head(model)).named(), folder / "model.safetensors")
    return head
