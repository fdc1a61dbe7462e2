"""Finds out what a multimodal wrapper has beside its text model, and whether it changes what that computes on text."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING

from ..placeholders import placeholder_ids
from .meta_model import MetaModel
from .probe import Shortcuts, StandIn, made_up
from .refusals import UnsupportedError


class Findings(NamedTuple):
    towers: tuple[str, ...] = ()
    """Patterns for the names of their weights."""
    needs_wrapper: bool = False
    """Whether it must run in the text model's place."""
    read_as: tuple[tuple[int, int], ...] = ()
    """The placeholder tokens that it replaces by others even if there is no image, as Gemma 4's does."""


def examine(config: Any, is_native: bool) -> Findings:
    if type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return Findings()
    stands_alone = type(config.text_config) in MODEL_FOR_CAUSAL_LM_MAPPING
    towers: tuple[str, ...] = ()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            wrapper = MetaModel(config, torch.float32, experts="eager")
            towers = tuple(rf"^(model\.)?{re.escape(path.removeprefix('model.'))}(\.|$)" for path in wrapper.towers)
            if stands_alone:
                differs = not _agree(wrapper, MetaModel(config.text_config, torch.float32, experts="eager"))
                return Findings(towers, differs, _replaced(wrapper, placeholder_ids(config)))
        except Exception:  # a tower needs a package, the wrapper needs an image, or the text model will be refused
            pass
    return Findings(towers, not (stands_alone or is_native))


def _replaced(wrapper: MetaModel, ids: list[int]) -> tuple[tuple[int, int], ...]:
    embedded: list[int] = []
    embedding = wrapper.module.get_input_embeddings()
    hook = embedding.register_forward_pre_hook(lambda _, args: embedded.extend(args[0].flatten().tolist()))
    with hook, suppress(Exception):  # it may miss the image, once it has embedded the text
        _trial(wrapper, ids)
    return tuple((given, read) for given, read in zip(ids, embedded, strict=False) if given != read)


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


def _trial(model: MetaModel, ids: Iterable[int] = range(3, 10)) -> tuple[torch.Tensor, list[Any]]:
    with torch.device("cpu") as cpu:
        model.fill(made_up(model.weights), cpu)
        tokens, attention = torch.tensor(list(ids)) % model.config.vocab_size, StandIn(model.fix_rope())
        with Shortcuts():
            return model.stock_logits(tokens, attention), attention.calls
