"""The weights that a module's forward pass amounts to, once wrappers are seen through and adapters applied."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ...common.failures import BadWeightError
from ...weights import peft_layers, quantisation
from ...weights.lora import Delta, factors, merge_into
from ...weights.names import TEXT_MODELS, TORCH_WRAPPERS
from ...weights.regions import Region
from .storage import Storage, Stored


class Lora(NamedTuple):
    scale: float
    a: Stored
    b: Stored
    transposed: bool


class Weight(NamedTuple):
    base: Stored
    adapters: tuple[Lora, ...] = ()
    merged_dtype: torch.dtype = torch.float32
    is_buffer: bool = False

    @property
    def parts(self) -> list[Stored]:
        return [self.base, *(factor for lora in self.adapters for factor in (lora.a, lora.b))]

    @property
    def is_split(self) -> bool:
        return any(part.groups for part in self.parts)

    @property
    def dtype(self) -> torch.dtype:
        return self.merged_dtype if self.adapters else self.base.local.dtype

    def deltas(self) -> Iterator[Delta]:
        """A collective call, if a factor is split."""
        for scale, a, b, transposed in self.adapters:
            left, right = factors(a.gather(), b.gather(), self.base.shape, transposed)
            yield Delta(Region.whole(self.base.shape), scale, left, right)

    def blocks(self, height: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Runs of `height` rows with the adapters merged in, each with the index of its first row."""
        deltas, whole = list(self.deltas()), Region.whole(self.base.shape)
        for start in range(0, self.base.shape[0], height):
            stop = min(start + height, self.base.shape[0])
            block = self.base.rows(start, stop).to(self.dtype, copy=not self.base.groups)
            if self.merged_dtype != torch.float32 and not block.is_cuda and torch.cuda.is_initialized():
                block = block.cuda()  # an offloaded weight must get the bits that the forward pass gives it
            merge_into(block, whole.rows(start, stop - start), deltas)
            yield start, block


def weights_of(module: Any, storage: Storage) -> dict[str, Weight]:
    """By their paths from `module`. Of a multimodal wrapper, only the text model's and the head's."""
    classes = peft_layers.class_names(module)
    kind = classes[0]
    quantisation.refuse_in_module(module)
    is_layer = peft_layers.TUNER_LAYER in classes
    is_foreign = kind.startswith("peft.tuners.") and kind.split(".")[2] not in ("lora", "mixed")
    if is_foreign or (is_layer and kind not in peft_layers.MERGEABLE):
        raise BadWeightError(f"{kind} cannot be merged; only LoRA on linears, embeddings and experts can")

    # Towers for images and audio are not looked into, so they may be quantised or have any kind of adapter.
    has_towers = hasattr(vars(module).get("config"), "text_config") and module._modules.keys() & TEXT_MODELS
    found = {} if has_towers else _own_weights(module, storage)
    for name, child in module._modules.items():
        if child is not None and (not has_towers or name in (*TEXT_MODELS, "lm_head")):
            is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
            prefix = "" if is_ddp or name in TORCH_WRAPPERS else f"{name}."
            found |= {prefix + path: weight for path, weight in weights_of(child, storage).items()}
    if is_layer:
        return _with_lora(module, found, kind == peft_layers.EMBEDDING)
    if "peft.utils.other.ModulesToSaveWrapper" in classes:
        active = [] if module.disable_adapters else module.active_adapters
        copied = active and all(name in module.modules_to_save for name in active)
        return under(f"modules_to_save.{active[0]}." if copied else "original_module.", found)
    return found


def _own_weights(module: nn.Module, storage: Storage) -> dict[str, Weight]:
    """Some models keep learnt state in buffers, such as the bias that balances a router."""
    found = {name: Weight(stored) for name, stored in storage.of(module).items()}
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        if name not in module._non_persistent_buffers_set:
            found[name] = Weight(storage.stored(buffer, buffer.device), is_buffer=True)
    return found


def under(prefix: str, weights: dict[str, Weight]) -> dict[str, Weight]:
    return {path.removeprefix(prefix): weight for path, weight in weights.items() if path.startswith(prefix)}


def _with_lora(layer: Any, found: dict[str, Weight], is_embedding: bool) -> dict[str, Weight]:
    if layer.disable_adapters:  # the layer's next forward pass takes out whatever was merged
        names, sign = layer.merged_adapters, -1
    else:
        names, sign = [] if layer.merged else layer.active_adapters, 1
    path = "lora_embedding_{}.{}" if is_embedding else "lora_{}.{}.weight"
    weights, target = under("base_layer.", found), peft_layers.adapted_parameter(layer)
    base = weights[target].base
    transposed = peft_layers.is_transposed(layer, len(base.shape))
    if layer.merged and base.has_copy:
        raise BadWeightError(
            "an adapter is merged into a gathered copy of a sharded weight; "
            "call update_weights outside the gather and without merge_adapter, since it does both itself"
        )
    for name in names:
        if path.format("A", name) not in found:
            continue
        if feature := peft_layers.unmergeable_feature(layer, name):
            raise BadWeightError(f"the adapter {name!r} uses {feature}, but only plain LoRA can be merged")
        a, b = (found[path.format(factor, name)].base for factor in "AB")
        if a.shape[-1] * b.shape[0] != math.prod(base.shape[-2:]) or a.shape[0] != b.shape[-1]:
            raise BadWeightError(
                f"the adapter {name!r} has factors of shapes {a.shape} and {b.shape}, which do not make a weight "
                f"of shape {base.shape}; if they are split among ranks, they must be DTensors"
            )
        lora = Lora(sign * layer.scaling[name], a, b, transposed)
        weights[target] = Weight(base, (*weights[target].adapters, lora))
    return weights
