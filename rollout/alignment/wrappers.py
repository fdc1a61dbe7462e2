"""Finds the language model, and its modules, inside a trainer's wrappers."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..errors import ConfigError
from ..weights.names import TORCH_WRAPPERS

_WRAPPED = (*TORCH_WRAPPERS, "base_layer", "original_module")


def inside(module: Any) -> list[Any]:
    """The module itself, or what torch or PEFT has wrapped. PEFT may hold copies of it too."""
    children = module._modules
    inner = [children[name] for name in _WRAPPED if children.get(name) is not None]
    inner += children.get("modules_to_save", {}).values()
    return [found for child in inner for found in inside(child)] if inner else [module]


def is_aligned(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return str(getattr(getattr(forward, "func", forward), "__module__", None)).startswith(f"{__package__}.")


def place_of_head(causal_lm: Any) -> tuple[nn.Module, str]:
    """The module that holds the head, and the head's name in it."""
    head, owners = causal_lm.get_output_embeddings(), causal_lm.modules()
    return next((owner, name) for owner in owners for name, child in owner._modules.items() if child is head)


def language_model(model: Any) -> Any:
    """The transformers model that has the head."""
    if isinstance(model, nn.DataParallel):
        raise ConfigError("nn.DataParallel copies its module for each call; use DistributedDataParallel")
    found = dict(_language_models(model)) if isinstance(model, nn.Module) else {}
    if not found:
        raise ConfigError(
            f"{type(model).__name__} neither is nor holds a transformers model with a language model head"
        )
    if len(found) > 1:
        paths = list(found.values())
        raise ConfigError(f"{type(model).__name__} holds several language models, at {paths}; pass one of them")
    return next(iter(found))


def _language_models(module: Any, *path: str) -> Iterator[tuple[Any, str]]:
    """The outermost ones, with their paths. Wrappers pass attributes on, so each is known by its class."""
    if hasattr(type(module), "can_generate") and type(module).get_output_embeddings(module) is not None:
        yield module, ".".join(path)
    else:
        for name, child in module.named_children():
            yield from _language_models(child, *path, name)
