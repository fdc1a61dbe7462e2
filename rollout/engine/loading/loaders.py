"""Where the first weights come from. A loader is a callable from a `LoadContext` to `(name, tensor)` pairs."""

import logging
import os
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from ...common import validate
from ...common.failures import BadWeightError, describe
from ...common.plugins import Plugins
from ...errors import ConfigError, LoadError
from ...weights.manifest import Manifest
from ...weights.regions import WeightSlice
from ...weights.store import Weights, WeightWriter
from .checkpoint import Checkpoint
from .formats.auto import read_checkpoint

logger = logging.getLogger(__name__)

_PLUGINS = Plugins("rollout.loaders")
PROGRESS_SECONDS = 10.0
_PROGRESS_LINE = "{desc}: {percentage:.0f}% after {elapsed_s:.0f} s\n"  # a bar is unreadable in Ray's logs


@dataclass(frozen=True)
class LoadContext:
    """What a loader is told. `options` is the `loader_options` that the caller gave."""

    model: str
    config: Any
    device: torch.device
    dtype: torch.dtype
    tp_rank: int
    tp_size: int
    options: Mapping[str, Any]


Loader = Callable[[LoadContext], Iterable[tuple[str, Any]]]


def load_weights(loader: str | Loader, checkpoint: Checkpoint, context: LoadContext, weights: Weights) -> str | None:
    """Says why the optional weights are of no use, if they are not. Nothing that is wrong with them stops the load."""
    writer, size = weights.writer(), sum(region.size for own in weights.regions.values() for region in own)
    function = _resolve(loader, checkpoint, context, weights) if isinstance(loader, str) else loader
    pace = {"delay": PROGRESS_SECONDS, "mininterval": PROGRESS_SECONDS, "miniters": 1, "disable": context.tp_rank > 0}
    progress = tqdm(desc=f"loading {context.model}", total=size, bar_format=_PROGRESS_LINE, **pace)
    head_fault = None
    try:
        items = function(context)
        with progress, closing(items) if isinstance(items, Generator) else nullcontext():
            for item in items.items() if isinstance(items, Mapping) else items:
                if found := weights.manifest.identify_at_load(item):
                    head_fault = _write(writer, *found) or head_fault
                    written = sum(region.size for region in weights.local_regions(found[0]))
                    progress.update(min(written, size - progress.n))  # a tied weight may come twice
        writer.finish()
        weights.require_finite()
    except (Exception, SystemExit) as error:  # a training framework's argument parser exits
        raise LoadError(f"loader {_label(loader)!r} failed on rank {context.tp_rank}: {describe(error)}") from error
    try:
        if weights.optional:
            weights.optional.require_finite()
    except BadWeightError as error:
        head_fault = str(error)
    if head_fault:
        logger.warning("the MTP head cannot be used: %s", head_fault)
    elif missing := writer.coverage.missing(optional=True):
        return f"the loader gave no {missing[0]} that fits"
    return head_fault


def _write(writer: WeightWriter, piece: WeightSlice, tensor: torch.Tensor) -> str | None:
    """Says why an optional weight could not be written. For any other, it raises."""
    try:
        writer.write(piece, tensor)
    except Exception as error:
        if piece.name not in writer.manifest.optional:
            raise
        return f"{piece.name}: {describe(error)}"
    return None


def _resolve(name: str, checkpoint: Checkpoint, context: LoadContext, weights: Weights) -> Loader:
    if name == "auto":
        validate.known(ConfigError, "loader option", context.options, ["path"])
        if not isinstance(path := context.options.get("path"), str | os.PathLike | None):
            raise ConfigError(f"the loader option 'path' must be a path, but is {path!r:.80}")
        return partial(read_checkpoint, checkpoint, weights)
    if name == "dummy":
        return partial(_random, weights.manifest)
    if not _PLUGINS.has(name):
        choices = ", ".join(["auto", "dummy", "empty", *_PLUGINS.installed])
        raise ConfigError(f"unknown loader {name!r}; use {choices}, 'package.module:attribute' or a callable")
    try:
        return _PLUGINS.load(name)
    except (Exception, SystemExit) as error:
        raise LoadError(f"cannot import loader {name!r} on rank {context.tp_rank}: {describe(error)}") from error


def _label(loader: str | Loader) -> str:
    if isinstance(loader, partial):
        return _label(loader.func)
    return loader if isinstance(loader, str) else getattr(loader, "__qualname__", type(loader).__name__)


def _random(manifest: Manifest, context: LoadContext) -> Iterator[tuple[str, torch.Tensor]]:
    """Matrices from N(0, 0.02), norms 1 and biases 0; the same on every worker with this kind of device."""
    generator = torch.Generator(context.device)
    for name, shape in manifest.shapes.items():
        tensor = torch.empty(shape, dtype=context.dtype, device=context.device)
        if len(shape) > 1:
            yield name, tensor.normal_(0, 0.02, generator=generator.manual_seed(zlib.crc32(name.encode())))
        else:
            yield name, tensor.fill_(0 if name.endswith("bias") else 1)
