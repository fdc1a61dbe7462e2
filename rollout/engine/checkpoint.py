"""A model's files and tokenizer, from a folder or from the hub."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ..errors import ConfigError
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
        return read_json(path) if path else None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a BOM or UTF-16 is recognised
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return content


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
