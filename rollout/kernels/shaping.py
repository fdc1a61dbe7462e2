"""From logits to the scores that are drawn from: bias, masks, penalties, temperature, min-p, top-k and top-p.

Truncation needs no sort: it bisects for the lowest score to keep. Tokens that tie with it are all kept.
"""

from __future__ import annotations

import torch

from . import backend
from .backend import jit, tl
from .slots import MAX_BIASED_IDS, MAX_STOP_IDS, SlotState


def shape_scores(logits: torch.Tensor, state: SlotState, slots: torch.Tensor, limit: int, out: torch.Tensor) -> None:
    """Write to `out` (fp32) the scores of the rows for which `is_shaped` holds, with -inf for excluded tokens.

    Ids from `limit` on are always excluded.
    """
    backend.launch(
        _shape_scores,
        (len(logits),),
        *(logits, state, slots, out, logits.shape[1], limit, state.tokens.stride(0)),
        BLOCK=8192,
        BIASED_IDS=MAX_BIASED_IDS,
        STOP_IDS=MAX_STOP_IDS,
        num_warps=16,
    )


def shape_scores_reference(
    logits: torch.Tensor, state: SlotState, slots: torch.Tensor, limit: int, out: torch.Tensor
) -> None:
    """As `shape_scores`, but for every row."""
    temperature = state.temperature[slots, None]
    temperature = torch.where(temperature > 0, temperature, 1.0)
    torch.div(logits, temperature, out=out)
    out[:, limit:] = -torch.inf
    position = state.position[slots]
    shaped = (position >= 0) & ((state.shaped[slots] != 0) | (position + 1 < state.min_length[slots]))
    for row in shaped.nonzero()[:, 0].tolist():
        own = SlotState(*(field[slots[row]] for field in state))
        out[row, :limit] = _truncate_reference(_edit_reference(logits[row], own)[:limit] / temperature[row], own)


def _edit_reference(logits: torch.Tensor, own: SlotState) -> torch.Tensor:
    x = logits.to(torch.float32, copy=True)
    x[own.bias_ids[: own.bias_count]] += own.bias_values[: own.bias_count]
    history = own.tokens[: own.position + 1]
    seen = torch.bincount(history, minlength=len(x)) > 0
    counts = torch.bincount(history[own.prompt_length :], minlength=len(x))
    x = torch.where(seen, torch.where(x > 0, x / own.repetition_penalty, x * own.repetition_penalty), x)
    x = x - own.frequency_penalty * counts - own.presence_penalty * (counts > 0)
    if len(history) < own.min_length:
        x[own.stop_ids[: own.stop_count]] = -torch.inf
    return x


def _truncate_reference(scores: torch.Tensor, own: SlotState) -> torch.Tensor:
    scores = scores.masked_fill(scores < scores.max() + own.min_p.log(), -torch.inf)
    if 0 < own.top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(int(own.top_k)).values[-1], -torch.inf)
    if own.top_p < 1:
        ranked = scores.sort(descending=True).values
        short = int((ranked.double().softmax(0).cumsum(0) < own.top_p).sum())
        scores = scores.masked_fill(scores < ranked[min(short, len(ranked) - 1)], -torch.inf)
    return scores


@jit
def is_shaped(state, slot):
    held_back = tl.load(state.position + slot) + 1 < tl.load(state.min_length + slot)
    return (tl.load(state.shaped + slot) != 0) | held_back


@jit
def _count_tokens(counts, vocab, history, prompt_length, length, BLOCK: tl.constexpr):
    """Set `counts` to how often each token was generated, plus a fraction if the prompt has it."""
    index = tl.arange(0, BLOCK)
    for first in range(0, vocab, BLOCK):
        tl.store(counts + first + index, 0.0, mask=first + index < vocab)
    tl.debug_barrier()
    for first in range(0, prompt_length, BLOCK):
        inside = first + index < prompt_length
        tl.store(counts + tl.load(history + first + index, mask=inside, other=0), 0.5, mask=inside)
    tl.debug_barrier()
    for first in range(prompt_length, length, BLOCK):
        inside = first + index < length
        tl.atomic_add(counts + tl.load(history + first + index, mask=inside, other=0), 1.0, mask=inside)
    tl.debug_barrier()


@jit
def _score(x, counts, repetition, presence, frequency, temperature):
    x = tl.where(counts > 0, tl.where(x > 0, x / repetition, x * repetition), x)
    x = (x - frequency * tl.floor(counts) - tl.where(counts >= 1, presence, 0.0)) / temperature
    return tl.where(tl.abs(x) < 1e38, x, float("-inf"))  # so that bisection ends; sampling reports bad logits


@jit
def _split(scores, limit, pivot, top, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The count or mass of the scores above `pivot`, the lowest of them, and the highest of the others."""
    weight = tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], float("inf"), tl.float32)
    below = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, limit, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(scores + ids, mask=ids < limit, other=float("-inf"))
        over = x > pivot
        weight += tl.where(over, tl.exp(x - top) if BY_MASS else 1.0, 0.0)
        above = tl.where(over, tl.minimum(above, x), above)
        below = tl.where(over, below, tl.maximum(below, x))
    return tl.sum(weight), tl.min(above), tl.max(below)


@jit
def _bisect(scores, limit, low, top, target, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The highest score from `low` up such that it and the better ones weigh at least `target`."""
    high = top
    while low < high:
        pivot = low + (high - low) * 0.5
        weight, above, below = _split(scores, limit, tl.where(pivot < high, pivot, low), top, BY_MASS, BLOCK)
        high = tl.where(weight >= target, high, tl.maximum(below, low))
        low = tl.where(weight >= target, above, low)
    return low


@jit
def _drop_below(scores, limit, low, top, BLOCK: tl.constexpr):
    """Exclude the scores under `low`, and return the mass of the others."""
    mass = tl.zeros([BLOCK], tl.float32)
    for first in range(0, limit, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(scores + ids, mask=ids < limit, other=float("-inf"))
        x = tl.where(x < low, float("-inf"), x)
        tl.store(scores + ids, x, mask=ids < limit)
        mass += tl.exp(x - top)
    tl.debug_barrier()
    return tl.sum(mass)


@jit
def _truncate(scores, limit, min_p, top_k, top_p, BLOCK: tl.constexpr):
    lowest = tl.full([BLOCK], float("inf"), tl.float32)
    highest = tl.full([BLOCK], -1e38, tl.float32)
    for first in range(0, limit, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(scores + ids, mask=ids < limit, other=float("-inf"))
        lowest = tl.where(x > float("-inf"), tl.minimum(lowest, x), lowest)
        highest = tl.maximum(highest, x)
    low, top = tl.min(lowest), tl.max(highest)
    if min_p > 0:
        low = tl.maximum(low, top + tl.log(min_p))
    if top_k > 0:
        low = _bisect(scores, limit, low, top, top_k.to(tl.float32), False, BLOCK)
    mass = _drop_below(scores, limit, low, top, BLOCK)
    if top_p < 1:
        low = _bisect(scores, limit, low, top, tl.maximum(top_p * mass, 1e-30), True, BLOCK)
        _drop_below(scores, limit, low, top, BLOCK)


@jit
def _shape_scores(
    logits, state, slots, out, vocab, limit, tokens_width,
    BLOCK: tl.constexpr, BIASED_IDS: tl.constexpr, STOP_IDS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    length = tl.load(state.position + slot) + 1
    if (length == 0) | (is_shaped(state, slot) == 0):
        return
    logits, scores = logits + row * vocab, out + row * vocab
    temperature = tl.load(state.temperature + slot)
    temperature = tl.where(temperature > 0, temperature, 1.0)
    repetition = tl.load(state.repetition_penalty + slot)
    presence = tl.load(state.presence_penalty + slot)
    frequency = tl.load(state.frequency_penalty + slot)

    # The row of scores first serves as the table of counts. Atomics bypass L1, so its readers must too.
    counted = tl.where((repetition != 1) | (presence != 0) | (frequency != 0), vocab, 0)
    if counted > 0:
        history = state.tokens + slot * tokens_width
        _count_tokens(scores, vocab, history, tl.load(state.prompt_length + slot), length, BLOCK)
    entry = tl.arange(0, BIASED_IDS)
    biased = entry < tl.load(state.bias_count + slot)
    bias_ids = tl.load(state.bias_ids + slot * BIASED_IDS + entry, mask=biased, other=0)
    bias_counts = tl.load(scores + bias_ids, mask=bias_ids < counted, other=0.0, cache_modifier=".cg")
    tl.debug_barrier()

    for first in range(0, vocab, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, mask=ids < vocab, other=0.0).to(tl.float32)
        counts = tl.load(scores + ids, mask=ids < counted, other=0.0, cache_modifier=".cg")
        x = _score(x, counts, repetition, presence, frequency, temperature)
        tl.store(scores + ids, tl.where(ids < limit, x, float("-inf")), mask=ids < vocab)
    tl.debug_barrier()
    moved = tl.load(logits + bias_ids).to(tl.float32) + tl.load(state.bias_values + slot * BIASED_IDS + entry)
    moved = _score(moved, bias_counts, repetition, presence, frequency, temperature)
    tl.store(scores + bias_ids, moved, mask=biased & (bias_ids < limit))
    tl.debug_barrier()
    stop = tl.arange(0, STOP_IDS)
    held_back = stop < tl.where(length < tl.load(state.min_length + slot), tl.load(state.stop_count + slot), 0)
    tl.store(scores + tl.load(state.stop_ids + slot * STOP_IDS + stop, held_back, other=0), float("-inf"), held_back)
    tl.debug_barrier()

    min_p, top_k, top_p = tl.load(state.min_p + slot), tl.load(state.top_k + slot), tl.load(state.top_p + slot)
    if (min_p > 0) | (top_k > 0) | (top_p < 1):
        _truncate(scores, limit, min_p, top_k, top_p, BLOCK)
