"""Finds the language model, and its modules, inside a trainer's wrappers."""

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
    head = causal_lm.get_output_embeddings()
    path, _, name = next(name for name, module in causal_lm.named_modules() if module is head).rpartition(".")
    return causal_lm.get_submodule(path), name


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
