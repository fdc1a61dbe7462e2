"""A raw DeepSpeed ZeRO checkpoint, through DeepSpeed's own reader."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...weight_sync.manifest import BadWeightError
from .entries import Entry, entries, reading
from .files import read_files, require_whole


def read_zero(folder: Path) -> Iterator[Entry]:
    """`folder` is the one that is named after the tag."""
    files = sorted(folder.glob("[!.]*_states.pt"))
    if [path.name for path in files] == ["mp_rank_00_model_states.pt"]:  # below stage 3, it holds the whole model
        yield from read_files({files[0]: None})
        return
    for path in files:
        require_whole(path)
    with reading(folder):
        read = _import_reader()
        try:
            state = read(str(folder.parent), folder.name, lazy_mode=True)
        except (ValueError, FileNotFoundError) as error:
            raise BadWeightError(f"{error} (it has {', '.join(path.name for path in files)})") from error
        found = entries(folder, {name: lazy.contiguous for name, lazy in state.items()})
    yield from found


def _import_reader() -> Callable[..., Any]:
    """Importing DeepSpeed sets environment variables, which are put back."""
    before = dict(os.environ)
    try:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
    except ImportError as error:
        raise BadWeightError(f"a ZeRO checkpoint needs DeepSpeed, which cannot be imported: {error}") from error
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())
    return get_fp32_state_dict_from_zero_checkpoint
