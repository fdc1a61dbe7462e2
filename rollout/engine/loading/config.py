"""A model's transformers config, as stored or as the caller gave it."""

import copy
import numbers
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ...common import validate
from ...errors import ConfigError
from ..models.family import NEEDS_REMOTE_CODE, find_family
from ..models.registry import text_config_of
from .checkpoint import UNMERGED, Checkpoint, read_json, require_shallow

_ROPE = ("rope_theta", "rope_scaling", "rope_parameters")
_TIE = "tie_word_embeddings"
_TEXT_FIELDS = (*_ROPE, "head_dim", _TIE)
"""Any text model may be given these, even if its config lacks them."""
_UNSCALED = {"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}


def load_config(checkpoint: Checkpoint, given: Any) -> PreTrainedConfig:
    """`given` may be a config, the place of one, a whole config as a mapping, or a mapping of overrides."""
    if isinstance(given, PreTrainedConfig):
        return given
    values = given_values(given)
    _check_token_ids(values, f"the config {given!r}" if isinstance(given, str) else "the config option")
    if not isinstance(given, str) and values.keys() == {"model_type"}:
        values = (checkpoint.json("config.json") or {}) | values
    elif not (isinstance(given, str) or "model_type" in values):
        stored = _stored(checkpoint)
        _check_token_ids(stored, f"config.json of {checkpoint.name!r}")
        values = _overridden(_build(stored), stored, values) if values else stored
    return _build(values)


def tie_settings(config: PreTrainedConfig) -> set[bool]:
    """Whether the head is the embedding. A multimodal wrapper and its text config may each say, and disagree."""
    return {bool(getattr(part, _TIE)) for part in (config, text_config_of(config)) if hasattr(part, _TIE)}


def with_one_tie_setting(config: PreTrainedConfig, lacks_head: Callable[[], bool]) -> PreTrainedConfig:
    """If a wrapper and its text config disagree, the checkpoint decides, as in transformers.

    Real ones do: Mistral Small 3.1 has a head of its own, and leaves the field to its wrapper's default, which ties.
    """
    if not (text_config_of(config) and (settings := tie_settings(config))):
        return config
    config = copy.copy(config)
    config.text_config = copy.copy(config.text_config)
    tied = settings.pop() if len(settings) == 1 else lacks_head()
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = tied
    return config


def given_values(given: Any) -> dict[str, Any]:
    """The fields that the `config` option states, unless it is a config object."""
    if isinstance(given, str):
        return read_json(Path(given)) if os.path.isfile(given) else _stored(Checkpoint(given))
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"config must be a transformers config, a path or a mapping, not a {type(given).__name__}")
    require_shallow(values := dict(given or {}), "the config option")
    return values


def text_parts(values: Mapping[str, Any]) -> list[Any]:
    """A config's fields, and those of the text model inside it."""
    inner = (values.get(name) for name in ("text_config", "decoder", "generator"))
    return [values, *(part for part in inner if isinstance(part, Mapping | PreTrainedConfig))]


def token_ids(value: Any, name: str, source: str) -> list[int]:
    """A field that holds no id, one or several."""
    ids = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    if not all(isinstance(token, numbers.Integral) and not isinstance(token, bool) for token in ids):
        raise ConfigError(
            f"{name} in {source} must be an integer or a list of integers, but is {value!r:.80}; "
            "write the token's id there as a plain number, without quotes"
        )
    return list(map(int, ids))


def _check_token_ids(values: Mapping[str, Any], source: str) -> None:
    for part in text_parts(values):
        for name in ("bos_token_id", "eos_token_id", "pad_token_id") if isinstance(part, Mapping) else ():
            token_ids(part.get(name), name, source)


def _stored(home: Checkpoint) -> dict[str, Any]:
    if (stored := home.json("config.json")) is None:
        cause = f": {shard} {UNMERGED}" if (shard := home.verl_shard()) else ""
        raise ConfigError(f"found no config.json for {home.name!r}{cause}")
    return stored


def _require_known_type(values: dict[str, Any]) -> None:
    kind = str(values.get("model_type"))
    find_family(kind)  # its package may register the config's class
    if kind in CONFIG_MAPPING:
        return
    if values.get("auto_map"):
        classes = values.get("architectures")
        twin = next((name for name, each in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if [each] == classes), None)
        hint = f". If transformers' own class computes the same, pass config={{'model_type': {twin!r}}}"
        raise ConfigError(f"model_type {kind!r} is not supported: {NEEDS_REMOTE_CODE}{hint if twin else ''}")
    if "model_type" not in values:
        raise ConfigError("the model's config has no model_type")
    raise ConfigError(
        f"transformers {transformers.__version__} does not know model_type {kind!r:.80}; "
        "check its spelling, or upgrade transformers"
    )


def _build(values: dict[str, Any]) -> PreTrainedConfig:
    _require_known_type(values)
    try:
        config = AutoConfig.for_model(**copy.deepcopy(PreTrainedConfig._decode_special_floats(values)))
    except Exception as error:
        raise ConfigError(
            f"cannot use the model's config: {error!s:.300}; correct config.json, or the config option"
        ) from error
    _require_one_rope(config, values)
    if (text := text_config_of(config)) and isinstance(values.get("text_config"), Mapping):
        _require_one_rope(text, values["text_config"])
    return config


def _require_one_rope(config: PreTrainedConfig, values: Mapping[str, Any]) -> None:
    """RoPE has an old spelling and a new one. Given both, transformers silently drops one, base included."""
    used = (getattr(config, "rope_parameters", None) or {}).get("rope_theta")
    for stated in (values.get("rope_theta"), (values.get("rope_parameters") or {}).get("rope_theta")):
        if used and stated and stated != used:
            raise ConfigError(
                f"the model's config states rope_theta={stated}, but transformers would use {used}, since it also has "
                "RoPE's other spelling; move rope_scaling and rope_theta into rope_parameters"
            )


def _fields(base: PreTrainedConfig, stored: Mapping[str, Any]) -> set[str]:
    return {*base.to_dict(), *stored, *base.attribute_map, "torch_dtype", "quantization_config"}


def _overridden(base: PreTrainedConfig, stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """`base` is the config that `stored` makes. In a wrapper, a field changes in each config that has it."""
    if not (text := text_config_of(base)):
        return _overridden_text(base, stored, overrides)
    nested = overrides.get("text_config", {})
    if not isinstance(nested := nested.to_dict() if isinstance(nested, PreTrainedConfig) else nested, Mapping):
        raise ConfigError(f"text_config must be a mapping, but is {nested!r:.80}")
    stored_text = stored.get("text_config") or text.to_dict()  # old configs have its fields at the top
    outer, inner = _fields(base, stored), {*_fields(text, stored_text), *_TEXT_FIELDS}
    validate.known(ConfigError, "config field", overrides, outer | inner)
    for_text = {name: value for name, value in overrides.items() if name in inner} | dict(nested)
    for_wrapper = {name: value for name, value in overrides.items() if name in outer}
    if _TIE in for_text:
        for_wrapper[_TIE] = for_text[_TIE]
    return stored | for_wrapper | {"text_config": _overridden_text(text, stored_text, for_text)}


def _overridden_text(base: PreTrainedConfig, stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    validate.known(ConfigError, "config field", overrides, {*_fields(base, stored), *_TEXT_FIELDS})
    values = {base.attribute_map.get(name, name): value for name, value in (*stored.items(), *overrides.items())}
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
