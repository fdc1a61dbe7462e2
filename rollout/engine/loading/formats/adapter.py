"""A saved PEFT adapter, and what it does to its base model's weights."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ....common.failures import BadWeightError
from ....weights.lora import Delta, factors, merge_into, scaled_factors
from ....weights.manifest import Manifest
from ....weights.names import text_name
from ....weights.regions import WeightSlice
from ..checkpoint import ADAPTER_CONFIG, Checkpoint
from .entries import Entry, reading

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_VARIANTS = re.compile(
    r"use_(?!rslora)\w+|(?!eva_|megatron_|runtime_)\w+_config"
    r"|lora_bias|layer_replication|alora_invocation_tokens|trainable_token_indices"
)
"""The settings that make an adapter more than `B @ A` added to a weight."""
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""Other values of `init_lora_weights`, such as PiSSA, alter the base model."""
_HEAD = "lm_head.weight"


class Adapter:
    def __init__(self, home: Checkpoint, stored: Iterable[Entry], manifest: Manifest) -> None:
        if (settings := home.json(ADAPTER_CONFIG)) is None:
            raise BadWeightError(f"the adapter in {home.name} has no {ADAPTER_CONFIG}")
        with reading(Path(home.name, ADAPTER_CONFIG)):
            _require_plain_lora(settings)
        self._settings, self._manifest = settings, manifest
        self._deltas: dict[str, list[Delta]] = {}
        self._saved: dict[str, Entry] = {}
        """Weights that replace the base model's, by the model's names."""
        pairs: dict[tuple[str, bool], dict[str, Entry]] = {}
        if not (stored := list(stored)):
            raise BadWeightError(f"the adapter in {home.name} holds no weights")
        for entry in stored:
            if match := _FACTOR.fullmatch(entry.name):
                pairs.setdefault((match[1], bool(match[2])), {})[match[3]] = entry
            else:
                self._add_saved(entry)
        for (module, is_embedding), pair in pairs.items():
            with reading(next(iter(pair.values())).path):
                if len(pair) < 2:
                    raise BadWeightError(f"{module} has only one of its two LoRA factors")
                self._add_delta(module, is_embedding, pair["A"].tensor(), pair["B"].tensor())
        for alias, first in manifest.tied.items():
            remedy = f"pass config={{'tie_word_embeddings': False}} to use the adapter in {home.name}"
            manifest.require_tied(alias, self._changes(alias), self._changes(first), remedy)

    def over(self, base: Iterable[Entry], base_is_tied: bool) -> Iterator[Entry]:
        """The base model's weights, with those that the adapter saved in their place."""
        seen, embedding, shapes = set(self._saved), None, self._manifest.shapes
        for entry in base:
            with reading(entry.path):
                if (piece := self._manifest.locate(entry.name)) is None:
                    continue
            seen.add(piece.name)
            if piece.region.shape == shapes.get(_HEAD) and piece.name != _HEAD:
                saved = self._saved.get(piece.name)  # a module's saved copy is not what the head is tied to
                embedding = saved if saved and ".base_layer." in saved.name else entry
            if piece.name not in self._saved:
                yield entry
        yield from (entry._replace(name=name) for name, entry in self._saved.items())
        if base_is_tied and embedding and _HEAD not in seen:
            yield embedding._replace(name=_HEAD)

    def merge(self, piece: WeightSlice, tensor: torch.Tensor) -> tuple[WeightSlice, torch.Tensor]:
        if deltas := [delta for delta in self._deltas.get(piece.name, ()) if delta.region.overlap(piece.region).size]:
            merge_into(tensor := tensor.to(torch.float32, copy=True), piece.region, deltas)
        return piece, tensor

    def _add_saved(self, entry: Entry) -> None:
        with reading(entry.path):
            if (piece := self._manifest.locate(entry.name.replace(".base_layer.", "."))) is None:
                return
            shape, needed = entry.tensor().shape, piece.region.shape
            if len(shape) == 2 and shape[0] != needed[0] and shape[1:] == needed[1:]:
                raise BadWeightError(
                    f"{entry.name} has {shape[0]} rows, but the config gives it {needed[0]}; "
                    f"if the vocabulary was resized, pass config={{'vocab_size': {shape[0]}}}"
                )
        self._saved[piece.name] = entry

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
        saved = [self._saved[name].tensor()] if name in self._saved else []
        return saved + scaled_factors(self._deltas.get(name, ()))


def _require_plain_lora(settings: dict[str, Any]) -> None:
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
