"""A source for trainers that hand over a LoRA adapter's tensors, and not the module that holds them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from ..common.failures import BadWeightError
from ..weights.adapter import Adapter, require_plain_lora
from ..weights.manifest import Manifest, Shard, require_finite
from ..weights.names import unwrapped_in_checkpoint
from ..weights.regions import WeightSlice


@dataclass(frozen=True, eq=False, repr=False)
class LoraSource:
    """The weights `base`, with `adapter` merged into them as they are sent. Neither is changed.

    `adapter` is what PEFT's `get_peft_model_state_dict` returns, and `config` is its `LoraConfig`, or that as a
    mapping. The merge runs in fp32 on `device`, and by default where each weight of `base` is.
    """

    base: Mapping[str, Any] | Iterable[tuple[str, Any]]
    adapter: Mapping[str, torch.Tensor]
    config: Any
    _: KW_ONLY
    device: torch.device | str | None = None


def merged_weights(source: LoraSource, manifest: Manifest) -> Iterator[tuple[str, Any]]:
    """The adapter is checked at once, and the base as it is read."""
    settings = source.config.to_dict() if hasattr(source.config, "to_dict") else source.config
    if not isinstance(settings, Mapping):
        raise BadWeightError(f"the adapter's config must be a LoraConfig or a mapping, not a {type(settings).__name__}")
    require_plain_lora(settings)
    if "lora_alpha" not in settings:
        raise BadWeightError("the adapter's config has no lora_alpha")
    tensors = _adapter_tensors(source.adapter)
    require_finite(tensors.items(), lambda _: torch.float32)
    adapter = Adapter(settings, tensors, manifest)
    adapter.require_tied("use PEFT's ensure_weight_tying=True")
    device = None if source.device is None else torch.device(source.device)
    base = iter(source.base.items() if isinstance(source.base, Mapping) else source.base)

    def weights() -> Iterator[tuple[str, Any]]:
        for name, value in base:
            found = manifest.identify((unwrapped_in_checkpoint(name).replace(".base_layer.", "."), value))
            if found and found[0].name not in adapter.saved:
                yield merged(*found)
        for name, given in adapter.saved.items():
            if found := manifest.identify((name, tensors[given])):
                yield merged(*found)

    def merged(piece: WeightSlice, tensor: torch.Tensor) -> tuple[str, Shard]:
        return piece.name, Shard(adapter.merge(piece, tensor, device)[1], piece.region.offsets)

    return weights()


def _adapter_tensors(given: Any) -> dict[str, torch.Tensor]:
    if not isinstance(given, Mapping):
        raise BadWeightError(f"the adapter must be a mapping that holds its tensors, but is {given!r:.80}")
    if not given:
        raise BadWeightError("the adapter is empty; PEFT 0.21 gives verl an empty one under FSDP1, and 0.22 does not")
    for name, tensor in given.items():
        if not isinstance(tensor, torch.Tensor) or hasattr(tensor, "placements"):
            raise BadWeightError(f"the adapter's {name} is a {type(tensor).__name__}; pass a whole, plain tensor")
    return {unwrapped_in_checkpoint(name): tensor.detach() for name, tensor in given.items()}
