"""A model's files, from a folder or from the hub."""

import json
import logging
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError, OfflineModeIsEnabled

from ...errors import ConfigError

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
VERL_SHARD = re.compile(r"model_world_size_(?!1_)\d+_rank_\d+\.pt")
MERGE_RANKS = (
    "merge the ranks' files first, for verl with "
    "`python -m verl.model_merger merge --backend fsdp --local_dir FOLDER --target_dir MERGED`, and load the result"
)
UNMERGED = f"is one of verl's per-rank FSDP files; {MERGE_RANKS}"
MAX_NESTING = 64
"""Far beyond any real file, and far below the depth at which copying or pickling a config overflows the stack."""
_TOO_DEEP = f"is nested too deep, beyond {MAX_NESTING} levels; correct it, or download it again"


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = os.path.expanduser(name), revision
        self.is_folder = os.path.isdir(self.name)

    @cached_property
    def names(self) -> list[str]:
        """What lies at its top level. With the hub out of reach, that is what the cache has of it."""
        if self.is_folder:
            return sorted(os.listdir(self.name))
        try:
            return sorted(name for name in list_repo_files(self.name, revision=self.revision) if "/" not in name)
        except OfflineModeIsEnabled:
            pass
        except Exception as error:  # its type depends on the HTTP client
            logger.warning("the hub did not list %s, so only its cached files are used: %s", self.name, error)
        try:
            cached = snapshot_download(self.name, revision=self.revision, ignore_patterns="*", local_files_only=True)
        except LocalEntryNotFoundError as error:
            raise ConfigError(f"model {self.name!r} is not in the cache, and the hub is out of reach") from error
        return sorted(os.listdir(cached))

    @cached_property
    def base(self) -> "Checkpoint | None":
        """The model that this one adapts, if it is a PEFT adapter."""
        if not (set(ADAPTER_FILES) & set(self.names) and (path := self.file(ADAPTER_CONFIG))):
            return None
        settings = read_json(path)
        try:
            if not (name := settings.get("base_model_name_or_path")):
                raise ConfigError("base_model_name_or_path is not set")
            base = Checkpoint(name, settings.get("revision"))
            base.file("config.json")
        except ConfigError as error:
            raise ConfigError(
                f"cannot find the base model of {path}: {error}; "
                f"give the base as the model, with loader_options={{'path': {self.name!r}}}"
            ) from error
        return base

    @cached_property
    def fallback_repo(self) -> "Checkpoint | None":
        """The base, for the files that an adapter lacks. A merged model with a stray adapter does not need it."""
        try:
            return self.base
        except ConfigError:
            if self.file("config.json"):
                return None
            raise

    def file(self, name: str) -> Path | None:
        """Where a file of the model is, after downloading it if need be; None if the model has no such file."""
        if self.is_folder:
            path = Path(self.name, name)
            if path.is_symlink() and not path.exists():
                raise ConfigError(f"{path} is a link to a file that is gone; download it again, or copy with `cp -L`")
            return path if path.is_file() else None
        if self.name.startswith(("/", ".", "~")) or self.name.count("/") > 1 or os.path.exists(self.name):
            raise ConfigError(f"model {self.name!r} is not a folder")
        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except EntryNotFoundError as error:  # also if the hub is out of reach, and the cache lacks the file
            if name in self.names:
                raise ConfigError(f"cannot download {name} of {self.name!r}: {error}") from error
            return None
        except Exception as error:
            raise ConfigError(f"model {self.name!r} is no folder, and the hub did not give it: {error}") from error

    def json(self, name: str) -> dict[str, Any] | None:
        """An adapter that lacks the file takes its base model's."""
        path = self.file(name) or (self.fallback_repo.file(name) if self.fallback_repo else None)
        return read_json(path) if path else None

    def verl_shard(self) -> Path | None:
        """One of verl's per-rank files, if this is their folder, the one above it, or the one with their config."""
        folder = Path(self.name)
        places = [folder, folder / "actor", *([folder.parent] if folder.name == "huggingface" else [])]
        files = (path for place in places for path in sorted(place.glob("model_world_size_*")))
        return next((path for path in files if VERL_SHARD.fullmatch(path.name)), None)


def require_content(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ConfigError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def encoding_of(path: Path) -> str:
    return json.detect_encoding(path.read_bytes())


def read_json(path: Path) -> dict[str, Any]:
    require_content(path)
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a BOM or UTF-16 is recognised
    except RecursionError:
        raise ConfigError(f"{path} {_TOO_DEEP}") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}; correct it, or download it again") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object; correct it, or download it again")
    require_shallow(content, path)
    return content


def require_shallow(content: Any, source: Path | str) -> None:
    level = [content]
    for _ in range(MAX_NESTING):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        if not (level := list({id(x): x for x in children if isinstance(x, dict | list | tuple)}.values())):
            return
    raise ConfigError(f"{source} {_TOO_DEEP}")
