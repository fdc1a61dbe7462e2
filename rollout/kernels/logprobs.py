"""Log-softmax in two levels: each block of the vocabulary gives a top score and a mass, which are then combined."""

import torch

from . import backend
from .backend import cdiv, jit, pdl_wait, power_of_two, tl

BLOCK = 2048


def logprobs(logits: torch.Tensor, tokens: torch.Tensor, temperatures: torch.Tensor) -> torch.Tensor:
    """`log_softmax(logits / temperature)` at `tokens`, `[rows, any]`, in fp32, with the bits that sampling gives."""
    if not backend.use_triton(logits):
        return logprobs_reference(logits, tokens, temperatures)
    rows, vocab = logits.shape
    blocks = cdiv(vocab, BLOCK)
    summaries = logits.new_empty(rows, 2, blocks, dtype=torch.float32)
    out = logits.new_empty(tokens.shape, dtype=torch.float32)
    shared = (logits, temperatures, summaries, vocab)
    backend.launch(_summarise_logits, (blocks, rows), *shared, BLOCK=BLOCK)
    backend.launch(_pick, (rows,), *shared, tokens, out, tokens.shape[1], blocks, BLOCKS=power_of_two(blocks))
    return out


def logprobs_reference(logits: torch.Tensor, tokens: torch.Tensor, temperatures: torch.Tensor) -> torch.Tensor:
    return (logits / temperatures[:, None]).log_softmax(dim=1).gather(1, tokens.long())


@jit
def load_scaled(logits, ids, stop, temperature):
    return tl.load(logits + ids, mask=ids < stop, other=float("-inf")).to(tl.float32) / temperature


@jit
def summarise(scores, summary, blocks):
    """Store one block's top score at `summary`, and its mass relative to that top `blocks` further on."""
    top = tl.maximum(tl.max(scores), -1e38)
    mass = tl.sum(tl.exp(scores - top))
    tl.store(summary, top)
    tl.store(summary + blocks, mass)
    return top, mass


@jit
def combine(summary, blocks, BLOCKS: tl.constexpr):
    """A row's top score and the log of its whole mass, then the same two for each block, relative to that top."""
    index = tl.arange(0, BLOCKS)
    tops = tl.load(summary + index, mask=index < blocks, other=float("-inf"))
    masses = tl.load(summary + blocks + index, mask=index < blocks, other=0.0)
    top = tl.max(tops)
    # Summed as integers, so that kernels with different layouts agree. A mass is at most BLOCK.
    fixed = (masses * tl.exp(tops - top) * 2.0**40).to(tl.int64)
    sound = tl.min((masses < float("inf")).to(tl.int32)) > 0
    total = tl.where(sound, tl.sum(fixed).to(tl.float32) * 2.0**-40, float("nan"))
    return top, tl.log(total), tops - top, tl.log(masses)


@jit
def _summarise_logits(logits, temperatures, summaries, vocab, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    block, blocks, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    scores = load_scaled(logits + row * vocab, block * BLOCK + tl.arange(0, BLOCK), vocab, tl.load(temperatures + row))
    summarise(scores, summaries + 2 * row * blocks + block, blocks)


@jit(do_not_specialize=["count"])
def _pick(logits, temperatures, summaries, vocab, tokens, out, count, blocks, BLOCKS: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    top, log_mass, _, _ = combine(summaries + 2 * row * blocks, blocks, BLOCKS)
    for first in range(0, count, 128):
        at = first + tl.arange(0, 128)
        ids = tl.load(tokens + row * count + at, mask=at < count, other=0)
        scores = load_scaled(logits + row * vocab, ids, vocab, tl.load(temperatures + row))
        tl.store(out + row * count + at, scores - top - log_mass, mask=at < count)
