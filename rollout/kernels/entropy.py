"""The entropy of each row's distribution, which trainers log beside the logprobs."""

import torch

from . import backend
from .backend import jit, pdl_wait, tl
from .logprobs import load_scaled

_BLOCK = 4096


def entropy(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    """Of `softmax(logits / temperature)`, in fp32. `logits` is contiguous."""
    if not backend.use_triton(logits):
        return entropy_reference(logits, temperature)
    out = logits.new_empty(len(logits), dtype=torch.float32)
    backend.launch(_entropy, (len(logits),), logits, out, logits.shape[1], temperature, BLOCK=_BLOCK, num_warps=8)
    return out


def entropy_reference(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    return torch.special.entr((logits.float() / temperature).softmax(dim=1)).sum(dim=1)


@jit
def _entropy(logits, out, vocab, temperature, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    logits, ids = logits + tl.program_id(0).to(tl.int64) * vocab, tl.arange(0, BLOCK)
    tops = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, vocab, BLOCK):
        tops = tl.maximum(tops, load_scaled(logits, first + ids, vocab, temperature))
    top, masses, moments = tl.max(tops), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, vocab, BLOCK):
        scores = tl.maximum(load_scaled(logits, first + ids, vocab, temperature) - top, -1e4)
        masses += tl.exp(scores)
        moments += tl.exp(scores) * scores
    tl.store(out + tl.program_id(0), tl.log(tl.sum(masses)) - tl.sum(moments) / tl.sum(masses))
