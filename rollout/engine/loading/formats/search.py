"""Decides which of a checkpoint's files are the weights. Nothing else is downloaded or opened."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ....common.failures import BadWeightError
from ..checkpoint import ADAPTER_FILES, UNMERGED, VERL_SHARD, Checkpoint
from .dcp import read_dcp
from .entries import Entry, require_inside
from .files import read_files
from .zero import read_zero

_SHARD = re.compile(r"(.+)-(\d+)-of-(\d+)(\.\w+)")
_STANDARD = [
    re.compile(pattern)
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin"))
    for pattern in (rf"{stem}\.{suffix}\.index\.json", rf"{stem}\.{suffix}", rf"{stem}-\d+-of-\d+\.{suffix}")
]
"""The names that transformers writes, best first."""
_WEIGHTS = re.compile(r".+\.(safetensors|bin|pt|pth|ckpt)(\.index\.json)?")
_STRAY = re.compile(r"\.|optim|(lr_)?scheduler|scaler|sampler|(rng|extra|trainer)_state|random_states|training_args")
_ZERO, _DCP = re.compile(r"[^.].*_(model|optim)_states\.pt"), re.compile(r"\.metadata|[^.].*\.distcp")


def find_weights(home: Checkpoint) -> str:
    """A file, an index, the first of a set of shards, or a folder that a trainer's ranks wrote."""
    names = _without_stale_indexes(home)
    standard = next(filter(None, (_one_per_set(filter(pattern.fullmatch, names)) for pattern in _STANDARD)), [])
    adapter = [name for name in ADAPTER_FILES if name in names][:1]
    found = [*adapter, *standard] or _other_weights(home, names)
    only_verls = all(VERL_SHARD.fullmatch(name) or name == "data.pt" for name in found)  # its data loader's state
    if only_verls and (shard := home.verl_shard()):
        raise BadWeightError(f"{shard} {UNMERGED}")
    if len(found) > 1:
        raise BadWeightError(
            f"{home.name} holds several sets of weights: {', '.join(found)}; "
            f"choose one with loader_options={{'path': {found[0]!r}}}"
        )
    if not found:
        if gguf := [name for name in names if name.endswith(".gguf")]:
            raise BadWeightError(f"{home.name} has only {gguf[0]}, and GGUF is not supported")
        listing = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
        raise BadWeightError(f"found no weights in {home.name}, which holds {listing or 'nothing'}")
    return found[0]


def read_weights(home: Checkpoint, name: str) -> Iterator[Entry]:
    """`name` is of a kind that `find_weights` gives."""
    if home.is_folder and (folder := Path(home.name, name).resolve()).is_dir():
        return read_dcp(folder) if any(_DCP.fullmatch(path.name) for path in folder.iterdir()) else read_zero(folder)
    if VERL_SHARD.fullmatch(name):
        raise BadWeightError(f"{Path(home.name, name)} {UNMERGED}")
    files: dict[str, list[str] | None] = {name: None}
    if name.endswith(".index.json"):
        files = dict(_index(home, name))
    elif shard := _SHARD.fullmatch(name):
        stem, number, count, suffix = shard.groups()
        shards = [f"{stem}-{index:0{len(number)}}-of-{count}{suffix}" for index in range(int(count) + 1)]
        if shards[0] not in home.names:
            del shards[0]
        elif shards[-1] not in home.names:  # some writers count from 0
            del shards[-1]
        files = dict.fromkeys(shards)
    with ThreadPoolExecutor(8) as downloads:
        paths = dict(zip(files, downloads.map(home.file, files), strict=True))
    if absent := [file for file, path in paths.items() if path is None]:
        raise BadWeightError(f"{home.name} has no {', '.join(absent[:8])}")
    return read_files({path: files[file] for file, path in paths.items() if path})


def tensor_names(home: Checkpoint, name: str) -> list[str]:
    """If there is an index, no shard is downloaded."""
    if name.endswith(".index.json"):
        return [tensor for tensors in _index(home, name).values() for tensor in tensors]
    return [entry.name for entry in read_weights(home, name)]


def _index(home: Checkpoint, name: str) -> dict[str, list[str]]:
    """The tensors of each shard."""
    places = (home.json(name) or {}).get("weight_map")
    if not (isinstance(places, dict) and places):
        raise BadWeightError(f"{name} in {home.name} has no weight_map")
    shards: dict[str, list[str]] = {}
    for tensor, file in places.items():
        require_inside(file, f"{name} in {home.name}")
        shards.setdefault(str(Path(name).parent / file), []).append(tensor)
    return shards


def _without_stale_indexes(home: Checkpoint) -> list[str]:
    """Saving one file over shards removes them, but leaves their index."""
    names = home.names
    for index in ("model.safetensors.index.json", "pytorch_model.bin.index.json"):
        rest = [name for name in names if name != index]
        if rest == names or not any(pattern.fullmatch(name) for pattern in _STANDARD for name in rest):
            continue
        if _index(home, index).keys() & rest:
            break
        names = rest
    return names


def _one_per_set(names: Iterable[str]) -> list[str]:
    sets: dict[str, str] = {}
    for name in names:
        sets.setdefault(_SHARD.sub(r"\1-of-\3\4", name), name)
    return list(sets.values())


def _other_weights(home: Checkpoint, names: list[str]) -> list[str]:
    if home.is_folder and _is_written_by_ranks(Path(home.name)):
        return ["."]
    files = [name for name in names if _WEIGHTS.fullmatch(name) and not _STRAY.match(name)]
    indexed = {shard for name in files if name.endswith(".json") for shard in _index(home, name)}
    twins = {str(Path(name).with_suffix(".bin")) for name in files if name.endswith(".safetensors")}
    return _one_per_set(name for name in files if name not in indexed | twins) + _folders(home, names)


def _folders(home: Checkpoint, names: list[str]) -> list[str]:
    if not home.is_folder:
        return []
    if latest := home.file("latest"):
        require_inside(tag := latest.read_text().strip(), str(latest))
        if not Path(home.name, tag).is_dir():
            raise BadWeightError(f"{latest} names the folder {tag!r}, which is not there")
        return [tag]
    return [name for name in names if not _STRAY.match(name) and _is_written_by_ranks(Path(home.name, name))]


def _is_written_by_ranks(folder: Path) -> bool:
    return any(_ZERO.fullmatch(path.name) or _DCP.fullmatch(path.name) for path in folder.glob("*"))
