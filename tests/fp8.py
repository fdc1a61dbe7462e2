"""FP8's roundings as the manual defines them, written apart from the engine's, and applied to a transformers model."""

import copy

import torch
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

BOTH = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
FORMATS = {"weights": {"quantization": "fp8"}, "cache": {"kv_cache_dtype": "fp8"}, "both": BOTH}
_UNQUANTISED = ("lm_head", "in_proj_a", "in_proj_b", "shared_expert_gate")


def straight_through(x, rounded):
    return x + (rounded.to(x.dtype) - x).detach()


def rounded_rows(x, short_scales=False):
    scales = x.detach().float().abs().amax(dim=-1, keepdim=True).clamp(min=1e-15) / 448
    if short_scales:
        mantissa, exponent = torch.frexp(scales)
        scales = torch.ldexp((mantissa * 256).floor() / 256, exponent)
    return straight_through(x, (x.detach() / scales).to(torch.float8_e4m3fn).float() * scales)


def rounded_weight(weight):
    mantissa, exponent = torch.frexp(weight.detach().double())
    rounded = torch.ldexp((mantissa * 16).round() / 16, exponent)
    scales = 2 ** (rounded.abs().amax(dim=-1, keepdim=True) / 448).log2().ceil()
    return straight_through(weight, rounded.masked_fill(rounded.abs() < scales / 64, 0))


def _linear(x, weight, bias=None):
    """The gradients are those of the product without the rounding."""
    exact = functional.linear(x, weight, bias)
    return straight_through(exact, functional.linear(rounded_rows(x), rounded_weight(weight), bias))


def _experts(module, x, ids, weights):
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        rows, ranks = (ids == expert).nonzero().T
        gate, up = _linear(x[rows], module.gate_up_proj[expert]).chunk(2, dim=1)
        out = out.index_add(
            0, rows, _linear(functional.silu(gate) * up, module.down_proj[expert]) * weights[rows, ranks, None]
        )
    return out


def _attention(module, query, key, value, *others, **named):
    return sdpa_attention_forward(module, query, rounded_rows(key, True), rounded_rows(value, True), *others, **named)


AttentionInterface.register("fp8_oracle", _attention)
AttentionMaskInterface.register("fp8_oracle", sdpa_mask)


def with_fp8(model, quantization=None, kv_cache_dtype="auto"):
    """A copy that rounds where an engine with these options does."""
    model = copy.deepcopy(model)
    for name, module in model.named_modules() if quantization else ():
        if isinstance(module, nn.Linear) and not name.endswith(_UNQUANTISED):
            module.forward = lambda x, module=module: _linear(x, module.weight, module.bias)
        elif name.endswith(".experts"):
            module.forward = lambda *inputs, module=module: _experts(module, *inputs)
    if kv_cache_dtype == "fp8":
        model.set_attn_implementation("fp8_oracle")
    return model


def mend_the_interpreter(monkeypatch):
    """Triton's interpreter loses the carry when it rounds to FP8, and knows no NaN in it. So torch converts."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float
    kinds = {
        "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
        "fp16": (torch.half, torch.int16),
        "fp32": (torch.float, torch.int32),
    }

    def mended(values, source, target, rounding):
        if tl.float8e4nv not in (source, target):
            return convert(values, source, target, rounding)
        given = torch.from_numpy(values.copy()).reshape(-1).view(kinds[source.name][0])
        return given.to(kinds[target.name][0]).view(kinds[target.name][1]).numpy().reshape(values.shape)

    monkeypatch.setattr(interpreter, "_convert_float", mended)
