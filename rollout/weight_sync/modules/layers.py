"""The weights that a module's forward pass amounts to, once wrappers are seen through and adapters applied."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ...common.failures import BadWeightError
from ...weights.manifest import WRAPPED
from .storage import Storage, Stored

_LINEAR, _EMBEDDING, _PARAMETER = (f"peft.tuners.lora.layer.{name}" for name in ("Linear", "Embedding", "ParamWrapper"))


def factors_by_expert(a: torch.Tensor, b: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """PEFT packs all experts' factors into two matrices, each in another order. Gives them as two stacks."""
    return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)


class Lora(NamedTuple):
    scale: float
    a: Stored
    b: Stored
    transposed: bool
    experts: int = 0

    def factors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The two matrices whose product, scaled, is added to the weight; or two stacks, with a matrix per expert."""
        a, b = self.a.gather(), self.b.gather()
        if self.experts:
            a, b = factors_by_expert(a, b, self.experts)
        return (a.mT, b.mT) if self.transposed else (b, a)


class Weight(NamedTuple):
    base: Stored
    adapters: tuple[Lora, ...] = ()

    @property
    def parts(self) -> list[Stored]:
        return [self.base, *(factor for lora in self.adapters for factor in (lora.a, lora.b))]

    @property
    def is_split(self) -> bool:
        return any(part.groups for part in self.parts)

    @property
    def dtype(self) -> torch.dtype:
        """A merge stays in fp32, so that its only rounding is the one to the engine's dtype."""
        return torch.float32 if self.adapters else self.base.local.dtype

    def blocks(self, height: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Runs of `height` rows, each with the index of its first."""
        factors = [(lora.scale, *lora.factors()) for lora in self.adapters]
        for start in range(0, self.base.shape[0], height):
            stop = min(start + height, self.base.shape[0])
            block = self.base.rows(start, stop).to(self.dtype, copy=not self.base.groups)
            for scale, left, right in factors:
                if block.ndim == 3:
                    block.baddbmm_(left[start:stop].to(block), right[start:stop].to(block), alpha=scale)
                else:
                    block.addmm_(left[start:stop].to(block), right.to(block), alpha=scale)
            yield start, block


def weights_of(module: Any, storage: Storage) -> dict[str, Weight]:
    """By their paths from `module`."""
    # FSDP2 gives a module a subclass of its own making, which is passed over.
    classes = [f"{c.__module__}.{c.__name__}" for c in type(module).__mro__ if not hasattr(c, "_get_fsdp_state")]
    kind = classes[0]
    if vars(module).get("is_quantized") or any(map(_is_quantised, module._parameters.values())):
        raise BadWeightError(f"the trainer's {type(module).__name__} is quantised, which is not supported")
    is_layer = "peft.tuners.tuners_utils.BaseTunerLayer" in classes
    is_foreign = kind.startswith("peft.tuners.") and kind.split(".")[2] not in ("lora", "mixed")
    if is_foreign or (is_layer and kind not in (_LINEAR, _EMBEDDING, _PARAMETER)):
        raise BadWeightError(f"{kind} cannot be merged; only LoRA on linears, embeddings and experts can")

    found = {name: Weight(stored) for name, stored in storage.of(module).items()}
    for name, child in module._modules.items():
        if child is not None:
            is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
            prefix = "" if is_ddp or name in WRAPPED else f"{name}."
            found |= {prefix + path: weight for path, weight in weights_of(child, storage).items()}
    if is_layer:
        return _with_lora(module, found, kind == _EMBEDDING)
    if "peft.utils.other.ModulesToSaveWrapper" in classes:
        active = [] if module.disable_adapters else module.active_adapters
        copied = active and all(name in module.modules_to_save for name in active)
        return under(f"modules_to_save.{active[0]}." if copied else "original_module.", found)
    return found


def under(prefix: str, weights: dict[str, Weight]) -> dict[str, Weight]:
    return {path.removeprefix(prefix): weight for path, weight in weights.items() if path.startswith(prefix)}


def unwrapped(path: str) -> str:
    return ".".join(step for step in path.split(".") if step not in ("module", *WRAPPED))


def _is_quantised(parameter: Any) -> bool:
    """These two libraries' parameters can report an ordinary dtype."""
    return type(parameter).__module__.startswith(("bitsandbytes.", "torchao."))


def _with_lora(layer: Any, found: dict[str, Weight], is_embedding: bool) -> dict[str, Weight]:
    if layer.disable_adapters:  # the layer's next forward pass takes out whatever was merged
        names, sign = layer.merged_adapters, -1
    else:
        names, sign = [] if layer.merged else layer.active_adapters, 1
    path = "lora_embedding_{}.{}" if is_embedding else "lora_{}.{}.weight"
    own, target = under("base_layer.", found), vars(layer).get("parameter_name", "weight")
    base = own[target].base
    experts = base.shape[0] if len(base.shape) == 3 else 0
    # Some releases of PEFT take an expert's rows for its inputs.
    transposed = not vars(layer).get("_did_swap_in_out_features") if experts else is_embedding or layer.fan_in_fan_out
    if layer.merged and base.has_copy:
        raise BadWeightError(
            "an adapter is merged into a gathered copy of a sharded weight; "
            "call update_weights outside the gather and without merge_adapter, since it does both itself"
        )
    for name in names:
        if path.format("A", name) not in found:
            continue
        if feature := _unusual_feature(layer, name):
            raise BadWeightError(f"the adapter {name!r} uses {feature}, but only plain LoRA can be merged")
        a, b = (found[path.format(factor, name)].base for factor in "AB")
        if a.shape[-1] * b.shape[0] != math.prod(base.shape[-2:]) or a.shape[0] != b.shape[-1]:
            raise BadWeightError(
                f"the adapter {name!r} has factors of shapes {a.shape} and {b.shape}, which do not make a weight "
                f"of shape {base.shape}; if they are split among ranks, they must be DTensors"
            )
        lora = Lora(sign * layer.scaling[name], a, b, transposed, experts)
        own[target] = Weight(base, (*own[target].adapters, lora))
    return own


def _unusual_feature(layer: Any, name: str) -> str | None:
    """Older releases of PEFT lack some of these attributes."""
    if variant := getattr(layer, "lora_variant", {}).get(name):
        return type(variant).__name__
    return next((flag for flag in ("use_dora", "lora_bias") if getattr(layer, flag, {}).get(name)), None)
