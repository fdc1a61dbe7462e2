"""Reads pickles without importing or calling anything that they name.

A pickle can call whatever it is handed, and set attributes on it. So it is handed only immutable types, functions
that are made for one load, and `Record`.
"""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ....common.failures import BadWeightError

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_DCP_CLASSES = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.\w+|filesystem\._StorageInfo)|torch\.serialization\._get_layout"
    r"|pathlib\.(_local\.)?\w*Path|(builtins|__builtin__)\.getattr"
)
"""Some releases of Python pickle an enum's member as a call of `getattr`."""


class Record:
    """Stands for an object of any class. It keeps the object's state, and does nothing."""

    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any, **kwargs: Any) -> "Record":
        return Record()

    __setitem__ = append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    """Gives tensors, sizes, dtypes and plain containers, and a `Record` for all else."""

    def find_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch.Size":
                return torch.Size
            case "torch.storage.UntypedStorage":
                return SimpleNamespace(dtype=torch.uint8)
            case "torch._utils._rebuild_tensor_v2":
                return lambda *args: torch._utils._rebuild_tensor(*args[:4])
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return lambda tensor, *rest: tensor
            case "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes
                return lambda rebuild, kind, args, attributes: rebuild(*args)
            case "builtins.getattr" | "__builtin__.getattr":  # a nested class
                return lambda *args: Record
            case other:
                return _DTYPES.get(other, Record)


class _MetadataUnpickler(_Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if not (full in ("torch.Size", "collections.OrderedDict", *_DTYPES) or _DCP_CLASSES.fullmatch(full)):
            raise BadWeightError(
                f"it names {full}, which is no part of the format and could run code; "
                "save it with torch's own planner and writer, or read it in a loader of your own if you trust it"
            )
        return super().find_class(module, name)


def load_metadata(path: Path) -> Any:
    """The `.metadata` of `torch.distributed.checkpoint`, with a `Record` for each of torch's objects."""
    with path.open("rb") as file:
        return _MetadataUnpickler(file).load()


def load_tensors(path: Path) -> Any:
    """A zip file of `torch.save`, mapped. Unlike `weights_only`, this passes over objects of other classes."""
    if "constants.pkl" in torch._C.PyTorchFileReader(str(path)).get_all_records():  # torch.load would run it
        raise BadWeightError("it is a TorchScript program; save the state dict alone")
    reader = ModuleType(__name__)
    vars(reader)["Unpickler"] = _Unpickler
    # With `mmap`, torch refuses the legacy format, whose reader does more than ask the unpickler.
    return torch.load(path, map_location="cpu", pickle_module=reader, weights_only=False, mmap=True)
