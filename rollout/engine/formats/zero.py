"""A raw DeepSpeed ZeRO checkpoint, through DeepSpeed's own reader."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...environment import restoring_environment
from ...weight_sync.manifest import BadWeightError
from .entries import Entry, entries, reading
from .files import read_files, require_intact


def read_zero(folder: Path) -> Iterator[Entry]:
    """`folder` is the one that is named after the tag."""
    files = sorted(folder.glob("[!.]*_states.pt"))
    if [path.name for path in files] == ["mp_rank_00_model_states.pt"]:  # below stage 3, it holds the whole model
        yield from read_files({files[0]: None})
        return
    for path in files:
        require_intact(path)
    with reading(folder):
        read = _import_reader()
        try:
            state = read(str(folder.parent), folder.name, lazy_mode=True)
        except (ValueError, FileNotFoundError) as error:
            raise BadWeightError(f"{error} (it has {', '.join(path.name for path in files)})") from error
        found = entries(folder, {name: lazy.contiguous for name, lazy in state.items()})
    yield from found


def _import_reader() -> Callable[..., Any]:
    """Importing DeepSpeed sets environment variables."""
    try:
        with restoring_environment():
            from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
    except ImportError as error:
        raise BadWeightError(f"a ZeRO checkpoint needs DeepSpeed, which cannot be imported: {error}") from error
    return get_fp32_state_dict_from_zero_checkpoint
