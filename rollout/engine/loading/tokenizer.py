"""A model's tokenizer."""

import os
from typing import Any

import transformers
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ...errors import ConfigError
from ..options import Options
from .checkpoint import Checkpoint, encoding_of, read_json
from .config import load_config
from .tokenizer_files import (
    REMEDY,
    SETTINGS,
    TEMPLATES,
    VOCABULARIES,
    check_encodings,
    check_files,
    files_in_use,
    processor_template,
)


def load_tokenizer(checkpoint: Checkpoint, options: Options) -> PreTrainedTokenizerBase | None:
    if isinstance(given := options.tokenizer, PreTrainedTokenizerBase):
        return given
    if not isinstance(given, str | None):
        raise ConfigError(f"tokenizer must be a tokenizer or the place of one, not a {type(given).__name__}")
    home = Checkpoint(given) if given else checkpoint
    # Given a config alone, transformers makes up a tokenizer with an empty vocabulary.
    if not _has_tokenizer(home) and not (home.fallback_repo and _has_tokenizer(home := home.fallback_repo)):
        if given:
            raise ConfigError(f"found no tokenizer files in {home.name!r}")
        return None
    settings = read_json(path) if (path := home.file(SETTINGS)) else {}
    config = read_json(path) if (path := home.file("config.json")) else {}
    if not (options.trust_remote_code and "auto_map" in settings):  # remote code has formats of its own
        check_files(home)
    try:
        _require_tokenizer_class(settings.get("tokenizer_class") or config.get("tokenizer_class"))
        place, extra = _past_the_config(home) if path and encoding_of(path) != "utf-8" else (home.name, {})
        tokenizer = AutoTokenizer.from_pretrained(
            place, revision=home.revision, trust_remote_code=options.trust_remote_code, **extra
        )
    except Exception as error:
        check_encodings(home)
        files = ", ".join([*files_in_use(home), *(["config.json"] if path else [])])
        raise ConfigError(
            f"cannot load the tokenizer of {home.name!r} from {files}: {type(error).__name__}: {error!s:.1000}; "
            f"if a file is at fault, {REMEDY}"
        ) from error
    tokenizer.chat_template = tokenizer.chat_template or processor_template(home)
    return tokenizer


def _require_tokenizer_class(name: object) -> None:
    """transformers would hand the folder to any class of that name, and without `trust_remote_code=False`."""
    while isinstance(name, str) and name.endswith("Fast") and not hasattr(transformers, name):
        name = name.removesuffix("Fast")
    kind = getattr(transformers, str(name), PreTrainedTokenizerBase)
    lacks_a_package = getattr(type(kind), "is_dummy", False)
    if not (lacks_a_package or (isinstance(kind, type) and issubclass(kind, PreTrainedTokenizerBase))):
        raise ValueError(f"tokenizer_class is {name!r}, which is no tokenizer")


def _past_the_config(home: Checkpoint) -> tuple[str, dict[str, Any]]:
    """Arguments that keep transformers from opening `config.json`, which it cannot read with a BOM or in UTF-16.

    It is handed the parsed config. For a vocabulary above 100,000 it still opens the file, unless that is in a
    subfolder. But it finds named templates and remote code only at the top.
    """
    if not home.is_folder or any(name == TEMPLATES or name.endswith(".py") for name in home.names):
        return home.name, {"config": load_config(home, None)}
    return "/", {"config": load_config(home, None), "subfolder": os.path.abspath(home.name)}


def _has_tokenizer(home: Checkpoint) -> bool:
    return any(map(home.file, VOCABULARIES))
