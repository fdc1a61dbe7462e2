"""Turns what a trainer has into one stream of `(name, tensor)`."""

from collections.abc import Generator, Iterable, Mapping
from typing import Any

import torch
from torch import distributed as dist

from . import modules
from .manifest import BadWeightError, Coverage, Manifest, Piece, require_finite


class Source:
    """An iterable, which can be read only once and so cannot be checked beforehand."""

    collective = False
    """Whether every rank of the trainer must read the whole stream for any of them to get through it."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items

    def check(self, manifest: Manifest, partial: bool) -> None:
        """Find what faults can be found before any byte moves."""

    def stream(self, batch_bytes: int) -> Generator[Any]:
        """Each tensor is valid until the next is asked for."""
        yield from self._items


class _Listed(Source):
    def check(self, manifest: Manifest, partial: bool) -> None:
        found = _check_names(self._items, manifest, partial)
        require_finite(((piece.name, tensor) for piece, tensor in found), manifest.dtype)
        tensors = dict(found)
        for alias, name in manifest.tied.items():
            for piece in [piece for piece in tensors if piece.name == alias]:
                twin = tensors.get(Piece(name, piece.box))
                if twin is not None and not torch.equal(tensors[piece].to(twin), twin):
                    raise BadWeightError(f"{alias} differs from {name}, but the config ties them")


class _Module(Source):
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def check(self, manifest: Manifest, partial: bool) -> None:
        self._weights = modules.ModuleWeights(self._module, manifest)
        self.collective = self._weights.collective
        _check_names(self._weights.stand_ins(), manifest, partial)
        require_finite(self._weights.held(), manifest.dtype)

    def stream(self, batch_bytes: int) -> Generator[Any]:
        return self._weights.stream(batch_bytes)


def _check_names(items: Iterable[Any], manifest: Manifest, partial: bool) -> list[tuple[Piece, torch.Tensor]]:
    found = [entry for entry in map(manifest.identify, items) if entry]
    coverage = Coverage(manifest)
    for piece, _ in found:
        coverage.add(piece)
    if not partial:
        coverage.require_all()
    return found


def as_source(source: Any) -> Source:
    if isinstance(source, torch.nn.Module):
        return _Module(source)
    if isinstance(source, Mapping):
        return _Listed(list(source.items()))
    if isinstance(source, list | tuple):
        return _Listed(source)
    if isinstance(source, Iterable) and not isinstance(source, str | bytes | torch.Tensor):
        return Source(source)
    raise BadWeightError(
        f"a {type(source).__name__} is no source of weights; "
        "pass a module, a DeepSpeed engine, a mapping or an iterable of (name, tensor)"
    )


def implied_group(source: Any) -> dist.ProcessGroup | None:
    """The ranks that hold `source` together, and so make the update together."""
    return modules.implied_group(source) if isinstance(source, torch.nn.Module) else None
