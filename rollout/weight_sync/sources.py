"""Turns what a trainer has into one stream of checked pieces."""

from collections.abc import Generator, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from .buckets import BUCKET_BYTES
from .manifest import BadWeightError, Box, Coverage, Manifest, Piece, require_equal, require_finite
from .modules import ModuleWeights

_DICT_ITEMS: Any = type({}.items())


class Source:
    """An iterable, which can be read only once. The subclasses find what faults they can as they are made."""

    collective = True
    """Whether the other ranks of the trainer may need this one to read all of it, to get through theirs."""
    known_finite = False
    whole = False
    """Whether it is known to leave nothing for other ranks to add."""
    pieces: list[Piece] | None = None
    """What it holds, if that is known and not whole."""
    device: torch.device | None = None

    def __init__(self, items: Iterable[Any], manifest: Manifest) -> None:
        self._items, self._manifest = items, manifest
        self.coverage = Coverage(manifest)

    def parts(self) -> Generator[tuple[Piece, torch.Tensor]]:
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
    collective, known_finite = False, True

    def __init__(self, items: Iterable[Any], manifest: Manifest) -> None:
        super().__init__(items, manifest)
        parts = list(super().parts())
        require_finite(((piece.name, tensor) for piece, tensor in parts), manifest.dtype)
        self._parts = [part for part in parts if part[0].name not in manifest.tied]
        for (alias, box), tensor in (part for part in parts if part[0].name in manifest.tied):
            for piece, twin in self._parts:
                if piece.name == manifest.tied[alias] and (both := box.overlap(piece.box)).size:
                    require_equal(alias, manifest, tensor[both.within(box)], twin[both.within(piece.box)])
        self.whole = not self.coverage.missing()
        self.pieces = None if self.whole else [piece for piece, _ in self._parts]
        self.device = parts[0][1].device if parts else None

    def parts(self) -> Generator[tuple[Piece, torch.Tensor]]:
        yield from self._parts


class _Gathered(Source):
    """A module whose weights are gathered or merged as they are read."""

    def __init__(self, weights: ModuleWeights, manifest: Manifest, partial: bool) -> None:
        stand_ins, held = Source(weights.stand_ins(), manifest), weights.held()
        for _ in stand_ins.parts():
            pass
        if not partial:
            stand_ins.coverage.require_all()
        require_finite(held, manifest.dtype)
        self._stream = weights.stream(max(BUCKET_BYTES.values()))
        super().__init__(self._stream, manifest)
        self.collective, self.whole, self.device = weights.collective, True, held[0][1].device

    def close(self) -> None:
        self._stream.close()


def as_source(weights: Any, manifest: Manifest, partial: bool, alone: bool) -> Source:
    """`alone` says that no other rank adds to it."""
    if isinstance(weights, torch.nn.Module):
        found = ModuleWeights(weights, manifest)
        if found.plain is None:
            return _Gathered(found, manifest, partial)
        source = _Listed(found.plain, manifest)
        if not partial:
            source.coverage.require_all()
        source.whole, source.pieces = True, None
        return source
    if isinstance(weights, dict | MappingProxyType):
        return _Listed(weights.items(), manifest)
    if isinstance(weights, list | tuple | _DICT_ITEMS):
        return _Listed(weights, manifest)
    if isinstance(weights, Mapping):  # it may make each value as it is asked for, so only its names are looked at
        names = Coverage(manifest)
        for name in filter(None, map(manifest.own_name, weights)):
            names.add(Piece(name, Box.whole(manifest.shapes[manifest.first_name(name)])))
        if alone and not partial:
            names.require_all()
        return Source(iter(weights.items()), manifest)
    if isinstance(weights, Iterable) and not isinstance(weights, str | bytes | torch.Tensor):
        return Source(iter(weights), manifest)
    raise BadWeightError(
        f"a {type(weights).__name__} is no source of weights; "
        "pass a module, a DeepSpeed engine, a mapping or an iterable of (name, tensor)"
    )
