"""A model's transformers config, as stored or as the caller gave it."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from ..errors import ConfigError
from . import checks
from .checkpoint import Checkpoint, read_json
from .models.family import find_family

_ROPE = ("rope_theta", "rope_scaling", "rope_parameters")
_UNSCALED = {"rope_theta", "partial_rotary_factor"}


def load_config(checkpoint: Checkpoint, given: Any) -> PreTrainedConfig:
    """`given` may be a config, the place of one, a whole config as a mapping, or a mapping of overrides."""
    if isinstance(given, PreTrainedConfig):
        return given
    if isinstance(given, str) and os.path.isfile(given):
        values = read_json(Path(given))
    elif isinstance(given, Mapping) and "model_type" in given:
        values = dict(given)
    elif isinstance(given, str | Mapping | None):
        home = Checkpoint(given) if isinstance(given, str) else checkpoint
        if (stored := home.json("config.json")) is None:
            raise ConfigError(f"found no config.json for {home.name!r}")
        values = _overridden(stored, dict(given)) if isinstance(given, Mapping) else stored
    else:
        raise ConfigError(f"config must be a transformers config, a path or a mapping, not a {type(given).__name__}")
    return _build(values)


def _build(values: dict[str, Any]) -> PreTrainedConfig:
    if "model_type" not in values:
        raise ConfigError("the model's config has no model_type")
    find_family(str(values["model_type"]))  # its package may register the config's class
    try:
        config = AutoConfig.for_model(**copy.deepcopy(values))
    except Exception as error:
        raise ConfigError(f"cannot use the model's config: {error!s:.300}") from error
    # RoPE has an old spelling and a new one. Given both, transformers silently drops one, base included.
    used = (getattr(config, "rope_parameters", None) or {}).get("rope_theta")
    for stated in (values.get("rope_theta"), (values.get("rope_parameters") or {}).get("rope_theta")):
        if used and stated and stated != used:
            raise ConfigError(
                f"the model's config states rope_theta={stated}, but transformers would use {used}, since it also has "
                "RoPE's other spelling; move rope_scaling and rope_theta into rope_parameters"
            )
    return config


def _overridden(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    base = _build(stored)
    aliases, optional = base.attribute_map, ("torch_dtype", "head_dim", "quantization_config")
    checks.known(ConfigError, "config field", overrides, {*base.to_dict(), *stored, *aliases, *_ROPE, *optional})
    values = {aliases.get(name, name): value for name, value in (*stored.items(), *overrides.items())}
    if overrides.keys().isdisjoint(_ROPE):
        return values
    rope = _overridden_rope(dict(getattr(base, "rope_parameters", None) or {}), overrides)
    return {name: value for name, value in values.items() if name not in _ROPE} | {"rope_parameters": rope}


def _overridden_rope(rope: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A new scaling replaces the old one, and leaves the rest."""
    if "rope_theta" not in rope:
        given = overrides.get("rope_parameters")
        if not isinstance(given, Mapping) or given.keys() != rope.keys() or overrides.keys() & _ROPE[:2]:
            kinds = f"override rope_parameters with an entry for each of {', '.join(rope)}"
            raise ConfigError(f"the model has no single RoPE; {kinds}" if rope else "the model has no RoPE to override")
        return dict(given)
    for name in ("rope_scaling", "rope_parameters"):
        if name in overrides:
            if not isinstance(given := overrides[name] or {}, Mapping):
                raise ConfigError(f"{name} must be a mapping, but is {given!r}")
            if given.keys() - _UNSCALED and not given.keys() & {"rope_type", "type"}:
                raise ConfigError(f"{name} replaces the model's scaling, and so needs a rope_type")
            rope = {key: value for key, value in rope.items() if key in _UNSCALED} | dict(given)
    return rope | {"rope_theta": overrides.get("rope_theta", rope["rope_theta"])}
