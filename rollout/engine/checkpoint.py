"""A model's files, config and tokenizer, from a folder or from the hub."""

import copy
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ..errors import ConfigError
from . import checks
from .options import Options

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = os.path.expanduser(name), revision

    def file(self, name: str) -> Path | None:
        """Where a file of the model is, after downloading it if need be; None if the model has no such file."""
        if os.path.isdir(self.name):
            path = Path(self.name, name)
            return path if path.is_file() else None
        if self.name.startswith(("/", ".", "~")) or self.name.count("/") > 1 or os.path.exists(self.name):
            raise ConfigError(f"model {self.name!r} is not a folder")
        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except LocalEntryNotFoundError as error:
            if try_to_load_from_cache(self.name, "config.json", revision=self.revision) is None:
                raise ConfigError(f"model {self.name!r} is not in the cache, and the hub is out of reach") from error
            if not is_offline_mode() and try_to_load_from_cache(self.name, name, revision=self.revision) is None:
                logger.warning("the hub is out of reach, so %s is taken to have no %s", self.name, name)
            return None
        except EntryNotFoundError:
            return None
        except Exception as error:
            raise ConfigError(f"model {self.name!r} is no folder, and the hub did not give it: {error}") from error

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.file(name)
        return _read_json(path) if path else None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a BOM or UTF-16 is recognised
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return content


def load_config(checkpoint: Checkpoint, given: Any) -> PreTrainedConfig:
    """`given` may be a config, the place of one, a whole config as a mapping, or a mapping of overrides."""
    if isinstance(given, PreTrainedConfig):
        return given
    if isinstance(given, str) and os.path.isfile(given):
        values = _read_json(Path(given))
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


def load_tokenizer(checkpoint: Checkpoint, options: Options) -> PreTrainedTokenizerBase | None:
    if isinstance(options.tokenizer, PreTrainedTokenizerBase):
        return options.tokenizer
    if not isinstance(options.tokenizer, str | None):
        raise ConfigError(
            f"tokenizer must be a tokenizer or the place of one, not a {type(options.tokenizer).__name__}"
        )
    home = Checkpoint(options.tokenizer) if options.tokenizer else checkpoint
    # Given a config alone, transformers makes up a tokenizer with an empty vocabulary.
    if not any(home.file(name) for name in _TOKENIZER_FILES):
        if options.tokenizer:
            raise ConfigError(f"found no tokenizer files in {home.name!r}")
        return None
    try:
        return AutoTokenizer.from_pretrained(
            home.name, revision=home.revision, trust_remote_code=options.trust_remote_code
        )
    except Exception as error:
        raise ConfigError(f"cannot load the tokenizer of {home.name!r}: {error}") from error


def eos_token_ids(checkpoint: Checkpoint, config: PreTrainedConfig, tokenizer: Any) -> frozenset[int]:
    """Every id that the config, the generation config or the tokenizer calls EOS."""
    generation = checkpoint.json("generation_config.json") or {}
    found = (config.eos_token_id, generation.get("eos_token_id"), getattr(tokenizer, "eos_token_id", None))
    ids = (token for entry in found for token in (entry if isinstance(entry, list | tuple) else [entry]))
    return frozenset(token for token in ids if token is not None and 0 <= token < config.vocab_size)
