"""The ids that end a sample."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from .checkpoint import Checkpoint
from .config import given_values, text_parts, token_ids

_FIELD = "eos_token_id"


def eos_token_ids(checkpoint: Checkpoint, given: Any, tokenizer: Any, vocab_size: int) -> frozenset[int]:
    """Those of the generation config, the tokenizer and the `config` option, which is `given`.

    `config.json` counts only if the generation config names none, and the option does not set the field.
    """
    ids = _stored(checkpoint, "generation_config.json")
    stated = _of_an_object(given, checkpoint) if isinstance(given, PreTrainedConfig) else _stated(given_values(given))
    if not (ids or stated):
        ids = _stored(checkpoint, "config.json")
    for value in (*stated, getattr(tokenizer, _FIELD, None)):
        ids += token_ids(value, _FIELD, "the config option")
    return frozenset(token for token in ids if 0 <= token < vocab_size)


def _stored(checkpoint: Checkpoint, name: str) -> list[int]:
    values = _stated(checkpoint.json(name) or {})
    return [token for value in values for token in token_ids(value, _FIELD, f"{name} of {checkpoint.name!r}")]


def _stated(values: Mapping[str, Any]) -> list[Any]:
    """The field's value in each part of a config that has it."""
    found = []
    for part in text_parts(values):
        if isinstance(part, PreTrainedConfig):
            found += _unlike_the_defaults(part)
        elif _FIELD in part:
            found.append(part[_FIELD])
    return found


def _of_an_object(config: PreTrainedConfig, model: Checkpoint) -> list[Any]:
    """It does not know which of its fields were given, but the file that it was read from may have the field."""
    source = model if config.name_or_path == model.name else Checkpoint(config.name_or_path)
    if (source is model or source.is_folder) and _stated(source.json("config.json") or {}):
        return [getattr(part, _FIELD, None) for part in (config, config.get_text_config())]
    return _unlike_the_defaults(config)


def _unlike_the_defaults(config: PreTrainedConfig) -> list[Any]:
    values = ((getattr(part, _FIELD, None), _default(type(part))) for part in (config, config.get_text_config()))
    return [value for value, default in values if value != default]


def _default(kind: type) -> Any:
    try:
        return getattr(kind(), _FIELD, None)
    except Exception:  # the class needs arguments
        return getattr(kind, _FIELD, None)
