"""A model's tokenizer."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import transformers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ...errors import ConfigError
from ..options import Options
from .checkpoint import Checkpoint, read_json
from .tokenizer_files import REMEDY, SETTINGS, VOCABULARIES, check_encodings, check_files, files_in_use


def load_tokenizer(checkpoint: Checkpoint, options: Options) -> PreTrainedTokenizerBase | None:
    if isinstance(options.tokenizer, PreTrainedTokenizerBase):
        return options.tokenizer
    if not isinstance(options.tokenizer, str | None):
        raise ConfigError(
            f"tokenizer must be a tokenizer or the place of one, not a {type(options.tokenizer).__name__}"
        )
    home = Checkpoint(options.tokenizer) if options.tokenizer else checkpoint
    # Given a config alone, transformers makes up a tokenizer with an empty vocabulary.
    if not _has_tokenizer(home) and not (home.fallback_repo and _has_tokenizer(home := home.fallback_repo)):
        if options.tokenizer:
            raise ConfigError(f"found no tokenizer files in {home.name!r}")
        return None
    settings = read_json(path) if (path := home.file(SETTINGS)) else {}
    if config_path := home.file("config.json"):
        read_json(config_path)  # transformers reads it for the tokenizer, whatever the config option says
    if not (options.trust_remote_code and "auto_map" in settings):  # remote code has formats of its own
        check_files(home)
    try:
        with _in_plain_utf8(home) as place:
            config, _ = PreTrainedConfig.get_config_dict(place, revision=home.revision)
            _require_tokenizer_class(settings.get("tokenizer_class") or config.get("tokenizer_class"))
            return AutoTokenizer.from_pretrained(
                place, revision=home.revision, trust_remote_code=options.trust_remote_code
            )
    except Exception as error:
        check_encodings(home)
        files = ", ".join([*files_in_use(home), *(["config.json"] if config_path else [])])
        raise ConfigError(
            f"cannot load the tokenizer of {home.name!r} from {files}: {type(error).__name__}: {error!s:.1000}; "
            f"if a file is at fault, {REMEDY}"
        ) from error


def _require_tokenizer_class(name: object) -> None:
    """transformers would hand the folder to any class of that name, and without `trust_remote_code=False`."""
    while isinstance(name, str) and name.endswith("Fast") and not hasattr(transformers, name):
        name = name.removesuffix("Fast")
    kind = getattr(transformers, str(name), PreTrainedTokenizerBase)
    lacks_a_package = getattr(type(kind), "is_dummy", False)
    if not (lacks_a_package or (isinstance(kind, type) and issubclass(kind, PreTrainedTokenizerBase))):
        raise ValueError(f"tokenizer_class is {name!r}, which is no tokenizer")


@contextmanager
def _in_plain_utf8(home: Checkpoint) -> Iterator[str]:
    """transformers refuses the BOM or UTF-16 of Windows editors, so it is shown a folder of links with those redone."""
    configs = filter(None, map(home.file, ("config.json", "tokenizer_config.json"))) if home.is_folder else ()
    edited = [path.name for path in configs if json.detect_encoding(path.read_bytes()) != "utf-8"]
    if not edited:
        yield home.name
        return
    with tempfile.TemporaryDirectory() as folder:
        for name in home.names:
            if name in edited:
                Path(folder, name).write_text(json.dumps(home.json(name)))
            else:
                Path(folder, name).symlink_to(Path(home.name, name).absolute())
        yield folder


def _has_tokenizer(home: Checkpoint) -> bool:
    return any(map(home.file, VOCABULARIES))
