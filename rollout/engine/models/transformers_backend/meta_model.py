"""A transformers model without its weights, which leaves attention to whoever calls it."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar, copy_context
from types import MethodType
from typing import Any, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ....weights.names import TEXT_MODELS, text_name
from ..rotary import context_limit
from .refusals import model_class

_NAME = "rollout_engine"
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.tensor, torch.rand, torch.randn, torch.normal)


class Attention(Protocol):
    def mask(self, **settings: Any) -> torch.Tensor | None: ...

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **settings: Any) -> Any:
        """From `[sequences, heads, tokens, head_dim]` to `[sequences, tokens, heads, head_dim]`."""


_attention: ContextVar[Attention] = ContextVar("attention")


def _attend(module: nn.Module, query: Any, key: Any, value: Any, attention_mask: Any, **settings: Any) -> Any:
    return _attention.get().attend(query, key, value, attention_mask, **settings), None


class MetaModel:
    def __init__(self, config: Any, dtype: torch.dtype, experts: str | None = None) -> None:
        """`experts` names one of transformers' implementations of them. A multimodal wrapper loses its towers."""
        kind, config = model_class(config), copy.deepcopy(config)
        self.config = getattr(config, "text_config", None) or config
        for part in (config, self.config):
            for flag in ("use_cache", "output_attentions", "output_hidden_states", "output_router_logits"):
                setattr(part, flag, False)
            part.return_dict, part.dtype = True, dtype
        config._attn_implementation, config._experts_implementation = "eager", experts
        # `from_config` would set torch's default dtype for all threads, and join the trainer's ZeRO-3.
        with torch.device("meta"), _DefaultDtype(dtype):
            self.module = kind(config).eval()
        self.towers = [] if config is self.config else _remove_towers(self.module)
        """The paths of what a wrapper has beside its text model and its head."""
        # transformers has no registry per model. Only configs that bear the name reach these entries.
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, lambda **settings: _attention.get().mask(**settings))
        config._attn_implementation = _NAME
        self._state: dict[str, torch.Tensor] = self.module.state_dict(keep_vars=True)
        self.weights = {text_name(path): weight for path, weight in self._state.items()}
        """On the meta device, with the buffers that checkpoints hold. Tied ones are the same object."""
        self._body = [each for each in self.module.modules() if _is_body(each)][-1]
        inner = self.module._modules.get("model")  # a wrapper's would look for images before it calls the body
        self._below_head = inner if self.towers and inner else self._body
        _compute_buffers(self.module, self.module)

    def fill(self, weights: Mapping[str, torch.Tensor], device: torch.device) -> None:
        for path, blank in self._state.items():
            parent, _, leaf = path.rpartition(".")
            owner, weight = self.module.get_submodule(parent), weights[text_name(path)].view(blank.shape)
            setattr(owner, leaf, nn.Parameter(weight, False) if leaf in owner._parameters else weight)
        for owner in self.module.modules():
            owner._buffers.update({name: x.to(device) for name, x in owner._buffers.items() if x is not None})

    def fix_rope(self) -> int:
        """Keep RoPE from following a batch's longest sequence. Gives the length up to which it would not, or 0."""
        limit = context_limit(self.config) if getattr(self.config, "max_position_embeddings", 0) > 1 else 0
        rope = getattr(self.config, "rope_parameters", None) or {}
        for each in (rope, *rope.values()):
            if isinstance(each, dict) and each.get("rope_type") == "longrope":
                limit = min(limit, each["original_max_position_embeddings"])
        for module in self.module.modules():
            if hasattr(module, "original_max_seq_len") and hasattr(module, "rope_type"):
                module.forward = MethodType(inspect.unwrap(type(module).forward), module)
        return limit

    def stock_logits(self, tokens: torch.Tensor, attention: Attention) -> torch.Tensor:
        """The logits of one sequence, by the call that a trainer makes."""
        return _call(self.module, attention, tokens[None]).logits[0]

    def hidden(self, tokens: torch.Tensor, positions: torch.Tensor, attention: Attention) -> torch.Tensor:
        """Each token goes as a sequence of its own, so only `attention` can carry anything from one to another."""
        output = _call(self._body, attention, tokens[:, None], position_ids=positions[:, None])
        return output.last_hidden_state[:, 0]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """The model's own forward pass, for its caps and scales, with the layers' result given."""
        self._below_head.forward = lambda *args, **kwargs: _BodyOutput([hidden[:, None]])
        try:
            return self.module(input_ids=hidden.new_zeros(len(hidden), 1, dtype=torch.int64)).logits[:, 0]
        finally:
            del self._below_head.forward


class _BodyOutput(tuple):
    """Stands for the output class of any body, with nothing in it but the hidden states."""

    def __getattr__(self, name: str) -> torch.Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def _call(module: nn.Module, attention: Attention, tokens: torch.Tensor, **inputs: torch.Tensor) -> Any:
    context = copy_context()
    context.run(_attention.set, attention)
    # Without a mask, transformers looks through the tokens for padding, which waits for the device.
    mask = torch.ones_like(tokens, dtype=torch.bool)
    return context.run(module, input_ids=tokens, attention_mask=mask, use_cache=False, **inputs)


def _remove_towers(wrapper: nn.Module) -> list[str]:
    """Returns their paths. A wrapper's `model` may hold the text model and the towers, or be the text model."""
    paths, owners = [], {"": wrapper}
    if (inner := wrapper._modules.get("model")) and inner._modules.keys() & TEXT_MODELS:
        owners["model."] = inner
    for prefix, owner in owners.items():
        for name in [*owner._modules, *owner._parameters, *owner._buffers]:
            if name not in ("model", "lm_head", *TEXT_MODELS):
                setattr(owner, name, None)
                paths.append(prefix + name)
    return paths


def _is_body(module: nn.Module) -> bool:
    """The innermost such module is the one that the model calls for its hidden states."""
    return isinstance(module, PreTrainedModel) and "input_ids" in inspect.signature(module.forward).parameters


def _compute_buffers(module: nn.Module, model: Any) -> None:
    """Those that no checkpoint holds. `initialize_weights` would do it by patching torch for all threads."""
    model = module if isinstance(module, PreTrainedModel) else model
    for child in module.children():
        _compute_buffers(child, model)
    computed = [name for name, _ in module.named_buffers(recurse=False) if name in module._non_persistent_buffers_set]
    if computed:
        module._buffers.update({name: torch.zeros_like(getattr(module, name), device="cpu") for name in computed})
        with torch.no_grad(), torch.device("cpu"):
            model._init_weights(module)


class _DefaultDtype(TorchFunctionMode):
    """Like `torch.set_default_dtype`, for this thread alone."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        by_default = func in _FACTORIES and not (kwargs or {}).get("dtype") and result.is_floating_point()
        return result.to(self._dtype) if by_default else result
