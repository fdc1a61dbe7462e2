"""What the weights of a transformers model are called, in the model and in its checkpoints."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from ....weights.regions import Region
from ....weights.store import Layout, ShardSpec
from .meta_model import MetaModel, UnsupportedError

_EXPERT = re.compile(r"experts\.\*\.(\w+)\.weight")
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def unsplit_layout(meta_model: MetaModel, dtype: torch.dtype) -> Layout:
    model, firsts, stored, tied = meta_model.module, dict[int, str](), {}, {}
    in_fp32 = [] if dtype == torch.float32 else list(model._get_dtype_plan(dtype))
    for name, weight in meta_model.weights.items():
        if not (weight.ndim and weight.is_floating_point()):
            raise UnsupportedError(f"its weight {name} is a scalar or holds integers")
        if any(re.search(pattern, name) for pattern in in_fp32):
            raise UnsupportedError(f"its weight {name} must stay in fp32, so it needs dtype='float32'")
        if (first := firsts.setdefault(id(weight), name)) == name:
            stored[name] = [ShardSpec(name, tuple(weight.shape), Region.whole(weight.shape))]
        else:
            tied[name] = first
    computed = [re.escape(name) + "$" for name, _ in model.named_buffers() if name not in meta_model.weights]
    # Unanchored, GPT-2's "attn.bias" would also take "c_attn.bias".
    spare = [rf"\b(?:{pattern})" for pattern in sorted(model._keys_to_ignore_on_load_unexpected or ())]
    renames = [rename for step in get_model_conversion_mapping(model) for rename in _renames(step, list(stored))]
    renames.append(("^", f"{model.base_model_prefix}."))
    return Layout(stored, frozenset(), tied, tuple(renames), (*computed, *spare))


def _renames(step: Any, names: list[str]) -> Iterator[tuple[str, str]]:
    """One step of transformers' conversion on loading. What else it would convert fails to load, by name."""
    sources, target = step.source_patterns, step.target_patterns[0]
    operations = {type(operation).__name__ for operation in getattr(step, "operations", ())}
    if not operations:
        yield from ((source.replace("*.", r".*\."), target) for source in sources)
    elif operations <= {"MergeModulelist", "Concatenate"} and all(map(_EXPERT.search, sources)):
        for source, part in zip(sources, _FUSED.get(target.rpartition(".")[2], ()), strict=False):
            yield rf"(experts\.\d+)\.{_EXPERT.findall(source)[0]}\.", rf"\1.{part}."
    elif name := next(filter(step.compiled_sources.search, names), None):
        raise UnsupportedError(f"its checkpoints hold {name} in another arrangement under the same name")
