"""A `torch.distributed.checkpoint` folder, through torch's own reader, one tensor at a time."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...weight_sync.manifest import BadWeightError
from ..checkpoint import require_content
from .entries import Entry, entries, model_state, reading


def read_dcp(folder: Path) -> Iterator[Entry]:
    """Drives the reader itself, since `load` involves the default process group or warns that there is none."""
    from torch.distributed import checkpoint as dcp  # slow to import

    def read(key: str) -> torch.Tensor:
        tensor = torch.empty(stored[key].size, dtype=stored[key].properties.dtype, device="cpu")
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner({key: tensor}, metadata)
        reader.read_data(planner.create_local_plan(), planner).wait()
        return tensor

    if not (index := folder / ".metadata").is_file():
        raise BadWeightError(f"{folder} has no .metadata: the save did not finish, or a copy left hidden files out")
    require_content(index)
    with reading(index):
        reader = dcp.FileSystemReader(folder)
        metadata = reader.read_metadata()
        reader.set_up_storage_reader(metadata, is_coordinator=True)
        stored = {k: v for k, v in metadata.state_dict_metadata.items() if isinstance(v, dcp.TensorStorageMetadata)}
        nesting = metadata.planner_data or {}
        keys = model_state({tuple(map(str, nesting.get(key, [key]))): key for key in stored})
        found = entries(folder, {name: partial(read, key) for name, key in keys.items()})
    _require_chunks(folder, metadata.storage_data, set(keys.values()))
    yield from found


def _require_chunks(folder: Path, chunks: dict[Any, Any], keys: set[str]) -> None:
    ends = sorted((chunk.offset + chunk.length, chunk.relative_path) for at, chunk in chunks.items() if at.fqn in keys)
    for name, end in {name: end for end, name in ends}.items():
        if not (path := folder / name).is_file():
            raise BadWeightError(f"{folder} has no {name}")
        require_content(path)
        if path.stat().st_size < end:
            raise BadWeightError(f"cannot read {path}: it is cut short")
