"""A raw DeepSpeed ZeRO checkpoint. DeepSpeed's own reader would run whatever its files name."""

import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ....common.failures import BadWeightError
from ....weights.regions import slice_across
from .entries import Entry, Readers, entries, reading
from .files import load_pickle, read_files, require_intact

_STAGE_2, _STAGE_3 = "single_partition_of_fp32_groups", "fp32_flat_groups"
"""Where a rank stores its part of the fp32 master weights, as flat tensors. Stage 1 is like stage 2."""
_CONVERT = "convert it with DeepSpeed's own tools first"


def read_zero(folder: Path) -> Iterator[Entry]:
    """`folder` is the one that is named after the tag."""
    files = sorted(folder.glob("[!.]*_states.pt"), key=lambda path: list(map(int, re.findall(r"\d+", path.name))))
    if [path.name for path in files] == ["mp_rank_00_model_states.pt"]:  # below stage 3, it holds the whole model
        yield from read_files({files[0]: None})
        return
    for path in files:
        require_intact(path)
    models = [_load(path, "param_shapes") for path in files if path.name.endswith("_model_states.pt")]
    optimizers = [_load(path, "optimizer_state_dict") for path in files if path.name.endswith("_optim_states.pt")]
    ranks = [each["optimizer_state_dict"] for each in optimizers]
    with reading(folder):
        _require_every_rank(models, ranks, files)
        found = entries(folder, _readers(models, ranks))
    yield from found


def _load(path: Path, key: str) -> dict[str, Any]:
    with reading(path):
        if not (isinstance(content := load_pickle(path), dict) and isinstance(content.get(key), dict | list)):
            raise BadWeightError(f"it has no {key}, so DeepSpeed did not write it under ZeRO; copy it again")
        return content


def _require_every_rank(models: list[Any], ranks: list[Any], files: list[Path]) -> None:
    counts = ranks[0]["partition_count"] if ranks else max(len(models), 1)
    size = max(counts) if isinstance(counts, list) else counts
    spread = ranks and _STAGE_3 in ranks[0] and models and models[0].get("frozen_param_shapes")
    for kind, found, needed in (("optim", len(ranks), size), ("model", len(models), size if spread else 1)):
        if found < needed or (kind == "optim" and found > needed):
            raise BadWeightError(
                f"Expected {needed} of '*_{kind}_states.pt' but found {found} "
                f"(it has {', '.join(path.name for path in files)}); bring together the files of one save from all "
                f"nodes, or, if the model was split by tensor or pipeline parallelism, {_CONVERT}"
            )


def _readers(models: list[Any], ranks: list[Any]) -> Readers:
    model, sharded = models[0], _STAGE_3 in ranks[0]
    experts = model.get("ds_autoep_layers") or model.get("autoep_layers")
    if experts or not (sharded or _STAGE_2 in ranks[0]):
        raise BadWeightError(f"it uses expert parallelism, or is not of ZeRO stage 1, 2 or 3; {_CONVERT}")
    buffers = set(model["buffer_names"])
    readers: Readers = {name: tensor.detach for name, tensor in model["module"].items() if name in buffers}
    for name, shape in (model.get("frozen_param_shapes") or {}).items():
        fragments = [each["frozen_param_fragments"][name] for each in (models if sharded else [model])]
        readers[name] = partial(_join, fragments, shape)
    readers.update(_stage_3(model["param_shapes"], ranks) if sharded else _stage_2(model["param_shapes"], ranks))
    shared = model.get("shared_params") or {}
    return readers | {alias: readers[name] for alias, name in shared.items() if name in readers}


def _stage_2(groups: list[dict[str, Any]], ranks: list[Any]) -> Readers:
    """A group's parameters lie end to end, and each rank has one stretch of the whole."""
    readers: Readers = {}
    paddings, unit = ranks[0].get("param_alignment_paddings"), 2 * len(ranks)
    for index, shapes in enumerate(groups):
        flats, start = [rank[_STAGE_2][index] for rank in ranks], 0
        for (name, shape), gap in zip(shapes.items(), paddings[index] if paddings else [0] * len(shapes), strict=True):
            readers[name] = partial(_join, slice_across(flats, start, math.prod(shape)), shape)
            start += math.prod(shape) + gap
        _require_length(flats, start, unit)
    return readers


def _stage_3(groups: list[dict[str, Any]], ranks: list[Any]) -> Readers:
    """Each rank has an equal part of every parameter, and its parts lie end to end."""
    readers: Readers = {}
    start = 0
    for name, shape in (item for shapes in groups for item in shapes.items()):
        length = math.ceil(math.prod(shape) / len(ranks))
        parts = [part for rank in ranks for part in slice_across(rank[_STAGE_3], start, length)]
        readers[name] = partial(_join, parts, shape)
        start += length
    for rank in ranks:
        _require_length(rank[_STAGE_3], start, 1)
    return readers


def _require_length(flats: list[torch.Tensor], needed: int, unit: int) -> None:
    """Both lengths count as padded to a multiple of `unit`."""
    if math.ceil((held := sum(map(len, flats))) / unit) != math.ceil(needed / unit):
        raise BadWeightError(
            f"its optimizer files hold {held} values where its parameters need {needed}; "
            f"check that all files are of one save, or {_CONVERT}"
        )


def _join(parts: list[torch.Tensor], shape: torch.Size) -> torch.Tensor:
    return torch.cat([part.flatten() for part in parts])[: math.prod(shape)].view(shape)
