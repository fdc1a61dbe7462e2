"""A model's tokenizer, and the ids that end a sample."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ..errors import ConfigError
from .checkpoint import Checkpoint, require_content
from .options import Options

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def load_tokenizer(checkpoint: Checkpoint, options: Options) -> PreTrainedTokenizerBase | None:
    if isinstance(options.tokenizer, PreTrainedTokenizerBase):
        return options.tokenizer
    if not isinstance(options.tokenizer, str | None):
        raise ConfigError(
            f"tokenizer must be a tokenizer or the place of one, not a {type(options.tokenizer).__name__}"
        )
    home = Checkpoint(options.tokenizer) if options.tokenizer else checkpoint
    # Given a config alone, transformers makes up a tokenizer with an empty vocabulary.
    if not _has_tokenizer(home) and not (home.lender and _has_tokenizer(home := home.lender)):
        if options.tokenizer:
            raise ConfigError(f"found no tokenizer files in {home.name!r}")
        return None
    try:
        with _in_plain_utf8(home) as place:
            return AutoTokenizer.from_pretrained(
                place, revision=home.revision, trust_remote_code=options.trust_remote_code
            )
    except Exception as error:
        raise ConfigError(f"cannot load the tokenizer of {home.name!r}: {error}") from error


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
    if path := next(filter(None, map(home.file, _TOKENIZER_FILES)), None):
        require_content(path)
    return path is not None


def eos_token_ids(checkpoint: Checkpoint, config: PreTrainedConfig, tokenizer: Any) -> frozenset[int]:
    """Every id that the config, the generation config or the tokenizer calls EOS."""
    generation = checkpoint.json("generation_config.json") or {}
    text = config.get_text_config()
    found = (generation.get("eos_token_id"), *(getattr(x, "eos_token_id", None) for x in (config, text, tokenizer)))
    ids = (token for entry in found for token in (entry if isinstance(entry, list | tuple) else [entry]))
    return frozenset(token for token in ids if token is not None and 0 <= token < text.vocab_size)
