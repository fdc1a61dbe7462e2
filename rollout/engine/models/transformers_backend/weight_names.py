"""What the weights of a transformers model are called, in the model and in its checkpoints."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from ....weights.names import text_name
from ....weights.regions import Region
from ....weights.store import Layout, ShardSpec
from .meta_model import MetaModel
from .refusals import UnsupportedError

_EXPERT = re.compile(r"experts\.\*\.(\w+)\.weight")
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def unsplit_layout(meta_model: MetaModel, dtype: torch.dtype) -> Layout:
    model, firsts, stored, tied = meta_model.module, dict[int, str](), {}, {}
    for name, weight in meta_model.weights.items():
        if not weight.is_floating_point():
            raise UnsupportedError(f"its weight {name} holds integers")
        if (first := firsts.setdefault(id(weight), name)) == name:
            shape = tuple(weight.shape) or (1,)
            stored[name] = [ShardSpec(name, shape, Region.whole(shape))]
        else:
            tied[name] = first
    buffers = (text_name(path) for path, _ in model.named_buffers())
    computed = [re.escape(name) + "$" for name in buffers if name not in meta_model.weights]
    # Unanchored, GPT-2's "attn.bias" would also take "c_attn.bias".
    spare = [rf"\b(?:{pattern})" for pattern in sorted(model._keys_to_ignore_on_load_unexpected or ())]
    steps = get_model_conversion_mapping(model)
    either_way = frozenset(name for step in filter(_goes_by_shape, steps) for name in _matching(step, stored))
    renames = [*(rename for step in steps for rename in _renames(step)), ("^", f"{model.base_model_prefix}.")]
    beyond_us = [step for step in steps if not (_renames(step) or _goes_by_shape(step))]
    if clash := next((name for step in beyond_us for name in _matching(step, stored)), None):
        raise UnsupportedError(f"its checkpoints hold {clash} in another arrangement under the same name")
    return Layout(
        stored,
        interleaved=frozenset(),
        tied=tied,
        renames=tuple(renames),
        ignored=(*computed, *spare),
        in_fp32=_in_fp32(meta_model, dtype),
        inputs_first=_inputs_first(model),
        either_way=either_way,
        rearranged=tuple(_as_regex(source) for step in beyond_us for source in step.source_patterns),
        buffers=frozenset(name for name in stored if not isinstance(meta_model.weights[name], torch.nn.Parameter)),
    )


def _in_fp32(meta_model: MetaModel, dtype: torch.dtype) -> frozenset[str]:
    """Those that `from_pretrained` would not narrow: the class lists them, or its code makes them in fp32."""
    listed = [pattern.replace("*", ".*") for pattern in meta_model.module._get_dtype_plan(dtype)]
    return frozenset(
        name
        for name, weight in meta_model.weights.items()
        if weight.dtype == torch.float32 or any(re.search(pattern, name) for pattern in listed)
    )


def _inputs_first(model: torch.nn.Module) -> frozenset[str]:
    return frozenset(
        text_name(name)
        for path, module in model.named_modules()
        if isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        for name, _ in module.named_parameters(path)
    )


def _goes_by_shape(step: Any) -> bool:
    """Whether all that a step does is to transpose a tensor whose shape does not fit."""
    return [getattr(operation, "check_dims", False) for operation in getattr(step, "operations", ())] == [True]


def _matching(step: Any, names: Iterable[str]) -> Iterator[str]:
    return filter(step.compiled_sources.search, names)


def _renames(step: Any) -> list[tuple[str, str]]:
    """One step of transformers' conversion on loading. There are none if names cannot express it."""
    sources, target = step.source_patterns, step.target_patterns[0]
    operations = {type(operation).__name__ for operation in getattr(step, "operations", ())}
    if not operations:
        return [(_as_regex(source), target) for source in sources]
    if not (operations <= {"MergeModulelist", "Concatenate"} and all(map(_EXPERT.search, sources))):
        return []
    parts = zip(sources, _FUSED.get(target.rpartition(".")[2], ()), strict=False)
    return [(rf"(experts\.\d+)\.{_EXPERT.findall(source)[0]}\.", rf"\1.{part}.") for source, part in parts]


def _as_regex(source: str) -> str:
    return source.replace("*.", r".*\.")
