"""Streams one rank's slices of a checkpoint to its device, with an adapter merged in if there is one."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import starmap
from pathlib import Path
from typing import Any

import torch

from ....common.failures import BadWeightError
from ....errors import ConfigError
from ....weights.manifest import Shard
from ....weights.quantisation import method_of
from ....weights.regions import WeightSlice
from ....weights.store import Weights
from ..checkpoint import ADAPTER_FILES, Checkpoint
from ..config import load_config, tie_settings
from . import fp8, mxfp4
from .adapter import SavedAdapter
from .entries import Entry, reading
from .search import find_weights, read_weights, tensor_names
from .upload import upload

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.safetensors)(?<!\.bin)(?<!\.pt)")


def read_checkpoint(model: Checkpoint, weights: Weights, context: Any) -> Iterator[tuple[str, Shard]]:
    home, name = _choose(model, context.options.get("path"))
    stored, adapter = read_widened(home, name, context.device, context.dtype), None
    if name in ADAPTER_FILES:
        adapter = SavedAdapter(home, stored, weights.manifest)
        base = model.base or model
        if (name := find_weights(base)) in ADAPTER_FILES:
            raise BadWeightError(f"the base model {base.name} is an adapter itself")
        config = load_config(base, None) if base.file("config.json") else context.config
        stored = adapter.over(read_widened(base, name, context.device, context.dtype), any(tie_settings(config)))
    pieces = _local_slices(stored, weights)
    if context.device.type == "cuda":
        pieces = upload(pieces, context.device)
    for piece, tensor in starmap(adapter.merge, pieces) if adapter else pieces:
        yield piece.name, Shard(tensor, piece.region.offsets)


def read_widened(home: Checkpoint, name: str, device: torch.device, dtype: torch.dtype) -> Iterator[Entry]:
    """Quantised weights are widened on `device`, to `dtype` unless bf16 holds them exactly."""
    config = (home.json("config.json") if home.file("config.json") else None) or {}
    given = (part.get("quantization_config") for part in (config, config.get("text_config")) if isinstance(part, dict))
    settings = next((each for each in given if method_of(each) == "fp8"), None)
    return fp8.widened(mxfp4.widened(read_weights(home, name), device), settings, device, dtype)


def stored_weights(model: str) -> Iterator[tuple[str, torch.Tensor | Shard]]:
    """All of a checkpoint, as the source of an update. The usual formats are only mapped, and not copied."""
    home = Checkpoint(model)
    for entry in read_widened(home, find_weights(home), torch.device("cpu"), torch.float32):
        with reading(entry.path):
            value = entry.value()
        yield entry.name, value


def lacks_head(model: Checkpoint, options: Mapping[str, Any]) -> bool:
    """Whether the checkpoint that would be read has no head of its own. No tensor is read."""
    with suppress(Exception):  # loading reports what is wrong with it
        home, name = _choose(model, options.get("path"))
        if name in ADAPTER_FILES:
            name = find_weights(home := model.base or model)
        return not any(each.endswith("lm_head.weight") for each in tensor_names(home, name))
    return False


def _choose(model: Checkpoint, path: str | os.PathLike | None) -> tuple[Checkpoint, str]:
    """A relative path is looked for in the model first."""
    if path is None:
        return model, find_weights(model)
    path = os.path.expanduser(path)
    for place in (Path(model.name, path), Path(path)):
        if place.is_file():
            return Checkpoint(str(place.absolute().parent)), place.name
        if place.is_dir():
            return (home := Checkpoint(str(place))), find_weights(home)
    if path in model.names:
        return model, path
    absent = f"the path {path!r} in loader_options does not exist"
    if not _HUB_NAME.fullmatch(path):
        raise BadWeightError(absent)
    try:
        (home := Checkpoint(path)).file("config.json")  # its error tells a wrong name from a hub that is out of reach
        return home, find_weights(home)
    except ConfigError as error:
        raise BadWeightError(f"{absent}, and as a hub name: {error}") from error


def _local_slices(stored: Iterable[Entry], weights: Weights) -> Iterator[tuple[WeightSlice, torch.Tensor]]:
    for entry in stored:
        if ".base_layer." in entry.name or ".lora_" in entry.name:
            raise BadWeightError(
                f"{entry.path} holds a PEFT model with its adapter unmerged ({entry.name}), but not the adapter's "
                "settings; load the folder that PEFT's save_pretrained writes"
            )
        with reading(entry.path):
            if not weights.manifest.locate(entry.name):
                continue
            found = weights.manifest.identify_at_load((entry.name, entry.value()))
        if found:
            piece, tensor = found
            for region in weights.local_regions(piece):
                yield WeightSlice(piece.name, region), tensor[region.within(piece.region)]
