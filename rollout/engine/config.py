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


def load_config(checkpoint: Checkpoint, given: Any) -> PreTrainedConfig:
    """`given` may be a config, the place of one, a whole config as a mapping, or a mapping of overrides."""
    if isinstance(given, PreTrainedConfig):
        return given
    if isinstance(given, str) and os.path.isfile(given):
        values = read_json(Path(given))
    elif isinstance(given, Mapping) and "model_type" in given:
        values = copy.deepcopy(dict(given))
    elif isinstance(given, str | Mapping | None):
        home = Checkpoint(given) if isinstance(given, str) else checkpoint
        if (stored := home.json("config.json")) is None:
            raise ConfigError(f"found no config.json for {home.name!r}")
        values = _overridden(stored, copy.deepcopy(dict(given))) if isinstance(given, Mapping) else stored
    else:
        raise ConfigError(f"config must be a transformers config, a path or a mapping, not a {type(given).__name__}")
    return _build(values)


def _build(values: dict[str, Any]) -> PreTrainedConfig:
    if "model_type" not in values:
        raise ConfigError("the model's config has no model_type")
    find_family(str(values["model_type"]))  # its package may register the config's class
    try:
        return AutoConfig.for_model(**values)
    except Exception as error:
        raise ConfigError(f"cannot use the model's config: {error!s:.300}") from error


def _overridden(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """RoPE has an old spelling and a new one. Given both, transformers would silently drop one, base included."""
    base = _build(copy.deepcopy(stored))
    old_names = ("rope_theta", "rope_scaling", "torch_dtype", "head_dim", "quantization_config")
    checks.known(ConfigError, "config field", overrides, [*base.to_dict(), *old_names])
    values = {name: value for name, value in (stored | overrides).items() if not name.startswith("rope_")}
    rope = dict(getattr(base, "rope_parameters", None) or {})
    for name in ("rope_scaling", "rope_parameters"):
        if name in overrides:
            if not isinstance(overrides[name], Mapping | None):
                raise ConfigError(f"{name} must be a mapping, but is {overrides[name]!r}")
            rope = {"rope_theta": rope.get("rope_theta"), **(overrides[name] or {})}
    if "rope_theta" in overrides:
        rope["rope_theta"] = overrides["rope_theta"]
    return values | {"rope_parameters": rope}
