"""Finds out, by running a model on made-up weights, what it asks of attention and whether that is all it needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ....kernels.attention import AttentionOptions
from ....kernels.kv_layout import KVSpec
from ..base import Dimensions
from .meta_model import MetaModel, UnsupportedError

_MATMULS = ("linear", "addmm", "matmul", "mm", "bmm")
_TOKENS = 7
_TERMS = 32
"""About how many terms of each matmul are summed, which keeps the probe quick for a model of any size."""


def probe(config: Any) -> tuple[Dimensions, list[AttentionOptions]]:
    """A layer, here, is one call of the attention function."""
    meta_model, cpu = MetaModel(config, torch.float32, experts="eager"), torch.device("cpu")
    limit = meta_model.fix_rope()
    with cpu:
        meta_model.fill(_made_up(meta_model.weights), cpu)
        positions = torch.arange(_TOKENS)
        tokens, together, apart = (positions + 3) % meta_model.config.vocab_size, StandIn(limit or _TOKENS), StandIn()
        with _Shortcuts() as matmuls:
            expected = meta_model.stock_logits(tokens, together)
        if not together.inputs:
            raise UnsupportedError("it does not use transformers' attention interface")
        if not limit:
            raise UnsupportedError("its config has no max_position_embeddings")
        if len(shapes := together.shapes) > 1:
            raise UnsupportedError(f"its layers differ in heads, KV heads or head size: {sorted(shapes)}")
        with _Shortcuts():
            hidden = meta_model.hidden(tokens, positions, apart)
            logits = meta_model.logits(hidden)
    for ours, theirs in zip([*apart.inputs, logits], [*together.inputs, expected], strict=True):
        if not (ours - theirs).abs().max() <= 1e-3 * theirs.abs().max():
            raise UnsupportedError("it mixes tokens outside attention, or does not take positions from position_ids")
    layers, vocab_size = len(together.inputs), logits.shape[1]
    # Norms and activation functions make several copies, some in fp32. The logits have temporaries too.
    per_layer = max(matmuls.elements // len(tokens) - vocab_size, 0) // layers
    activations = 4 * per_layer + 8 * hidden.shape[1] + vocab_size // 4
    (sizes,) = shapes
    specs = tuple(KVSpec(*sizes, options.window) for options in together.options)
    return Dimensions(vocab_size, limit, specs, activations), together.options


class StandIn:
    """Attention that keeps tokens apart. Given the model's context limit, it also reads what is asked of it."""

    def __init__(self, limit: int = 0) -> None:
        self.inputs: list[torch.Tensor] = []
        self.shapes: set[tuple[int, int, int]] = set()
        self.options: list[AttentionOptions] = []
        self._limit = limit
        self._masks: list[tuple[torch.Tensor, Callable[..., torch.Tensor]]] = []

    def mask(self, **settings: Any) -> torch.Tensor | None:
        if not self._limit:
            return None
        self._masks.append((torch.zeros(1, 1, settings["q_length"], settings["kv_length"]), settings["mask_function"]))
        return self._masks[-1][0]

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **settings: Any) -> Any:
        heads, kv_heads, dim = query.shape[1], key.shape[1], query.shape[3]
        if key.shape != value.shape or dim % 2:
            raise UnsupportedError(f"its key and value heads have sizes {dim} and {value.shape[3]}, not one even size")
        self.shapes.add((heads, kv_heads, dim))
        self.inputs.append(torch.cat([query, key, value], dim=1).transpose(1, 2).flatten(0, 1))
        if self._limit:
            self.options.append(self._read_options(mask, settings))
        return (query + (key + value).repeat_interleave(heads // kv_heads, dim=1)).transpose(1, 2).contiguous()

    def _read_options(self, mask: Any, settings: dict[str, Any]) -> AttentionOptions:
        for name, setting in settings.items():
            if isinstance(setting, torch.Tensor) and name not in ("position_ids", "cache_position"):
                raise UnsupportedError(f"its attention takes {'sinks' if name == 's_aux' else name}")
        rule = next((rule for made, rule in self._masks if made is mask), None)
        if rule is None:
            raise UnsupportedError("its attention has a mask or a bias of its own making")
        return AttentionOptions(settings.get("scaling"), _window(rule, self._limit), settings.get("softcap"))


def _window(rule: Callable[..., torch.Tensor], limit: int) -> int | None:
    """The mask decides, since some models tell the attention function nothing of their window."""
    queries, keys = torch.tensor([0, limit // 2, limit - 2, limit - 1])[:, None], torch.arange(limit)
    seen = rule(keys[0], keys[0], queries, keys)
    if (seen & (keys > queries)).any():
        raise UnsupportedError("its attention is bidirectional, as an encoder's is")
    window = int(seen[-1].sum())
    if not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
        raise UnsupportedError("its attention is chunked, or otherwise neither full nor a sliding window")
    return window if window < limit else None


def _made_up(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Overlapping views of a little noise, which take no memory. Norms are near 1, so that no signal dies out."""
    length = max(sum(weight.shape) for weight in weights.values())
    noise = torch.randn(length, generator=torch.Generator().manual_seed(0), dtype=torch.float32) * _TERMS**-0.5
    scales = noise + 1
    return {name: (noise if x.ndim > 1 else scales).as_strided(x.shape, [1] * x.ndim) for name, x in weights.items()}


class _Shortcuts(TorchFunctionMode):
    """Thins out matmuls, and counts their results."""

    elements = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        at = int(name == "addmm")
        if is_matmul := name in _MATMULS and args[at + 1].ndim > 1:
            left, right = args[at : at + 2]
            some = slice(None, None, left.shape[-1] // _TERMS | 1)
            right = right[..., some] if name == "linear" else right[..., some, :]
            args = (*args[:at], left[..., some], right, *args[at + 2 :])
        result = func(*args, **(kwargs or {}))
        if is_matmul:
            self.elements += result.numel()
        # A model that counts a lone token's position itself must show it, even if only far positions would.
        return result + (1 << 20) if func is torch.arange and len(result) == 1 else result
