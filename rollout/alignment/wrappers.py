"""Finds the language model inside a trainer's wrappers."""

from typing import Any

from torch import nn

from ..errors import ConfigError


def language_model(model: Any) -> Any:
    """The transformers model that has the head. Wrappers pass attributes on, so it is known by its class."""
    root = model if isinstance(model, nn.Module) else nn.Module()
    if isinstance(root, nn.DataParallel):
        raise ConfigError("nn.DataParallel copies its module for each call; use DistributedDataParallel")
    found: dict[str, Any] = {
        name: module
        for name, module in root.named_modules()
        if hasattr(type(module), "can_generate") and type(module).get_output_embeddings(module) is not None
    }
    if "" in found:
        return model
    outermost = [name for name in found if not any(name.startswith(f"{other}.") for other in found)]
    if not outermost:
        raise ConfigError(
            f"{type(model).__name__} neither is nor holds a transformers model with a language model head"
        )
    if len(outermost) > 1:
        raise ConfigError(f"{type(model).__name__} holds several language models, at {outermost}; pass one of them")
    return found[outermost[0]]
