"""The forward passes of an aligned model's modules. A decoder layer keeps its own, which only adds residuals.

torch.compile must not trace them, since it would build the kernels anew and move their roundings.
"""

from typing import Any

import torch
from torch import nn

from ..engine.models.rotary import rotary_table
from ..engine.models.spec import ModelSpec
from ..errors import ConfigError, InvalidRequestError
from ..kernels.attention import Scoring
from ..kernels.backend import power_of_two
from . import ops
from .attention import Attention
from .packing import Packing, real_tokens, sequence_lengths


class Packer:
    """Packs one model's batches. Its rotary table is no buffer, which `model.to` would round."""

    def __init__(self, config: Any, spec: ModelSpec) -> None:
        self._config, self._spec, self._table = config, spec, torch.empty(0, device="cpu")

    def __call__(self, inputs: torch.Tensor, attention_mask: Any, position_ids: torch.Tensor | None) -> Packing:
        spec = self._spec
        spec.check_for(inputs.device)
        real = real_tokens(attention_mask, inputs.shape[:2])
        real[0, 0] |= not real.any()  # a rank with nothing but padding must still join every collective
        lengths = sequence_lengths(real, position_ids)
        if len(self._table) < lengths.max() or self._table.device != inputs.device:
            self._table = rotary_table(self._config, spec.head_dim, power_of_two(int(lengths.max()))).to(inputs.device)
        return Packing(real, lengths, spec, self._table)


@torch.compiler.disable
def body(
    module: Any,
    packer: Packer,
    input_ids: torch.Tensor | None = None,
    attention_mask: Any = None,
    position_ids: torch.Tensor | None = None,
    *others: Any,
    **named: Any,
) -> Any:
    """Runs transformers' own loop over the layers on the packed tokens. A call with a KV cache is left to it wholly."""
    stock, embeddings = type(module).forward, named.get("inputs_embeds")
    cached = named.get("use_cache") or any(named.get(name) is not None for name in ("cache", "past_key_values"))
    if cached or others or (input_ids is None) == (embeddings is None):
        return stock(module, input_ids, attention_mask, position_ids, *others, **named)
    _refuse_other_attention(named, position_ids)

    inputs: Any = embeddings if input_ids is None else input_ids
    packing = packer(inputs, attention_mask, position_ids)
    x = _in_compute_dtype(packing.pack(inputs) if input_ids is None else module.embed_tokens(packing.pack(inputs)))
    own = {"inputs_embeds": x, "use_cache": False, "return_dict": True, "packing": packing}
    unread_mask = x.new_empty(1, 1, 0, 0)  # with a 4-D mask given, transformers builds none
    output = stock(module, None, unread_mask, packing.batch.positions[None], **named | own)
    output.last_hidden_state = packing.unpack(output.last_hidden_state)
    if output.hidden_states is not None:
        output.hidden_states = tuple(None if x is None else packing.unpack(x) for x in output.hidden_states)
    return output.to_tuple() if named.get("return_dict", module.config.return_dict) is False else output


def _refuse_other_attention(named: dict[str, Any], position_ids: torch.Tensor | None) -> None:
    if named.get("output_attentions") or named.get("is_causal") is False:
        raise InvalidRequestError("an aligned model has neither output_attentions nor is_causal=False")
    if named.get("cu_seq_lens_q") is not None and position_ids is None:
        raise InvalidRequestError("an aligned model tells packed sequences apart by position_ids, which are missing")


@torch.compiler.disable
def attention(module: Any, spec: ModelSpec, scoring: Scoring, *arguments: Any, **named: Any) -> Any:
    if "packing" not in named:
        return type(module).forward(module, *arguments, **named)
    x = (arguments[0] if arguments else named["hidden_states"]).squeeze(0)
    inputs = [module.q_proj(x), module.k_proj(x), module.v_proj(x)]
    if spec.family.head_norm:
        inputs += [_cast(module.q_norm(), inputs[0].dtype), _cast(module.k_norm(), inputs[0].dtype), spec.eps]
    return module.o_proj(Attention.apply(named["packing"], scoring, *inputs).flatten(1)).unsqueeze(0), None


@torch.compiler.disable
def mlp(module: Any, x: torch.Tensor) -> torch.Tensor:
    rows = x.flatten(0, -2)
    return module.down_proj(ops.Activation.apply(module.gate_proj(rows), module.up_proj(rows))).view_as(x)


@torch.compiler.disable
def norm(module: Any, x: torch.Tensor | None = None) -> torch.Tensor:
    """With no input it gives a copy of its weight, since the engine applies head norms inside its RoPE kernel."""
    if x is None:
        return module.weight.clone()
    x = _in_compute_dtype(x)
    return ops.Norm.apply(x, _cast(module.weight, x.dtype), module.variance_epsilon)


@torch.compiler.disable
def linear(module: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    weight, bias, x = module.weight, module.bias, _in_compute_dtype(x)
    if type(weight) not in (torch.Tensor, nn.Parameter):
        raise ConfigError(f"an aligned model needs whole, plain weights, but one is a {type(weight).__name__}")
    operands = (_cast(weight, x.dtype), None if bias is None else _cast(bias, x.dtype))
    if x.ndim == 2:
        return ops.Product.apply(x, *operands)
    return ops.Product.apply(x.reshape(-1, x.shape[-1]), *operands).view(*x.shape[:-1], module.out_features)


def _in_compute_dtype(x: torch.Tensor) -> torch.Tensor:
    """Under autocast, activations and weights alike are rounded to its dtype, as in an engine of that dtype."""
    kind = "cuda" if x.is_cuda else "cpu"
    return _cast(x, torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x if x.dtype == dtype else x.to(dtype)
