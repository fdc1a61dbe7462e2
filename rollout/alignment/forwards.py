"""The forward passes of an aligned model's modules. A decoder layer keeps its own, which only adds residuals.

torch.compile must not trace them, since it would build the kernels anew and move their roundings.
"""

from typing import Any

import torch
from torch import nn

from ..engine.models.rotary import rotary_table
from ..engine.models.spec import ModelSpec
from ..errors import ConfigError, InvalidRequestError
from ..kernels.backend import power_of_two
from ..kernels.rope import HeadNorm
from . import ops
from .attention import attend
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
        return Packing(real, lengths, spec.heads // spec.kv_heads, self._table)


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
def attention(module: Any, spec: ModelSpec, window: int | None, *arguments: Any, **named: Any) -> Any:
    if "packing" not in named:
        return type(module).forward(module, *arguments, **named)
    x = arguments[0] if arguments else named["hidden_states"]
    qkv = [f(x).view(x.shape[1], -1, spec.head_dim) for f in (module.q_proj, module.k_proj, module.v_proj)]
    head_norm = None
    if spec.family.head_norm:
        head_norm = HeadNorm(module.q_norm().to(qkv[0].dtype), module.k_norm().to(qkv[0].dtype), spec.eps)
    return module.o_proj(attend(qkv, head_norm, named["packing"], window).view(1, x.shape[1], -1)), None


@torch.compiler.disable
def mlp(module: Any, x: torch.Tensor) -> torch.Tensor:
    return module.down_proj(ops.activate(module.gate_proj(x), module.up_proj(x)))


@torch.compiler.disable
def norm(module: Any, x: torch.Tensor | None = None) -> torch.Tensor:
    """With no input it gives a copy of its weight, since the engine applies head norms inside its RoPE kernel."""
    if x is None:
        return module.weight.clone()
    x = _in_compute_dtype(x)
    return ops.normalise(x, module.weight.to(x.dtype), module.variance_epsilon)


@torch.compiler.disable
def linear(module: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    weight, bias, x = module.weight, module.bias, _in_compute_dtype(x)
    if type(weight) not in (torch.Tensor, nn.Parameter):
        raise ConfigError(f"an aligned model needs whole, plain weights, but one is a {type(weight).__name__}")
    return ops.project(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def _in_compute_dtype(x: torch.Tensor) -> torch.Tensor:
    """Under autocast, activations and weights alike are rounded to its dtype, as in an engine of that dtype."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x
