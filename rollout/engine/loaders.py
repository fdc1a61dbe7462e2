"""Where the first weights come from. A loader is a callable from a `LoadContext` to `(name, tensor)` pairs."""

import pkgutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..errors import ConfigError, LoadError
from ..weight_sync.manifest import BadWeightError, Manifest
from .checkpoint import Checkpoint
from .mapper import Weights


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


def load_weights(loader: str | Loader, checkpoint: Checkpoint, context: LoadContext, weights: Weights) -> None:
    function = _resolve(loader, checkpoint, weights.manifest) if isinstance(loader, str) else loader
    label = loader if isinstance(loader, str) else getattr(loader, "__qualname__", type(loader).__name__)
    try:
        mapper = weights.mapper()
        items = function(context)
        for item in items.items() if isinstance(items, Mapping) else items:
            if found := weights.manifest.identify(item):
                mapper.write(*found)
        mapper.coverage.require_all()
        weights.require_finite()
    except Exception as error:
        cause = str(error) if isinstance(error, BadWeightError) else f"{type(error).__name__}: {error}"
        raise LoadError(f"loader {label!r} failed on rank {context.tp_rank}: {cause}") from error


def _resolve(name: str, checkpoint: Checkpoint, manifest: Manifest) -> Loader:
    if name == "auto":
        return partial(_safetensors, checkpoint)
    if name == "dummy":
        return partial(_random, manifest)
    installed = entry_points(group="rollout.loaders")
    if ":" not in name and name not in installed.names:
        choices = ", ".join(["auto", "dummy", "empty", *sorted(installed.names)])
        raise ConfigError(f"unknown loader {name!r}; use {choices}, 'package.module:attribute' or a callable")
    try:
        return pkgutil.resolve_name(name) if ":" in name else installed[name].load()
    except Exception as error:
        raise LoadError(f"cannot import loader {name!r}: {type(error).__name__}: {error}") from error


def _safetensors(checkpoint: Checkpoint, context: LoadContext) -> Iterator[tuple[str, torch.Tensor]]:
    index = checkpoint.json("model.safetensors.index.json")
    homes: dict[str, str] = index["weight_map"] if index else {}
    paths = {}
    for file in sorted(set(homes.values())) or ["model.safetensors"]:
        if (path := checkpoint.file(file)) is None:
            raise BadWeightError(f"{checkpoint.name} has no {file}")
        paths[file] = path
    for file, path in paths.items():
        try:
            with safe_open(path, framework="pt") as stored:
                for name in [name for name, home in homes.items() if home == file] or stored.keys():
                    yield name, stored.get_tensor(name)
        except SafetensorError as error:
            raise BadWeightError(f"cannot read {path}: {error}") from error


def _random(manifest: Manifest, context: LoadContext) -> Iterator[tuple[str, torch.Tensor]]:
    """Matrices from N(0, 0.02), norms 1 and biases 0; the same on every worker with this kind of device."""
    generator = torch.Generator(context.device)
    for name, shape in manifest.shapes.items():
        tensor = torch.empty(shape, dtype=context.dtype, device=context.device)
        if len(shape) > 1:
            yield name, tensor.normal_(0, 0.02, generator=generator.manual_seed(zlib.crc32(name.encode())))
        else:
            yield name, tensor.fill_(0 if name.endswith("bias") else 1)
