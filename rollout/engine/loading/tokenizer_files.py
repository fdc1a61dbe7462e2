"""Checks a tokenizer's files one by one. transformers names no file when it fails, and takes some damage silently."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from ...errors import ConfigError
from .checkpoint import Checkpoint, encoding_of, read_json, require_content

VOCABULARIES = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json")
"""transformers reads the first that it finds."""
SETTINGS = "tokenizer_config.json"
REMEDY = "correct it, download it again, or pass another tokenizer with the `tokenizer` option"
_TEMPLATE, TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_SPECIAL = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def files_in_use(home: Checkpoint) -> list[str]:
    vocabulary = [name for name in VOCABULARIES if name in home.names][:1]
    merges = ["merges.txt"] if vocabulary == ["vocab.json"] else []
    others = (*merges, SETTINGS, "special_tokens_map.json", "added_tokens.json", _TEMPLATE)
    return [*vocabulary, *(name for name in others if name in home.names)]


def check_files(home: Checkpoint) -> None:
    paths = list(filter(None, map(home.file, files_in_use(home))))
    for path in (*paths, *(Path(home.name, TEMPLATES).glob("*.jinja") if home.is_folder else ())):
        require_content(path)
        _check(path, _CHECKS.get(path.name, _template))
    if paths and paths[0].name == "vocab.json":
        _require_merges(paths[0], home.file("merges.txt"))


def check_encodings(home: Checkpoint) -> None:
    """For after a failure, since transformers does not read every file of every tokenizer."""
    for path in filter(None, map(home.file, files_in_use(home))):
        if path.suffix == ".json":
            _check(path, _require_utf8)


def processor_template(home: Checkpoint) -> str | None:
    """Older multimodal checkpoints have their chat template only in this file of their processor."""
    return _check(path, _template_in_json) if (path := home.file("chat_template.json")) else None


def _check(path: Path, check: Callable[[Path], Any]) -> Any:
    try:
        return check(path)
    except ConfigError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise ConfigError(f"the tokenizer file {path} is malformed: {error!s:.300}; {REMEDY}") from error


def _require_utf8(path: Path) -> None:
    if (encoding := encoding_of(path)) != "utf-8":
        raise ValueError(f"it is in {encoding}, but must be in UTF-8 without a BOM")


def _whole_tokenizer(path: Path) -> None:
    _require_utf8(path)
    try:
        size = Tokenizer.from_file(str(path)).get_vocab_size(with_added_tokens=False)
    except Exception:
        read_json(path)  # its messages are plainer, where they apply
        raise
    if not size:
        raise ValueError("its vocabulary is empty")


def _ids(path: Path) -> None:
    if not (ids := read_json(path)) and path.name == "vocab.json":
        raise ValueError("its vocabulary is empty")
    for token, value in ids.items():
        if type(value) is not int or value < 0:
            raise ValueError(f"the id of {token!r:.40} must be an integer from 0, but is {value!r:.40}")


def _merges(path: Path) -> list[str]:
    lines = [line for line in path.read_text("utf-8").split("\n") if line and not line.startswith("#version")]
    if bad := [line for line in lines if " " not in line.strip(" ")]:
        raise ValueError(f"the line {bad[0]!r:.40} is no pair of tokens")
    return lines


def _require_merges(vocabulary: Path, merges: Path | None) -> None:
    """Without them, transformers spells out every text character by character."""
    tokens = read_json(vocabulary)
    if sum(len(token) > 1 for token in tokens) > len(tokens) / 2 and not (merges and _merges(merges)):
        raise ConfigError(f"{vocabulary} needs a merges.txt beside it, which is missing or empty; download it again")


def _is_token(value: Any) -> bool:
    return isinstance(value.get("content") if isinstance(value, dict) else value, str)


def _are_tokens(value: Any) -> bool:
    return isinstance(value, list | dict) and all(map(_is_token, value.values() if isinstance(value, dict) else value))


def _are_tokens_by_id(value: Any) -> bool:
    return isinstance(value, dict) and _are_tokens(value) and all(map(str.isdigit, value))


_FIELDS: Mapping[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(_SPECIAL, ("a token's text", _is_token)),
    **dict.fromkeys(("additional_special_tokens", "extra_special_tokens"), ("a list of tokens", _are_tokens)),
    "added_tokens_decoder": ("a mapping from ids to tokens", _are_tokens_by_id),
    "model_max_length": ("a number", lambda value: isinstance(value, int | float)),
    "tokenizer_class": ("the name of a class", lambda value: isinstance(value, str)),
    "chat_template": ("a template or a list of named ones", lambda value: isinstance(value, str | list | dict)),
}


def _settings(path: Path) -> None:
    settings = read_json(path)
    for name, (rule, fits) in _FIELDS.items():
        if (value := settings.get(name)) is not None and not fits(value):
            raise ValueError(f"{name} must be {rule}, but is {value!r:.80}")
    if (templates := settings.get("chat_template")) and not path.with_name(_TEMPLATE).exists():
        if isinstance(templates, list):
            templates = {each["name"]: each["template"] for each in templates}
        for template in templates.values() if isinstance(templates, dict) else [templates]:
            _compile(template)


def _template(path: Path) -> None:
    _compile(path.read_text("utf-8"))


def _template_in_json(path: Path) -> str:
    if not isinstance(template := read_json(path).get("chat_template"), str):
        raise ValueError("it has no chat_template")
    _compile(template)
    return template


def _compile(template: str) -> None:
    try:
        render_jinja_template([], chat_template=template)
    except TemplateError as error:
        raise ValueError(f"the chat template does not compile ({error})") from error


_CHECKS: Mapping[str, Callable[[Path], Any]] = {
    "tokenizer.json": _whole_tokenizer,
    "tokenizer.model": require_content,  # it has several formats, which transformers tries in turn
    "tekken.json": read_json,
    "vocab.json": _ids,
    "merges.txt": _merges,
    SETTINGS: _settings,
    "special_tokens_map.json": _settings,
    "added_tokens.json": _ids,
}
