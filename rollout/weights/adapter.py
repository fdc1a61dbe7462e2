"""A PEFT adapter's tensors and settings, and what they do to the base model's weights."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from ..common.failures import BadWeightError
from .lora import Delta, factors, merge_into, scaled_factors
from .manifest import Manifest
from .names import text_name
from .regions import WeightSlice

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_VARIANTS = re.compile(
    r"use_(?!rslora)\w+|(?!eva_|megatron_|runtime_)\w+_config"
    r"|lora_bias|layer_replication|alora_invocation_tokens|trainable_token_indices"
)
"""The settings that make an adapter more than `B @ A` added to a weight."""
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""Other values of `init_lora_weights`, such as PiSSA, alter the base model."""


class Adapter:
    """`tensors` has the names that PEFT saves, without its prefix. `settings` has passed `require_plain_lora`."""

    def __init__(self, settings: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], manifest: Manifest) -> None:
        self._settings, self._tensors, self._manifest = settings, tensors, manifest
        self._deltas: dict[str, list[Delta]] = {}
        self.saved: dict[str, str] = {}
        """For each of the model's weights that the adapter replaces whole, the name of that tensor."""
        pairs: dict[tuple[str, bool], dict[str, torch.Tensor]] = {}
        for name, tensor in tensors.items():
            if match := _FACTOR.fullmatch(name):
                pairs.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor
            else:
                self._add_saved(name, tensor.shape)
        for (module, is_embedding), pair in pairs.items():
            if len(pair) < 2:
                raise BadWeightError(f"{module} has only one of its two LoRA factors")
            self._add_delta(module, is_embedding, pair["A"], pair["B"])

    def require_tied(self, remedy: str) -> None:
        for alias, first in self._manifest.tied.items():
            self._manifest.require_tied(alias, self._changes(alias), self._changes(first), remedy)

    def merge(
        self, piece: WeightSlice, tensor: torch.Tensor, device: torch.device | None = None
    ) -> tuple[WeightSlice, torch.Tensor]:
        """What the adapter changes comes back as a copy in fp32, on `device` if one is given."""
        if deltas := [delta for delta in self._deltas.get(piece.name, ()) if delta.region.overlap(piece.region).size]:
            moved = tensor.to(device or tensor.device)  # before it is widened, so that fewer bytes move
            merge_into(tensor := moved.to(torch.float32, copy=True), piece.region, deltas)
        return piece, tensor

    def _add_saved(self, name: str, shape: torch.Size) -> None:
        if (piece := self._manifest.locate(name.replace(".base_layer.", "."))) is None:
            return
        needed = piece.region.shape
        if len(shape) == 2 and shape[0] != needed[0] and shape[1:] == needed[1:]:
            raise BadWeightError(
                f"{name} has {shape[0]} rows, but the config gives it {needed[0]}; "
                f"if the vocabulary was resized, pass config={{'vocab_size': {shape[0]}}}"
            )
        self.saved[piece.name] = name

    def _add_delta(self, module: str, is_embedding: bool, a: torch.Tensor, b: torch.Tensor) -> None:
        module = module.replace(".base_layer", "")  # PEFT nests one wrapper for each parameter of a module
        name = self._fused_experts(module, a, b) or f"{module}.weight"
        if (piece := self._manifest.locate(name)) is None:  # as for a vision tower
            return
        if a.ndim > 2:
            raise BadWeightError(f"{module} is a convolution; only LoRA on linears, embeddings and experts is merged")
        # PEFT goes by the layer too, whatever `fan_in_fan_out` says.
        transposed = is_embedding or piece.name in self._manifest.inputs_first
        left, right = factors(a, b, piece.region.shape, transposed)
        rank = left.shape[-1]
        if (*left.shape[:-1], right.shape[-1]) != piece.region.shape or right.shape[-2] != rank:
            shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
            raise BadWeightError(f"LoRA factors of shapes {shapes} do not fit {name} {piece.region.shape}")
        is_parameter = any(f".{name}".endswith(f".{end}") for end in self._settings.get("target_parameters") or ())
        patterns = (self._settings.get("alpha_pattern") or {}).items()
        target = name if is_parameter else module
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", target))
        divisor = math.sqrt(rank) if self._settings.get("use_rslora") else rank
        scale = next(alphas, self._settings["lora_alpha"]) / divisor
        delta = Delta(piece.region, scale, left.contiguous(), right.contiguous())
        self._deltas.setdefault(piece.name, []).append(delta)

    def _fused_experts(self, module: str, a: torch.Tensor, b: torch.Tensor) -> str | None:
        """The file does not say which of a module's stacks of experts a pair of factors is for, but its shapes do."""
        if not module.endswith(".experts"):
            return None
        manifest, prefix, outputs_first = self._manifest, f"{text_name(module)}.", (len(b), len(a.T))
        fitting = [
            f"{module}.{name.removeprefix(prefix)}"
            for name, shape in manifest.shapes.items()
            if name.startswith(prefix) and shape[1:] == outputs_first[:: -1 if name in manifest.inputs_first else 1]
        ]
        if len(fitting) != 1:
            raise BadWeightError(f"LoRA factors {tuple(a.shape)} and {tuple(b.shape)} fit no fused experts in {module}")
        return fitting[0]

    def _changes(self, name: str) -> list[torch.Tensor]:
        saved = [self._tensors[self.saved[name]]] if name in self.saved else []
        return saved + scaled_factors(self._deltas.get(name, ()))


def require_plain_lora(settings: Mapping[str, Any]) -> None:
    unusual = [name for name, value in settings.items() if value and _VARIANTS.fullmatch(name)]
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unusual = [f"init_lora_weights={settings['init_lora_weights']!r}"]
    if settings.get("peft_type") != "LORA":
        unusual = [f"peft_type={settings.get('peft_type')!r}"]
    if unusual:
        raise BadWeightError(
            f"the adapter uses {unusual[0]}, but only plain LoRA can be merged; "
            "save the result of PEFT's merge_and_unload and load that"
        )
