"""Turns what a trainer has into one stream of `(name, tensor)`."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import distributed as dist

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


class _Zero3(Source):
    """Parameters partitioned by DeepSpeed ZeRO-3, gathered a bounded batch at a time."""

    collective = True

    def check(self, manifest: Manifest, partial: bool) -> None:
        stand_ins = [(name, torch.empty(_shape(p), dtype=p.dtype, device="meta")) for name, p in self._items]
        _check_names(stand_ins, manifest, partial)
        require_finite(((name, _own_part(p)) for name, p in self._items), manifest.dtype)

    def stream(self, batch_bytes: int) -> Generator[Any]:
        from deepspeed.runtime.zero import GatheredParameters

        for batch in self._batches(batch_bytes):
            with GatheredParameters([parameter for _, parameter in batch]):
                yield from batch

    def _batches(self, batch_bytes: int) -> Iterator[list[tuple[str, torch.Tensor]]]:
        batch: list[tuple[str, torch.Tensor]] = []
        total = 0
        for name, parameter in self._items:
            size = _shape(parameter).numel() * parameter.element_size()
            if batch and (total + size > batch_bytes or parameter.dtype != batch[0][1].dtype):
                yield batch
                batch, total = [], 0
            batch.append((name, parameter))
            total += size
        yield batch


def _shape(parameter: torch.Tensor) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def _own_part(parameter: Any) -> torch.Tensor:
    """This rank's values, without the padding that evens out the partitions."""
    if not hasattr(parameter, "ds_tensor"):
        return parameter.detach()
    before = dist.get_rank(parameter.ds_process_group) * parameter.ds_tensor.ds_numel
    return parameter.ds_tensor.detach().flatten()[: max(parameter.ds_numel - before, 0)]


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
        parameters = list(source.named_parameters())
        return _Zero3(parameters) if any(hasattr(p, "ds_id") for _, p in parameters) else _Listed(parameters)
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
    if isinstance(source, torch.nn.parallel.DistributedDataParallel):
        return source.process_group
    if isinstance(source, torch.nn.Module):
        if any(base.__name__ == "DeepSpeedEngine" for base in type(source).__mro__):
            return getattr(source, "seq_data_parallel_group", None) or dist.group.WORLD
        for parameter in source.parameters():
            if hasattr(parameter, "ds_process_group"):
                return parameter.ds_process_group
    return None
