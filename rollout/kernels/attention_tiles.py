"""Attention's two products over one tile of keys and values.

FP8 codes are read in pairs, as 16-bit words. They then reach the tensor cores as bf16 does, in the same order for
every tile, and a few bit operations widen them. A head's even and odd elements so make two *parts*, each with its own
products. A wide tile's pass through shared memory once they are widened, so there they lie side by side as one part,
which keeps the order of the sums. In other formats, a head is one part.

A code is widened by moving its bits to where a float has them. Its exponent keeps FP8's bias, so the result is the
code times 2⁻¹²⁰, and never NaN. In bf16, the scales go on the scores and on the softmax weights, which are far fewer
than the codes. In other dtypes, each code is multiplied by its scale.
"""

import torch

from .backend import jit, tl
from .kv_layout import LayerCache

FP8_LIMIT = tl.constexpr(2.0**16)
"""A cached number of this size counts as not finite, as it does in fp16, since its scale could overflow here."""

_MOVE = "{{.reg .b32 t; prmt.b32 t, $1, 0, {}; shl.b32 t, t, 4; and.b32 $0, t, 0x87F087F0;}}"
_EVEN, _ODD = tl.constexpr(_MOVE.format("0xA280")), tl.constexpr(_MOVE.format("0xB391"))
"""PTX that moves the even or the odd codes of two words into two bf16 numbers. `prmt` extends each code's sign."""


def in_words(cache: LayerCache) -> LayerCache:
    if cache.key_scales is None:
        return cache
    return cache._replace(keys=cache.keys.view(torch.int16), values=cache.values.view(torch.int16))


@jit
def load_scales(scales, places, mask, PAIRED: tl.constexpr):
    """In fp32. A load is made ahead only if each thread takes 32 bits, so a `PAIRED` scale comes with its neighbour."""
    if PAIRED:
        pairs = tl.load(scales.to(tl.pointer_type(tl.int32)) + places // 2, mask)
        return tl.where(places % 2 == 0, pairs << 16, pairs & -0x10000).to(tl.float32, bitcast=True)
    else:
        return tl.load(scales + places, mask).to(tl.float32)


@jit
def in_parts(x, CODES: tl.constexpr, WIDE: tl.constexpr):
    if CODES == 1:
        return (x,)
    else:
        even, odd = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
        return _parts(even, odd, WIDE)


@jit
def side_by_side(parts):
    return parts[0] if len(parts) == 1 else _parts(parts[0], parts[1], True)[0]


@jit
def in_order(x, FP8: tl.constexpr):
    """From parts that lie side by side."""
    if FP8:
        return tl.reshape(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), 0, 2, 1), x.shape)
    else:
        return x


@jit
def times_keys(query, keys, scales, SCALE: tl.constexpr):
    """`query` is in parts."""
    dtype: tl.constexpr = query[0].dtype
    keys, scores = _widened(keys, scales, dtype, len(query) == 1), None
    MOVED: tl.constexpr = scales is not None and dtype == tl.bfloat16
    for part in tl.static_range(len(query)):
        # 2**120 is split in two, so that neither a query overflows nor a sum underflows.
        left = (query[part] * 2.0**64).to(dtype) if MOVED else query[part]
        scores = tl.dot(left, keys[part].T, scores, input_precision="ieee")
    return scores * ((scales * (2.0**56 * SCALE))[None, :] if MOVED else SCALE)


@jit
def times_values(weights, values, scales, so_far, decay, dtype: tl.constexpr):
    """`so_far * decay + weights @ values`, in parts."""
    if scales is not None and dtype == tl.bfloat16:
        weights *= (scales * 2.0**120)[None, :]
    weights, values = weights.to(dtype), _widened(values, scales, dtype, len(so_far) == 1)
    first = tl.dot(weights, values[0], so_far[0] * decay, input_precision="ieee")
    if len(so_far) == 1:
        return (first,)
    else:
        return first, tl.dot(weights, values[1], so_far[1] * decay, input_precision="ieee")


@jit
def _parts(even, odd, WIDE: tl.constexpr):
    if WIDE:
        return (tl.reshape(tl.permute(tl.join(even, odd), 0, 2, 1), [even.shape[0], 2 * even.shape[1]]),)
    else:
        return even, odd


@jit
def _widened(tile, scales, dtype: tl.constexpr, WIDE: tl.constexpr):
    """In parts."""
    if scales is None:
        return (tile,)
    elif dtype == tl.bfloat16:
        return _parts(_moved(tile, _EVEN), _moved(tile, _ODD), WIDE)
    else:
        return _parts(_scaled(tile, scales, 24, dtype), _scaled(tile, scales, 16, dtype), WIDE)


@jit
def _moved(words, MOVES: tl.constexpr):
    return tl.inline_asm_elementwise(MOVES, "=r,r", [words], tl.bfloat16, is_pure=True, pack=2)


@jit
def _scaled(words, scales, SHIFT: tl.constexpr, dtype: tl.constexpr):
    """`SHIFT` brings a word's even or odd code to the top byte."""
    moved = ((words.to(tl.int32) << SHIFT) >> 4) & -0x78100000
    return (moved.to(tl.float32, bitcast=True) * (scales * 2.0**120)[:, None]).to(dtype)
