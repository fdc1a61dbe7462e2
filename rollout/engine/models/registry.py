"""Picks the class that runs a model."""

from typing import Any

import torch

from ...common import validate
from ...common.environment import restoring_environment
from ...distributed.tensor_parallel import TPGroup
from ...errors import ConfigError
from ...weights import quantisation
from .base import Model
from .decoder import Decoder
from .family import Describe, Family, family_names, find_family


def resolve_family(asked: str | Describe) -> str | Describe:
    """Import what the `family` option names. That comes before the config is read, whose class it may register."""
    if not isinstance(asked, str) or asked in ("auto", "transformers"):
        return asked
    if ":" not in asked:
        validate.known(ConfigError, "family", [asked], ["auto", "transformers", *family_names()])
    return find_family(asked) or asked


def choose_model(
    config: Any, asked: str | Describe, dtype: torch.dtype, device: torch.device, tp_group: TPGroup
) -> Model:
    quantisation.refuse_in_config(config)
    describe = find_family(config.model_type) if asked == "auto" else asked
    if describe is None or isinstance(describe, str):
        return _import_transformers_backend()(config, dtype, device, tp_group)
    label = getattr(describe, "__qualname__", repr(describe)).lstrip("_")
    try:
        if not isinstance(family := describe(config), Family):
            raise TypeError(f"it gave a {type(family).__name__}, not a Family")
        return Decoder(config, family, device, tp_group)
    except ConfigError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ConfigError(f"family {label!r} cannot describe this {config.model_type!r} model: {cause}") from error


def _import_transformers_backend() -> Any:
    """transformers' modelling code takes seconds to import, and makes torch put a default into the environment."""
    with restoring_environment(["TORCHINDUCTOR_CACHE_DIR"]):
        from .transformers_backend.model import TransformersModel
    return TransformersModel
