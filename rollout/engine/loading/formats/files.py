"""Safetensors and `torch.save` files. Both are mapped, so only the pages that are used get read."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ....common.failures import BadWeightError
from ..checkpoint import MERGE_RANKS, require_content
from .entries import Entry, Readers, entries, model_state, reading
from .pickles import load_tensors

_DAMAGED = "it is cut short or damaged"
_ONE_RANK = f"it holds one rank's shards of an FSDP model; {MERGE_RANKS}"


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


def _open_safetensors(path: Path) -> Readers:
    try:
        stored = safe_open(path, framework="pt")
    except SafetensorError as error:
        raise BadWeightError(f"{_DAMAGED} ({error})") from error
    return {name: partial(stored.get_tensor, name) for name in stored.offset_keys()}


def load_pickle(path: Path) -> Any:
    """DeepSpeed's files hold its own objects and the trainer's beside the tensors, and those are passed over."""
    zipped = zipfile.is_zipfile(path)
    try:
        if zipped and path.name.endswith(("_model_states.pt", "_optim_states.pt")):
            return load_tensors(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except (pickle.UnpicklingError, EOFError, RuntimeError) as error:
        if "explicit pickle_module" in str(error):
            raise BadWeightError("TORCH_FORCE_WEIGHTS_ONLY_LOAD keeps ZeRO's files from loading; unset it") from error
        if re.search(r"DTensor|ShardedTensor|torch\.distributed\.", str(error)):
            raise BadWeightError(_ONE_RANK) from error
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise BadWeightError(
                f"it holds a {refused[1]}, which weights_only refuses; save the state dict alone, "
                "or read the file in a loader of your own if you trust it"
            ) from error
        raise BadWeightError(f"{_DAMAGED}, or torch.save did not write it") from error


def _open_pickle(path: Path) -> Readers:
    state = model_state(dict(_tensors_in(load_pickle(path), ())))
    if any(hasattr(tensor, "placements") for tensor in state.values()):
        raise BadWeightError(_ONE_RANK)
    return {name: tensor.detach for name, tensor in state.items()}


def _tensors_in(content: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    if isinstance(content, Mapping):
        for key, value in content.items():
            yield from _tensors_in(value, (*keys, str(key)))
    elif isinstance(content, torch.Tensor) and keys:
        yield keys, content
