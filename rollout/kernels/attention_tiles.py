"""Attention's two products over one tile of keys and values.

FP8 codes are read in pairs, as 16-bit words. They then reach the tensor cores as bf16 does, in the same order for
every tile, and a few bit operations widen them. A head's even and odd elements so make two *parts*, each with its own
products. In other formats, a head is one part.

A code is widened by moving its bits to where a float has them. Its exponent keeps FP8's bias, so the result is the
code times 2⁻¹²⁰, and never NaN. In bf16, the scales go on the scores and on the softmax weights, which are far fewer
than the codes. In other dtypes, each code is multiplied by its scale.
"""

import torch

from .backend import jit, tl
from .kv_layout import LayerCache

FP8_LIMIT = tl.constexpr(2.0**16)
"""A cached number of this size counts as not finite, as it does in fp16, since its scale could overflow here."""

_JOIN = "and.b32 rest, rest, 0x07F007F0; lop3.b32 $0, sign, 0x80008000, rest, 0xEA;}"
_EVEN = tl.constexpr("{.reg .b32 sign, rest; shl.b32 sign, $1, 8; shl.b32 rest, $1, 4;" + _JOIN)
_ODD = tl.constexpr("{.reg .b32 sign, rest; mov.b32 sign, $1; shr.u32 rest, $1, 4;" + _JOIN)
"""PTX that moves the even or the odd codes of two words into two bf16 numbers."""


def in_words(cache: LayerCache) -> LayerCache:
    if cache.key_scales is None:
        return cache
    return cache._replace(keys=cache.keys.view(torch.int16), values=cache.values.view(torch.int16))


@jit
def in_parts(x, PARTS: tl.constexpr):
    return (x,) if PARTS == 1 else tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))


@jit
def joined(parts):
    return parts[0] if len(parts) == 1 else tl.interleave(parts[0], parts[1])


@jit
def times_keys(query, keys, scales, dtype: tl.constexpr):
    """`query` is in parts."""
    if scales is None:
        return tl.dot(query[0], keys.T, input_precision="ieee")
    elif dtype == tl.bfloat16:
        # 2**120 is split in two, so that neither a query overflows nor a sum underflows.
        scores = tl.dot((query[0] * 2.0**64).to(dtype), _moved(keys, _EVEN).T)
        scores = tl.dot((query[1] * 2.0**64).to(dtype), _moved(keys, _ODD).T, scores)
        return scores * (scales.to(tl.float32) * 2.0**56)[None, :]
    else:
        scores = tl.dot(query[0], _widened(keys, scales, 24, dtype).T, input_precision="ieee")
        return tl.dot(query[1], _widened(keys, scales, 16, dtype).T, scores, input_precision="ieee")


@jit
def times_values(weights, values, scales, so_far, decay, dtype: tl.constexpr):
    """`so_far * decay + weights @ values`, in parts."""
    if scales is None:
        return (tl.dot(weights.to(dtype), values, so_far[0] * decay, input_precision="ieee"),)
    else:
        if dtype == tl.bfloat16:
            weights *= (scales.to(tl.float32) * 2.0**120)[None, :]
            even, odd = _moved(values, _EVEN), _moved(values, _ODD)
        else:
            even, odd = _widened(values, scales, 24, dtype), _widened(values, scales, 16, dtype)
        return (
            tl.dot(weights.to(dtype), even, so_far[0] * decay, input_precision="ieee"),
            tl.dot(weights.to(dtype), odd, so_far[1] * decay, input_precision="ieee"),
        )


@jit
def _moved(words, MOVES: tl.constexpr):
    return tl.inline_asm_elementwise(MOVES, "=r,r", [words], tl.bfloat16, is_pure=True, pack=2)


@jit
def _widened(words, scales, SHIFT: tl.constexpr, dtype: tl.constexpr):
    """`SHIFT` brings a word's even or odd code to the top byte."""
    moved = ((words.to(tl.int32) << SHIFT) >> 4) & -0x78100000
    return (moved.to(tl.float32, bitcast=True) * (scales.to(tl.float32) * 2.0**120)[:, None]).to(dtype)
