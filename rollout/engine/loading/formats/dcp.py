"""A `torch.distributed.checkpoint` folder, through torch's own reader, one tensor at a time."""

import pickle
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ....common.failures import BadWeightError
from ..checkpoint import require_content
from .entries import Entry, entries, model_state, reading, require_inside
from .pickles import load_metadata


def read_dcp(folder: Path) -> Iterator[Entry]:
    """Drives the reader itself, since `load` involves the default process group or warns that there is none."""
    from torch.distributed import checkpoint as dcp  # slow to import

    def read(key: str) -> torch.Tensor:
        tensor = torch.empty(stored[key].size, dtype=stored[key].properties.dtype, device="cpu")
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner({key: tensor}, metadata)
        try:
            reader.read_data(planner.create_local_plan(), planner).wait()
        except pickle.UnpicklingError as error:  # torch's message advises turning `weights_only` off
            raise BadWeightError(f"what it stores for {key} is no plain tensor; copy or save it again") from error
        return tensor

    if not (index := folder / ".metadata").is_file():
        raise BadWeightError(f"{folder} has no .metadata: the save did not finish, or a copy left hidden files out")
    require_content(index)
    with reading(index):
        reader, metadata = dcp.FileSystemReader(folder), _read_metadata(index)
        reader.set_up_storage_reader(metadata, is_coordinator=True)
        stored = metadata.state_dict_metadata
        nesting = metadata.planner_data or {}
        keys = model_state({tuple(map(str, nesting.get(key, [key]))): key for key in stored})
        found = entries(folder, {name: partial(read, key) for name, key in keys.items()})
    _require_chunks(folder, metadata.storage_data, set(keys.values()))
    yield from found


def _read_metadata(path: Path) -> Any:
    """Of the tensors alone, whose chunks torch reads with `weights_only`. The other entries are pickles."""
    from torch.distributed.checkpoint import metadata as dcp

    try:
        saved, tensors, places = load_metadata(path).state, dict[str, Any](), {}
        for key, entry in saved["state_dict_metadata"].items():
            if entry.state:
                properties = dcp.TensorProperties(dtype=entry.state["properties"].state[0])
                chunks = [dcp.ChunkStorageMetadata(x.state["offsets"], x.state["sizes"]) for x in entry.state["chunks"]]
                tensors[key] = dcp.TensorStorageMetadata(properties, entry.state["size"], chunks)
        for index, place in saved["storage_data"].items():
            require_inside(place.state["relative_path"], "it")
            at = dcp.MetadataIndex(index.state["fqn"], index.state.get("offset"))
            places[at] = SimpleNamespace(**{"transform_descriptors": None} | place.state)
    except (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError) as error:
        raise BadWeightError(f"it is damaged, or torch did not write it ({error}); copy it again") from error
    return dcp.Metadata(tensors, saved.get("planner_data"), places)


def _require_chunks(folder: Path, chunks: dict[Any, Any], keys: set[str]) -> None:
    ends = sorted((chunk.offset + chunk.length, chunk.relative_path) for at, chunk in chunks.items() if at.fqn in keys)
    for name, end in {name: end for end, name in ends}.items():
        if not (path := folder / name).is_file():
            raise BadWeightError(f"{folder} has no {name}")
        require_content(path)
        if path.stat().st_size < end:
            raise BadWeightError(f"cannot read {path}: it is cut short")
