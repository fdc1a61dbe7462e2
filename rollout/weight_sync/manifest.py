"""What a model's weights are called, how large they are, and which slices of them have arrived."""

import difflib
import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

_WRAPPERS = re.compile(r"(^|(?<=\.))(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class BadWeightError(Exception):
    """Becomes a `LoadError` or a `WeightSyncError`, depending on where the weight came from."""


@dataclass(frozen=True, eq=False)
class Shard:
    """A slice of a weight, with its start in each dimension of the Hugging Face tensor."""

    tensor: torch.Tensor
    offsets: Sequence[int]


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box":
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        return Box(starts, tuple(max(stop - start, 0) for start, stop in zip(starts, stops, strict=True)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        return tuple(slice(a - b, a - b + n) for a, n, b in zip(*self, outer.offsets, strict=True))


class Piece(NamedTuple):
    name: str
    box: Box


@dataclass(frozen=True)
class Manifest:
    """The weights of a model, by their Hugging Face names."""

    shapes: dict[str, tuple[int, ...]]
    tied: dict[str, str]
    """Second names of weights, such as a head that is the embedding."""
    dtype: torch.dtype

    def identify(self, item: Any) -> tuple[Piece, torch.Tensor] | None:
        """Check one `(name, tensor)` from a loader or a source. Gives None for what is no weight."""
        if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
            raise BadWeightError(f"expected (name, tensor) pairs, but got a {type(item).__name__}")
        name, value = _WRAPPERS.sub("", item[0]), item[1]
        if name.endswith("rotary_emb.inv_freq"):
            return None
        shape = self.shapes.get(self.tied.get(name, name))
        if shape is None:
            near = difflib.get_close_matches(name, self.shapes, n=1)
            raise BadWeightError(f"the model has no weight {item[0]!r}" + (f" (nearest: {near[0]!r})" if near else ""))
        tensor = value.tensor if isinstance(value, Shard) else value
        if not isinstance(tensor, torch.Tensor):
            raise BadWeightError(f"{name} is a {type(tensor).__name__}, not a tensor")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise BadWeightError(f"{name} has dtype {tensor.dtype}; quantised weights are not supported")
        if hasattr(tensor, "placements"):
            raise BadWeightError(f"{name} is a DTensor; pass its full_tensor()")
        if not isinstance(value, Shard):
            if tuple(tensor.shape) != shape:
                raise BadWeightError(f"{name} has shape {tuple(tensor.shape)}, but the model needs {shape}")
            return Piece(name, Box.whole(shape)), tensor.detach()
        box = Box(tuple(map(operator.index, value.offsets)), tuple(tensor.shape))
        if not len(box.offsets) == len(box.shape) == len(shape) or box.overlap(Box.whole(shape)) != box:
            raise BadWeightError(f"a shard of shape {box.shape} at {box.offsets} does not fit in {name} {shape}")
        return Piece(name, box), tensor.detach()


class Coverage:
    """Sees to it that every slice that is `needed` arrives exactly once. By default all are."""

    def __init__(self, manifest: Manifest, needed: dict[str, Box] | None = None) -> None:
        self._needed = needed or {name: Box.whole(shape) for name, shape in manifest.shapes.items()}
        self._twins = manifest.tied | {name: alias for alias, name in manifest.tied.items()}
        self._arrived: dict[str, list[Box]] = {}

    def add(self, piece: Piece) -> None:
        boxes = self._arrived.setdefault(piece.name, [])
        if any(box.overlap(piece.box).size for box in boxes):
            raise BadWeightError(f"{piece.name} was given twice, whole or in part")
        boxes.append(piece.box)

    def under_other_name(self, name: str) -> list[Box]:
        """The slices of a tied weight that came under its other name."""
        return self._arrived.get(self._twins.get(name, ""), [])

    def require_all(self) -> None:
        missing = []
        for name, needed in self._needed.items():
            options = (self._arrived.get(name, []), self.under_other_name(name))
            arrived = max(sum(box.overlap(needed).size for box in boxes) for boxes in options)
            if arrived < needed.size:
                missing.append(f"{name} ({arrived} of {needed.size} elements given)" if arrived else name)
        if missing:
            more = f" and {len(missing) - 8} more" if len(missing) > 8 else ""
            raise BadWeightError(f"missing {', '.join(missing[:8])}{more}")


def require_finite(named: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype) -> None:
    """Refuse tensors that hold NaN or infinity, or would once they are cast to `dtype`."""
    extremes: dict[torch.device, list[tuple[str, torch.Tensor]]] = {}
    for name, tensor in named:
        if tensor.is_meta:
            raise BadWeightError(f"{name} is on the meta device and holds no values")
        if tensor.numel():
            extremes.setdefault(tensor.device, []).extend((name, end) for end in tensor.aminmax())
    for found in extremes.values():
        finite = torch.stack([end for _, end in found]).to(dtype).isfinite().tolist()
        if not all(finite):
            name, value = found[finite.index(False)]
            raise BadWeightError(f"{name} holds {value.item():g}, which is not finite in {dtype}")
