"""Turns what a trainer has into one stream of checked pieces."""

import zlib
from collections.abc import Generator, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from ..common.failures import BadWeightError
from ..weights.arithmetic import Alignment
from ..weights.coverage import Coverage, require_covered
from ..weights.manifest import Manifest, require_finite
from ..weights.regions import WeightSlice
from ..weights.settings import Settings
from .buckets import BUCKET_BYTES
from .lora_source import LoraSource, merged_weights
from .modules import ModuleWeights

_DICT_ITEMS: Any = type({}.items())


class Source:
    """An iterable, which can be read only once. The subclasses find what faults they can as they are made."""

    must_drain = True
    """Whether the other ranks of the trainer may need this one to read all of it, to get through theirs."""
    known_finite = False
    complete = False
    """Whether it is known to leave nothing for other ranks to add."""
    pieces: list[WeightSlice] | None = None
    """What it holds, if that is known and not complete."""
    device: torch.device | None = None
    module_names: int | None = None
    """For a module, a hash of its weights' names."""
    aligned: tuple[Alignment, torch.dtype] | None = None
    """For an aligned module, with the dtype of its weights."""

    def __init__(self, items: Iterable[Any], manifest: Manifest) -> None:
        self._items, self._manifest = items, manifest
        self.coverage = Coverage(manifest)

    def parts(self) -> Generator[tuple[WeightSlice, torch.Tensor]]:
        """As `Coverage.admit` gives them. Each tensor is valid until the next is asked for."""
        for found in filter(None, map(self._manifest.identify, self._items)):
            yield from self.coverage.admit(*found)

    def drain(self) -> None:
        """Read what is left, even after a fault in it."""
        for _ in self._items:
            pass

    def close(self) -> None:
        """Release what has been gathered."""


class _Listed(Source):
    must_drain, known_finite = False, True

    def __init__(self, items: Iterable[Any], manifest: Manifest) -> None:
        super().__init__(items, manifest)
        parts = list(super().parts())
        require_finite(((piece.name, tensor) for piece, tensor in parts), manifest.dtype_of)
        self._parts = [part for part in parts if part[0].name not in manifest.tied]
        for (alias, region), tensor in (part for part in parts if part[0].name in manifest.tied):
            for piece, twin in self._parts:
                if piece.name == manifest.tied[alias] and (both := region.overlap(piece.region)).size:
                    manifest.require_tied(alias, [tensor[both.within(region)]], [twin[both.within(piece.region)]])
        self.complete = not self.coverage.missing()
        self.pieces = None if self.complete else [piece for piece, _ in self._parts]
        self.device = parts[0][1].device if parts else None

    def parts(self) -> Generator[tuple[WeightSlice, torch.Tensor]]:
        yield from self._parts


class _Gathered(Source):
    """A module whose weights are gathered or merged as they are read."""

    def __init__(self, weights: ModuleWeights, manifest: Manifest) -> None:
        held = weights.held()
        require_finite(held, manifest.dtype_of)
        self._stream = weights.stream(max(BUCKET_BYTES.values()))
        super().__init__(self._stream, manifest)
        self.must_drain, self.device = weights.collective, held[0][1].device

    def close(self) -> None:
        self._stream.close()


def _from_module(module: torch.nn.Module, manifest: Manifest, settings: Settings, partial: bool) -> Source:
    found = ModuleWeights(module, manifest, settings, partial)
    source = _Gathered(found, manifest) if found.plain is None else _Listed(found.plain, manifest)
    names = " ".join(piece.name for piece in found.pieces)
    source.complete, source.pieces, source.module_names = True, None, zlib.crc32(names.encode())
    source.aligned = (found.alignment, found.dtype) if found.alignment else None
    return source


def as_source(weights: Any, manifest: Manifest, settings: Settings, partial: bool, alone: bool) -> Source:
    """`alone` says that no other rank adds to it."""
    if isinstance(weights, torch.nn.Module):
        try:
            return _from_module(weights, manifest, settings, partial)
        except BadWeightError as error:
            wrappers = [name for name, _ in weights.named_modules() if name.endswith("_fsdp_wrapped_module")]
            if wrappers and not all(name.startswith(wrappers[0]) for name in wrappers):
                raise BadWeightError(f"{error}; if this is the inside of an FSDP module, pass that module") from error
            raise
    if isinstance(weights, LoraSource):
        return Source(merged_weights(weights, manifest), manifest)
    if isinstance(weights, dict | MappingProxyType):
        return _Listed(weights.items(), manifest)
    if isinstance(weights, list | tuple | _DICT_ITEMS):
        return _Listed(weights, manifest)
    if isinstance(weights, Mapping):  # it may make each value as it is asked for, so only its names are looked at
        pieces = list(filter(None, map(manifest.locate, weights)))
        if alone and not partial:
            require_covered(manifest, pieces)
        return Source(iter(weights.items()), manifest)
    if isinstance(weights, Iterable) and not isinstance(weights, str | bytes | torch.Tensor):
        return Source(iter(weights), manifest)
    raise BadWeightError(
        f"a {type(weights).__name__} is no source of weights; "
        "pass a module, a DeepSpeed engine, a mapping or an iterable of (name, tensor)"
    )
