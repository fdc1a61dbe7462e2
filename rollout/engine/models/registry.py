"""Picks the class that runs a model, and the part of a multimodal model that it runs."""

import importlib
from typing import Any, NamedTuple

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ...common import validate
from ...common.environment import restoring_environment
from ...distributed.tensor_parallel import TPGroup
from ...errors import ConfigError
from ...weights import quantisation
from .base import Model
from .decoder import Decoder
from .family import Describe, Family, family_names, find_family


class TextSide(NamedTuple):
    """What the engine runs of a model."""

    config: Any
    """The text model's config, or the wrapper's if the text model cannot do without it."""
    ignored: tuple[str, ...]
    """Patterns for the names of the other weights."""
    read_as: tuple[tuple[int, int], ...] = ()
    """Pairs of a token and the one that the wrapper embeds in its place."""

    @property
    def needs_wrapper(self) -> bool:
        return text_config_of(self.config) is not None


def text_config_of(config: Any) -> Any:
    """Gives None unless `config` is that of a multimodal wrapper around a decoder."""
    return None if config.is_encoder_decoder else getattr(config, "text_config", None)


def text_side(config: Any, asked: str | Describe) -> TextSide:
    text = text_config_of(config)
    for part in filter(None, (config, text)):
        quantisation.refuse_in_config(part)
    mtp_layers = _mtp_layers(text or config)
    if text is None or (asked == "auto" and find_family(config.model_type)):
        return TextSide(config, mtp_layers)
    # If transformers itself runs the text model in the wrapper's place, there is no need to import and try them.
    causal_model = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if causal_model and causal_model == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(text.model_type):
        return TextSide(text, mtp_layers)
    is_native = callable(asked) or (asked == "auto" and find_family(text.model_type) is not None)
    towers, needs_wrapper, read_as = _import_backend("multimodal").examine(config, is_native)
    return TextSide(config if needs_wrapper and not callable(asked) else text, (*mtp_layers, *towers), read_as)


def _mtp_layers(config: Any) -> tuple[str, ...]:
    """DeepSeek's and GLM's checkpoints hold their MTP heads as further layers."""
    if not isinstance(count := getattr(config, "num_nextn_predict_layers", None), int):
        return ()
    return tuple(rf"^model\.layers\.{config.num_hidden_layers + i}\." for i in range(count))


def resolve_family(asked: str | Describe) -> str | Describe:
    """Import what the `family` option names. That comes before the config is read, whose class it may register."""
    if not isinstance(asked, str) or asked in ("auto", "transformers"):
        return asked
    if ":" not in asked:
        names = family_names()
        if asked not in names and f"{asked}_text" in names:  # the `model_type` of a wrapper, such as Qwen3.5's
            asked += "_text"
        validate.known(ConfigError, "family", [asked], ["auto", "transformers", *names])
    return find_family(asked) or asked


def choose_model(
    config: Any, asked: str | Describe, dtype: torch.dtype, device: torch.device, tp_group: TPGroup, fp8: bool = False
) -> Model:
    """`config` is that of a `TextSide`."""
    describe = find_family(config.model_type) if asked == "auto" else asked
    if describe is None or isinstance(describe, str):
        if fp8:
            raise ConfigError(
                f"quantization='fp8' needs a native family, but this {config.model_type!r} model runs through "
                "transformers' modules; kv_cache_dtype='fp8' works with those too"
            )
        return _import_backend("model").TransformersModel(config, dtype, device, tp_group)
    label = getattr(describe, "__qualname__", repr(describe)).lstrip("_")
    try:
        if not isinstance(family := describe(config), Family):
            raise TypeError(f"it gave a {type(family).__name__}, not a Family")
        return Decoder(config, family, device, tp_group, fp8)
    except ConfigError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ConfigError(f"family {label!r} cannot describe this {config.model_type!r} model: {cause}") from error


def _import_backend(module: str) -> Any:
    """transformers' modelling code takes seconds to import, and makes torch put a default into the environment."""
    with restoring_environment(["TORCHINDUCTOR_CACHE_DIR"]):
        return importlib.import_module(f".transformers_backend.{module}", __package__)
