"""Finds out what a multimodal wrapper has beside its text model, and whether it changes what that computes on text."""

import re
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING

from .meta_model import MetaModel
from .probe import Shortcuts, StandIn, made_up
from .refusals import UnsupportedError


def examine(config: Any, is_native: bool) -> tuple[tuple[str, ...], bool]:
    """Patterns for the names of the towers' weights, and whether the wrapper must run in the text model's place."""
    if type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return (), False
    stands_alone = type(config.text_config) in MODEL_FOR_CAUSAL_LM_MAPPING
    towers: tuple[str, ...] = ()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            wrapper = MetaModel(config, torch.float32, experts="eager")
            towers = tuple(rf"^(model\.)?{re.escape(path.removeprefix('model.'))}(\.|$)" for path in wrapper.towers)
            if stands_alone:
                return towers, not _agree(wrapper, MetaModel(config.text_config, torch.float32, experts="eager"))
        except Exception:  # a tower needs a package, the wrapper needs an image, or the text model will be refused
            pass
    return towers, not (stands_alone or is_native)


def _agree(wrapper: MetaModel, text: MetaModel) -> bool:
    """Both run the same ops on the same made-up weights, so even a cap that small logits hardly feel shows."""
    if wrapper.weights.keys() != text.weights.keys():
        return False
    expected, masks = _trial(text)
    try:
        logits, wrappers_masks = _trial(wrapper)
    except UnsupportedError:
        return False
    return masks == wrappers_masks and logits.shape == expected.shape and torch.allclose(logits, expected, 1e-6, 1e-6)


def _trial(model: MetaModel) -> tuple[torch.Tensor, list[Any]]:
    with torch.device("cpu") as cpu:
        model.fill(made_up(model.weights), cpu)
        tokens, attention = torch.arange(3, 10) % model.config.vocab_size, StandIn(model.fix_rope())
        with Shortcuts():
            return model.stock_logits(tokens, attention), attention.calls
