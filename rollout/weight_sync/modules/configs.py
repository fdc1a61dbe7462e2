"""Finds the config of the policy inside a trainer's module, and compares it with the engine's."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ...common.failures import BadWeightError
from ...weights.names import unwrapped
from ...weights.settings import Difference, Settings, first_difference, forward_settings, is_custom


def settings_of(root: nn.Module, path: str, parts: Collection[str]) -> Settings | None:
    """Of the policy at `path`. One that has no config may have it in one of its `parts`, or in a module around it."""
    path = unwrapped(path)
    holders = {  # of those with one path, the innermost stays
        unwrapped(f"{name}.") if name else "": module
        for name, module in root.named_modules(remove_duplicate=False)
        if _is_language_config(vars(module).get("config"))
    }
    around = sorted(filter(path.startswith, holders), key=len, reverse=True)
    for place in (path, *(f"{path}{part}." for part in sorted(parts)), *around):
        if (holder := holders.get(place)) is not None:
            settings = forward_settings(holder.config)
            return settings._replace(custom=settings.custom or any(is_custom(type(m)) for m in holder.modules()))
    return None


@contextmanager
def requiring_same_maths(trainer: Settings | None, engine: Settings | None) -> Iterator[None]:
    """Around the check of names and shapes, whose error gains the field that explains it."""
    try:
        yield
    except BadWeightError as error:
        if trainer and engine and (difference := first_difference(trainer, engine, sizes=True)):
            advice = "start the engine with config=model.config and loader='empty'"
            raise BadWeightError(f"{error}; {_describe(difference)}; {advice}") from None
        raise
    if trainer and engine and (difference := first_difference(trainer, engine)):
        raise BadWeightError(
            f"{_describe(difference)}, which changes the forward pass; "
            "start the engine with config=model.config, or load the trainer's model with the engine's config"
        )


def _describe(difference: Difference) -> str:
    return "the trainer's config has {}={!r} where the engine's has {!r}".format(*difference)


def _is_language_config(config: Any) -> bool:
    return hasattr(type(config), "get_text_config") and hasattr(config.get_text_config(decoder=True), "vocab_size")
