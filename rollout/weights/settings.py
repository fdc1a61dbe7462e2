"""The fields of a model's config that decide its forward pass, and how two models differ in them.

A field that the config's class declares counts unless it is known to be harmless, so a new model errs towards refusal.
"""

import inspect
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .rope_settings import with_standard_rope

_HARMLESS = re.compile(
    "|".join(
        (
            r"^_|_version$|^(architectures|auto_map|name_or_path|id2label|label2id|problem_type)$",
            r"_token_ids?$|suppress_tokens$|^tie_|^summary_|^ignore_keys_|^keys_to_ignore_",
            # What a call returns, and how it is computed.
            r"^(use_cache|return_dict|output_(attentions|hidden_states|router_logits)|num_logits_to_keep)$",
            r"dtype$|_in_fp32$|_implementation$|_plan$|^(pretraining_tp|chunk_size_feed_forward)$",
            r"^(reorder_and_upcast_attn|gradient_checkpointing|(distributed|fusion|compile)_config)$",
            # What only training reads.
            r"dropout|pdrop$|layerdrop$|jitter|aux_loss|z_loss|initializer_|init_std$|(^|_)mtp_|^num_nextn_",
            # The config's constructor has turned these into `sliding_window` and `layer_types`.
            r"^(use_sliding_window|max_window_layers)$",
        )
    )
)
_NOT_HARMLESS = {("phimoe", "router_jitter_noise")}
"""This router also compares its scores with the noise's width, in evaluation too."""
_UNDECLARED = {"model_type", "head_dim", "is_causal", "rope_parameters", "per_layer_config"}
"""Models read these although their config's class may not declare them."""
_UNDECLARED_IN = {("mistral", "layer_types"), ("olmoe", "sliding_window")}
_SIZES = {"vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "mlp_only_layers"}
_LENGTH = "max_position_embeddings"

_WINDOW_ONLY = {"llama", "mistral", "ministral", "qwen2", "qwen2_moe", "qwen3", "smollm3", "gemma2"}
"""Their types of layer differ in nothing but the window. In others, having a window can decide on RoPE too."""
_SYNONYMS = {
    **dict.fromkeys(("mistral", "ministral"), "llama"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"), "gelu_pytorch_tanh"),
    "gelu_python": "gelu",
    "swish": "silu",
}


class Settings(NamedTuple):
    """Plain data, which is sent between processes."""

    fields: dict[str, Any]
    sizes: dict[str, Any]
    """The fields that only say which weights there are, and how large. For these the tensors decide."""
    extras: dict[str, Any]
    """Attributes that the config's class does not declare."""
    custom: bool
    """Whether the model has code from outside transformers, which may read the extras."""
    longest: float
    """No sequence is longer, so no wider window has any effect."""
    outer_type: str = ""
    """The `model_type` of the multimodal wrapper, or without one the text model's."""
    wrapper_counts: bool = False
    """Whether the wrapper is known to compute something other than its text model alone does."""


class Difference(NamedTuple):
    field: str
    one: Any
    other: Any


def forward_settings(config: Any) -> Settings:
    """Of a transformers config, or of the text config that it wraps."""
    outer_type, config = config.model_type, config.get_text_config(decoder=True)
    kind, aliases = config.model_type, config.attribute_map
    declared = {aliases.get(name, name) for name in _declared(type(config)) | _UNDECLARED}
    values = with_standard_rope(_values(config))

    def common(name: str) -> Any:
        return values.get(aliases.get(name, name))

    hidden, heads, length = common("hidden_size"), common("num_attention_heads"), common(_LENGTH)
    if not common("head_dim") and isinstance(hidden, int) and isinstance(heads, int) and heads:
        values["head_dim"] = hidden // heads
    values.setdefault("is_causal", True)
    values.pop(aliases.get(_LENGTH, _LENGTH), None)
    longest = (length or math.inf) * max((values.get("rope_parameters") or {}).get("factor", 1), 1)

    settings = Settings({}, {}, {}, is_custom(type(config)), longest if longest > 1 else math.inf, outer_type)
    sizes = {aliases.get(name, name) for name in _SIZES}
    for name, value in values.items():
        if not _HARMLESS.search(name) or (kind, name) in _NOT_HARMLESS:
            counts = name in declared or (kind, name) in _UNDECLARED_IN
            (settings.sizes if name in sizes else settings.fields if counts else settings.extras)[name] = value
    return settings


def first_difference(one: Settings, other: Settings, sizes: bool = False) -> Difference | None:
    """The first field that makes the two compute differently. `sizes` adds those that show in the weights' shapes."""
    if (one.wrapper_counts or other.wrapper_counts) and one.outer_type != other.outer_type:
        return Difference("model_type", one.outer_type, other.outer_type)
    longest = max(one.longest, other.longest)
    ours, theirs = ((each.sizes if sizes else {}) | _with_windows_in_use(each.fields, longest) for each in (one, other))
    if one.custom or other.custom:  # an extra that only one has is most likely a trainer's own note
        for name in sorted(one.extras.keys() & other.extras.keys()):
            ours[name], theirs[name] = one.extras[name], other.extras[name]
    for name, value, twin in _differences(ours, theirs):
        return Difference(name, one.fields.get(name, value), other.fields.get(name, twin))  # as they were given
    return None


def is_custom(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("transformers", "torch", "peft")


def _declared(kind: type) -> set[str]:
    """Its dataclass fields, and the arguments of any constructor that was written by hand."""
    written = [vars(base)["__init__"] for base in kind.__mro__[:-1] if "__init__" in vars(base)]
    arguments = {name for constructor in written for name in inspect.signature(constructor).parameters}
    return arguments | set(getattr(kind, "__dataclass_fields__", ()))


def _values(config: Any) -> dict[str, Any]:
    """`to_dict` would copy whatever a trainer has attached to the config, which may be large or impossible."""
    inherited = [item for base in reversed(type(config).__mro__) if is_custom(base) for item in vars(base).items()]
    defaults = {name: getattr(config, name) for name, value in inherited if isinstance(value, int | float | str | list)}
    values = {"model_type": config.model_type} | defaults | vars(config)
    if layers := values.get("_heterogeneity_spec"):
        values["per_layer_config"] = layers.per_layer_overrides
    return {name: _plain(value) for name, value in values.items() if name[0] != "_"}


def _plain(value: Any) -> Any:
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if hasattr(type(value), "get_text_config"):
        return forward_settings(value).fields
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=str)
    if type(value).__module__ == "numpy":
        return _plain(value.tolist())
    if isinstance(value, str):  # an enum's member
        return str.__str__(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _with_windows_in_use(fields: dict[str, Any], longest: float) -> dict[str, Any]:
    window, layers = fields.get("sliding_window"), fields.get("layer_types")
    if not isinstance(window, int | None):
        return fields
    sliding = ["sliding" in str(layer) for layer in layers or ["sliding"]]
    unused = not window or window >= longest or not any(sliding)
    if layers and fields["model_type"] not in _WINDOW_ONLY:
        return fields | {"sliding_window": math.inf if window and unused else window}
    return fields | {
        "sliding_window": None if unused else window,
        "layer_types": None if unused or all(sliding) else layers,
    }


def _differences(one: dict[str, Any], other: dict[str, Any], prefix: str = "") -> Iterator[Difference]:
    for name in one | other:
        ours, theirs = one.get(name), other.get(name)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _differences(ours, theirs, f"{prefix}{name}.")
        elif not _equivalent(ours, theirs):
            yield Difference(prefix + name, ours, theirs)


def _equivalent(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_equivalent, one, other))
    if isinstance(one, str) and isinstance(other, str):
        return _SYNONYMS.get(one, one) == _SYNONYMS.get(other, other)
    if isinstance(one, float) and isinstance(other, float):  # one may have been through fp32
        return math.isclose(one, other, rel_tol=1e-7) or (math.isnan(one) and math.isnan(other))
    return one == other or all(each is None or each is False for each in (one, other))
