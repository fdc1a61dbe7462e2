"""Safetensors and `torch.save` files. Both are mapped, so only the pages that are used get read."""

import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ...weight_sync.manifest import BadWeightError
from ..checkpoint import require_content
from .entries import Entry, entries, model_state, reading

_DAMAGED = "it is cut short or damaged"


def read_files(files: Mapping[Path, list[str] | None]) -> Iterator[Entry]:
    """Of each file, the tensors that an index lists for it, or all."""
    for path in files:  # so that a bad last shard does not show only at the end of a long load
        require_intact(path)
    for path, listed in files.items():
        with reading(path):
            stored = _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
            if absent := [name for name in listed or () if name not in stored]:
                raise BadWeightError(f"it lacks {absent[0]}, which the index places there")
            found = entries(path, {name: stored[name] for name in listed or stored})
        yield from found


def require_intact(path: Path) -> None:
    require_content(path)
    with reading(path), path.open("rb") as file:
        start = file.read(4)
        if start == b"GGUF":
            raise BadWeightError("it is a GGUF file, which is not supported; use the model's safetensors")
        if path.suffix == ".safetensors":
            _open_safetensors(path)
        elif not start or (start == b"PK\x03\x04" and not zipfile.is_zipfile(file)):
            raise BadWeightError(_DAMAGED)


def _open_safetensors(path: Path) -> dict[str, Callable[[], torch.Tensor]]:
    try:
        stored = safe_open(path, framework="pt")
    except SafetensorError as error:
        raise BadWeightError(f"{_DAMAGED} ({error})") from error
    return {name: partial(stored.get_tensor, name) for name in stored.offset_keys()}


def _open_pickle(path: Path) -> dict[str, Callable[[], torch.Tensor]]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, EOFError, RuntimeError) as error:
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise BadWeightError(
                f"it holds a {refused[1]}, which weights_only refuses; save the state dict alone, "
                "or read the file in a loader of your own if you trust it"
            ) from error
        raise BadWeightError(f"{_DAMAGED}, or torch.save did not write it") from error
    return {name: tensor.detach for name, tensor in model_state(dict(_tensors_in(content, ()))).items()}


def _tensors_in(content: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    if isinstance(content, Mapping):
        for key, value in content.items():
            yield from _tensors_in(value, (*keys, str(key)))
    elif isinstance(content, torch.Tensor) and keys:
        yield keys, content
