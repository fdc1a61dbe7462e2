"""What a model's weights are called, how large they are, and what makes a tensor fit to be one."""

import difflib
import logging
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..common.failures import BadWeightError
from . import quantisation
from .names import is_beside_text, text_name, unwrapped
from .regions import Region, WeightSlice

logger = logging.getLogger(__name__)

_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_STALE_BUFFER = re.compile(
    r"(^|\.)((\w+_)?inv_freq(_\w+)?|_?(cos|sin)(_k)?_cached?|(cos_sin|rope)_cache|max_seq_len_cached|freqs_cis"
    r"|(rotary_emb|rope)\.(cos|sin|freqs)|position_ids|token_type_ids|(causal|attention|attn)_mask|masked_bias"
    r"|(self_)?(attn|attention)\.(bias|mask))$"
)
"""Tables and masks that follow from the config, and that older code saved with the weights."""
_SCORING_HEAD = re.compile(r"(^|\.)(score|classifier|(v|value|reward)_head)\.")
_UNTIE = "to use both, start the engine with config={'tie_word_embeddings': False}"


@dataclass(frozen=True, eq=False)
class Shard:
    """A slice of a weight, with its start in each dimension of the Hugging Face tensor."""

    tensor: torch.Tensor
    offsets: Sequence[int]


@dataclass(frozen=True)
class Manifest:
    """The weights of a model, by the names that a live text-only transformers model gives them."""

    shapes: dict[str, tuple[int, ...]]
    tied: dict[str, str]
    """Second names of weights, such as a head that is the embedding."""
    dtype: torch.dtype
    renames: tuple[tuple[str, str], ...] = ()
    """Patterns and their replacements, which are applied in order to a name until it is known."""
    ignored: tuple[str, ...] = ()
    """Patterns of what checkpoints hold beside the weights."""
    in_fp32: frozenset[str] = frozenset()
    """The weights that are held in fp32 although `dtype` is narrower."""
    inputs_first: frozenset[str] = frozenset()
    """The matrices that are held as (in, out), and not as (out, in)."""
    either_way: frozenset[str] = frozenset()
    """The matrices that some checkpoints hold transposed, which only their shape shows."""
    rearranged: tuple[str, ...] = ()
    """Patterns of what transformers splits or rearranges as it loads a checkpoint, which the engine does not."""
    buffers: frozenset[str] = frozenset()
    """The weights that a transformers model holds as buffers, and not as parameters."""
    optional: frozenset[str] = frozenset()
    """The weights of an MTP head. They keep their values if an update lacks them."""

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for name, shape in self.shapes.items() if name not in self.optional)

    def first_name(self, name: str) -> str:
        return self.tied.get(name, name)

    def dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if self.first_name(name) in self.in_fp32 else self.dtype

    def locate(self, given: str) -> WeightSlice | None:
        """What a name stands for: a whole weight, or one expert's part of it. Gives None for what is no weight."""
        return found[0] if (found := self._find(given)) else None

    def _find(self, given: str) -> tuple[WeightSlice, tuple[int, ...]] | None:
        """The slice, and the shape of a tensor of that name."""
        name, renames = unwrapped(str(given)), iter(self.renames)
        while not (found := self._whole(name) or self._one_expert(name)):
            if any(re.search(pattern, name) for pattern in self.ignored):
                return None
            if (inner := text_name(name)) != name:
                name = inner
                continue
            if (rename := next(renames, None)) is None:
                if _STALE_BUFFER.search(str(given)) or is_beside_text(unwrapped(str(given))):
                    return None
                raise BadWeightError(f"the model has no weight {given!r}{self._hint(str(given), name)}")
            name = re.sub(*rename, name)
        return found

    def _hint(self, unknown: str, renamed: str) -> str:
        if any(re.search(pattern, name) for pattern in self.rearranged for name in (unknown, renamed)):
            return (
                ", which transformers splits or rearranges as it loads it; load the model in transformers, and give "
                "it to update_weights of an engine with loader='empty', or save it with save_original_format=False"
            )
        if re.search(r"_proj_(blocks|scales)$", unknown):
            return ", which is in MXFP4; load the model with Mxfp4Config(dequantize=True), and send those weights"
        if _SCORING_HEAD.search(unknown):
            return (
                ", which is the head of a reward model, a critic or a classifier; the engine runs only causal "
                "language models, so give it the policy, and run this model in transformers"
            )
        near = difflib.get_close_matches(text_name(unwrapped(unknown)), self.shapes, n=1)
        return f" (nearest: {near[0]!r})" if near else ""

    def _whole(self, name: str) -> tuple[WeightSlice, tuple[int, ...]] | None:
        shape = self.shapes.get(self.first_name(name))
        return None if shape is None else (WeightSlice(name, Region.whole(shape)), shape)

    def _one_expert(self, name: str) -> tuple[WeightSlice, tuple[int, ...]] | None:
        if not (match := _ONE_EXPERT.fullmatch(name)):
            return None
        expert, kind = int(match[2]), match[3]
        fused = f"{match[1]}.{'down' if kind == 'down' else 'gate_up'}_proj"
        if fused not in self.shapes or expert >= self.shapes[fused][0]:
            return None
        _, height, width = self.shapes[fused]
        shape = (height if kind == "down" else height // 2, width)
        return WeightSlice(fused, Region((expert, shape[0] if kind == "up" else 0, 0), (1, *shape))), shape

    def identify_at_load(self, item: Any) -> tuple[WeightSlice, torch.Tensor] | None:
        """As `identify`, but an optional weight that does not fit is passed over."""
        try:
            return self.identify(item)
        except BadWeightError as error:
            match item:
                case (str(name), _) if (piece := self.locate(name)) and piece.name in self.optional:
                    logger.warning("the MTP head cannot be used: %s", error)
                    return None
            raise

    def without_optional(self) -> "Manifest":
        shapes = {name: shape for name, shape in self.shapes.items() if name not in self.optional}
        return replace(self, shapes=shapes, optional=frozenset())

    def identify(self, item: Any) -> tuple[WeightSlice, torch.Tensor] | None:
        """Check one `(name, tensor)` from a loader or a source. Gives None for what is no weight."""
        if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
            raise BadWeightError(f"expected (name, tensor) pairs, but got a {type(item).__name__}")
        if (found := self._find(item[0])) is None:
            return None
        (piece, shape), name, value = found, unwrapped(item[0]), item[1]
        tensor = value.tensor if isinstance(value, Shard) else value
        if not isinstance(tensor, torch.Tensor):
            raise BadWeightError(f"{name} is a {type(tensor).__name__}, not a tensor")
        quantisation.refuse_in_tensor(name, tensor)
        if hasattr(tensor, "placements"):
            raise BadWeightError(f"{name} is a DTensor; pass its full_tensor(), or the module that it belongs to")
        if tensor is value and tensor.shape != shape:
            if piece.name in self.either_way and tensor.ndim > 1 and tensor.mT.shape == shape:
                tensor = tensor.mT
            elif not tensor.ndim and shape == (1,):  # which is how a scalar is held
                tensor = tensor[None]
        lacking = len(piece.region.shape) - len(shape)
        if isinstance(value, Shard):
            region = Region(tuple(map(operator.index, value.offsets)), tuple(tensor.shape))
            same_ndim = len(region.offsets) == len(region.shape) == len(shape)
            if not same_ndim or region.overlap(Region.whole(shape)) != region:
                shard = f"a shard of shape {region.shape} at {region.offsets}"
                raise BadWeightError(f"{shard} does not fit in {name} {shape}")
            offsets = tuple(map(operator.add, piece.region.offsets, (0,) * lacking + region.offsets))
            piece = WeightSlice(piece.name, Region(offsets, (1,) * lacking + region.shape))
        elif tuple(tensor.shape) != shape:
            raise BadWeightError(f"{name} has shape {tuple(tensor.shape)}, but the model needs {shape}")
        return piece, tensor.detach()[None] if lacking else tensor.detach()

    def require_tied(
        self, alias: str, ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor], remedy: str = _UNTIE
    ) -> None:
        """Compares what was given under a tied weight's second name with what was given under its first."""
        if len(ours) != len(theirs) or not all(map(_equal, ours, theirs)):
            raise BadWeightError(f"{alias} differs from {self.tied[alias]}, but the config ties them; {remedy}")


def _equal(tensor: torch.Tensor, twin: torch.Tensor) -> bool:
    ours, theirs = ((x.data_ptr(), x.shape, x.stride(), x.dtype) for x in (tensor, twin))
    return ours == theirs or torch.equal(tensor.to(twin), twin)


def require_finite(named: Iterable[tuple[str, torch.Tensor]], dtype_of: Callable[[str], torch.dtype]) -> None:
    """Refuse tensors that hold NaN or infinity, or would once they are cast to the dtype that their name has."""
    extremes: dict[tuple[torch.device, torch.dtype], list[tuple[str, torch.Tensor]]] = {}
    for name, tensor in named:
        if tensor.is_meta:
            raise BadWeightError(f"{name} is on the meta device and holds no values")
        if tensor.numel():
            extremes.setdefault((tensor.device, dtype_of(name)), []).extend((name, end) for end in tensor.aminmax())
    for (_, dtype), found in extremes.items():
        finite = torch.stack([end for _, end in found]).to(dtype).isfinite().tolist()
        if not all(finite):
            name, value = found[finite.index(False)]
            raise BadWeightError(f"{name} holds {value.item():g}, which is not finite in {dtype}")
