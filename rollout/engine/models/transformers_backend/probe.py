"""Finds out, by running a model on made-up weights, what it asks of attention and whether that is all it needs."""

from collections.abc import Callable
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ....kernels.attention_plan import AttentionOptions
from ....kernels.backend import cdiv
from ....kernels.kv_layout import KVSpec
from ..base import Dimensions
from .meta_model import MetaModel
from .refusals import UnsupportedError

SINKS = "s_aux"
"""The argument of transformers' attention functions that holds a sink's logit for each head."""
_MATMULS = ("linear", "addmm", "matmul", "mm", "bmm")
_TOKENS = 7
_TERMS = 32
"""About how many terms of each matmul are summed, which keeps the probe quick for a model of any size."""


class AttentionCall(NamedTuple):
    """What one call of the attention function asks for."""

    layer: int
    """Its index in `Dimensions.layers`."""
    stores: bool
    """If not, it was given the keys and values of an earlier call, and reads them where that one cached them."""
    options: AttentionOptions


def probe(config: Any) -> tuple[Dimensions, list[AttentionCall]]:
    meta_model, cpu = MetaModel(config, torch.float32, experts="eager"), torch.device("cpu")
    limit = meta_model.fix_rope()
    with cpu:
        meta_model.fill(made_up(meta_model.weights), cpu)
        positions = torch.arange(_TOKENS)
        tokens, together, apart = (positions + 3) % meta_model.config.vocab_size, StandIn(limit or _TOKENS), StandIn()
        with Shortcuts() as matmuls:
            expected = meta_model.stock_logits(tokens, together)
        if not together.inputs:
            raise UnsupportedError("its code does not use transformers' attention interface")
        if not limit:
            raise UnsupportedError("its config has no max_position_embeddings")
        with Shortcuts():
            hidden = meta_model.hidden(tokens, positions, apart)
            logits = meta_model.logits(hidden)
        if not all(starmap(_close, zip([*apart.inputs, logits], [*together.inputs, expected], strict=True))):
            raise UnsupportedError(_why_lone_tokens_differ(meta_model, tokens, expected))
    vocab_size = logits.shape[1]
    # Norms and activation functions make several copies, some in fp32. The logits have temporaries too.
    per_layer = max(matmuls.elements // len(tokens) - vocab_size, 0) // len(together.calls)
    activations = 4 * per_layer + 8 * hidden.shape[1] + vocab_size // 4
    return Dimensions(vocab_size, limit, tuple(together.layers), activations), together.calls


def _close(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return bool((ours - theirs).abs().max() <= 1e-3 * theirs.abs().max())


def _why_lone_tokens_differ(meta_model: MetaModel, tokens: torch.Tensor, logits: torch.Tensor) -> str:
    """If tokens are kept apart, another first one changes nothing for the rest."""
    with Shortcuts():
        others = meta_model.stock_logits(torch.cat([tokens[1:2], tokens[1:]]), StandIn())
    if _close(others[1:], logits[1:]):
        return "it does not take its positions from position_ids, as 0, 1, 2 and so on"
    return "it mixes tokens outside attention, as a convolution or a recurrent layer does"


def padded(heads: torch.Tensor, size: int) -> torch.Tensor:
    """The cache has one even size for key and value heads. Zeros change no score, and are cut off the result."""
    return heads if heads.shape[-1] == size else functional.pad(heads, (0, size - heads.shape[-1]))


class StandIn:
    """Attention that keeps tokens apart. Given the model's context limit, it also reads what is asked of it."""

    def __init__(self, limit: int = 0) -> None:
        self.inputs: list[torch.Tensor] = []
        self.layers: list[KVSpec] = []
        self.calls: list[AttentionCall] = []
        self._limit = limit
        self._masks: list[tuple[torch.Tensor, Callable[..., torch.Tensor]]] = []
        self._cached: list[tuple[torch.Tensor, torch.Tensor]] = []

    def mask(self, **settings: Any) -> torch.Tensor | None:
        if not self._limit:
            return None
        self._masks.append((torch.zeros(1, 1, settings["q_length"], settings["kv_length"]), settings["mask_function"]))
        return self._masks[-1][0]

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **settings: Any) -> Any:
        heads, kv_heads, size = query.shape[1], key.shape[1], 2 * cdiv(max(key.shape[3], value.shape[3]), 2)
        if value.shape[1] != kv_heads:
            raise UnsupportedError(f"its attention has {kv_heads} key heads but {value.shape[1]} value heads")
        if self._limit:
            options = self._read_options(query, mask, settings)
            self._record(key, value, KVSpec(heads, kv_heads, size, options.window), options)
        q, k, v = (padded(x, size) for x in (query, key, value))
        self.inputs.append(torch.cat([q, k, v], dim=1).transpose(1, 2).flatten(0, 1))
        mixed = q + (k + v).repeat_interleave(heads // kv_heads, dim=1)
        return mixed[..., : value.shape[3]].transpose(1, 2).contiguous()

    def _record(self, key: torch.Tensor, value: torch.Tensor, spec: KVSpec, options: AttentionOptions) -> None:
        for layer, (earlier_key, earlier_value) in enumerate(self._cached):
            if key is earlier_key and value is earlier_value and spec == self.layers[layer]:
                return self.calls.append(AttentionCall(layer, False, options))
        self.calls.append(AttentionCall(len(self.layers), True, options))
        self.layers.append(spec)
        self._cached.append((key, value))

    def _read_options(self, query: torch.Tensor, mask: Any, settings: dict[str, Any]) -> AttentionOptions:
        for name, setting in settings.items():
            if not isinstance(setting, torch.Tensor) or name in ("position_ids", "cache_position"):
                continue
            if name != SINKS or setting.numel() != query.shape[1]:
                raise UnsupportedError(f"its attention takes a tensor, {name}, which the engine's does not")
        rule = next((rule for made, rule in self._masks if mask is not None and made.is_set_to(mask)), None)
        if rule is None:
            raise UnsupportedError("its attention has a mask or a bias of its own making")
        scale = query.shape[3] ** -0.5 if settings.get("scaling") is None else settings["scaling"]
        return AttentionOptions(scale, _window(rule, self._limit), settings.get("softcap"))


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


def made_up(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Overlapping views of a little noise, which take no memory. Norms are near 1, so that no signal dies out."""
    length = max(sum(weight.shape) for weight in weights.values())
    noise = torch.randn(length, generator=torch.Generator().manual_seed(0), dtype=torch.float32) * _TERMS**-0.5
    scales = noise + 1
    return {name: (noise if x.ndim > 1 else scales).as_strided(x.shape, [1] * x.ndim) for name, x in weights.items()}


class Shortcuts(TorchFunctionMode):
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
