"""Picks the policy out of a trainer's module, and streams its weights."""

import math
from collections.abc import Generator

import torch
from torch import nn

from ...common.failures import BadWeightError
from ...weights.arithmetic import alignment_of
from ...weights.coverage import require_covered
from ...weights.lora import scaled_factors
from ...weights.manifest import Manifest, Shard
from ...weights.names import text_name
from ...weights.settings import Settings
from .configs import requiring_same_maths, settings_of
from .layers import Weight, under, weights_of
from .storage import Storage

_TIE_OR_UNTIE = (
    "tie them in the trainer too (in PEFT, with ensure_weight_tying=True), "
    "or start the engine with config={'tie_word_embeddings': False} and loader='empty'"
)


class ModuleWeights:
    """The policy's weights by their Hugging Face names, for one update. Only `stream` makes collective calls."""

    def __init__(
        self, module: nn.Module, manifest: Manifest, settings: Settings | None = None, partial: bool = False
    ) -> None:
        """`settings` are the engine's, which the policy's config must agree with."""
        weights = weights_of(module, Storage(module))
        path, parts = _find_policy(weights, manifest), set(map(_part, (*manifest.shapes, *manifest.tied)))
        # A value head may have been added beside the model's own parts.
        named = {text_name(name): weight for name, weight in under(path, weights).items()}
        self._weights = {
            name: weight
            for name, weight in named.items()
            if (name in manifest.shapes if weight.is_buffer else _part(name) in parts)
        }
        with requiring_same_maths(settings_of(module, path, parts), settings):
            for name, weight in list(self._weights.items()):
                blank = torch.empty(weight.base.shape, dtype=weight.base.local.dtype, device="meta")
                if not manifest.identify((name, blank)):
                    del self._weights[name]
            if not partial:
                require_covered(manifest, filter(None, map(manifest.locate, self._weights)))
        for alias, name in manifest.tied.items():
            if alias in self._weights and name in self._weights:
                manifest.require_tied(alias, *_comparable(self._weights.pop(alias), self._weights[name]), _TIE_OR_UNTIE)
        self.alignment = alignment_of(module, path)
        if self.alignment:
            self._weights = {name: x._replace(merged_dtype=manifest.dtype) for name, x in self._weights.items()}
        self.dtype = next(iter(self._weights.values())).base.local.dtype if self._weights else manifest.dtype
        self.pieces = sorted(filter(None, map(manifest.locate, self._weights)))
        self.collective = any(weight.is_split for weight in self._weights.values())
        """Whether every rank must read the whole stream for any of them to get through it."""
        self.plain: list[tuple[str, torch.Tensor]] | None = None
        """All the weights, if none needs gathering or merging."""
        if not (self.collective or any(weight.adapters for weight in self._weights.values())):
            self.plain = [(name, weight.base.gather()) for name, weight in self._weights.items()]

    def held(self) -> list[tuple[str, torch.Tensor]]:
        """The values that this rank holds itself."""
        return [
            (name if part is weight.base else f"a LoRA factor of {name}", part.local)
            for name, weight in self._weights.items()
            for part in weight.parts
        ]

    def stream(self, batch_bytes: int) -> Generator[tuple[str, torch.Tensor | Shard]]:
        """Each item is valid until the next is asked for. All ranks must give the same `batch_bytes`."""
        largest = max(math.prod(w.base.shape) * w.base.local.element_size() for w in self._weights.values())
        # Alive at once are the block that the reader has, the next one, its fp32 copy, and the LoRA factors.
        block_bytes = min(batch_bytes, largest) // 4
        for name, weight in self._weights.items():
            if not (weight.is_split or weight.adapters):
                yield name, weight.base.gather()
                continue
            rows, *others = weight.base.shape
            height = max(block_bytes // (math.prod(others) * weight.dtype.itemsize), 1)
            for start, block in weight.blocks(height):
                yield name, block if height >= rows else Shard(block, (start, *[0] * len(others)))


def _find_policy(weights: dict[str, Weight], manifest: Manifest) -> str:
    """The path with the most of the model's names under it."""
    known = manifest.shapes.keys() | manifest.tied.keys()
    matches: dict[str, dict[str, Weight]] = {}
    for path, weight in weights.items():
        for cut in (0, *(index + 1 for index, letter in enumerate(path) if letter == ".")):
            if (name := text_name(path[cut:])) in known:
                matches.setdefault(path[:cut], {})[name] = weight
    if not matches:
        raise BadWeightError(f"the module holds none of the model's weights, such as {next(iter(manifest.shapes))}")
    # A trainer's own module may call the policy what a wrapper calls its text model, so the longer path wins a tie.
    best = max(matches, key=lambda prefix: (len(matches[prefix]), len(prefix)))
    for prefix, found in matches.items():
        # A critic has the policy's layers too, but lacks its head.
        if found != matches[best] and set(map(_part, found)) >= set(map(_part, matches[best])):
            paths = " and ".join(repr(path.rstrip(".")) for path in (best, prefix))
            raise BadWeightError(f"the module holds more than one policy, at {paths}; pass the one to sample from")
    parts, present = set(map(_part, known - manifest.optional)), set(map(_part, under(best, weights)))
    if "score" in present and not parts <= present:
        raise BadWeightError("the module has a `score` head and no language head; pass the policy, not the critic")
    return best


def _part(name: str) -> str:
    return name.partition(".")[0]


def _comparable(one: Weight, other: Weight) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Tensors that are equal if the weights are. No collective call is made, so split weights must be split alike."""
    if one == other:
        return [], []
    if one.is_split or other.is_split:
        ours, theirs = one.base, other.base
        alike = (ours.regions, ours.groups, one.adapters) == (theirs.regions, theirs.groups, other.adapters)
        return ([ours.local], [theirs.local]) if alike else ([ours.local], [])
    return [one.base.gather(), *scaled_factors(one.deltas())], [other.base.gather(), *scaled_factors(other.deltas())]
