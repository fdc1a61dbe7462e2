"""The lowest score that min-p, top-k and top-p keep, found by bisection and with no sort. Ties are all kept.

A row is read in blocks, so each position of a block, a lane, sees a few dozen scores. The best scores lie in the
lanes with the best tops. Those lanes are copied to a shortlist, on which the search runs whenever it provably can.
"""

import math

import torch

from .backend import jit, tl

LOWEST = -1e38
"""The cutoff that keeps every finite score."""


def cutoff_reference(scores: torch.Tensor, min_p: float, top_k: int, top_p: float) -> float:
    low = max(float(scores.max() + math.log(min_p)), LOWEST) if min_p > 0 else LOWEST
    if 0 < top_k < len(scores):
        low = max(low, float(scores.topk(top_k).values[-1]))
    if top_p < 1 and len(ranked := scores[scores >= low].sort(descending=True).values):
        short = int((ranked.double().softmax(0).cumsum(0) < top_p).sum())
        low = float(ranked[min(short, len(ranked) - 1)])
    return low


@jit
def lane_tops(scores, size, BLOCK: tl.constexpr):
    tops = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        tops = tl.maximum(tops, tl.load(scores + ids, mask=ids < size, other=float("-inf")))
    return tops


@jit
def _split(scores, size, pivot, top, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The count or mass of the scores above `pivot`, the lowest of them, and the highest of the others."""
    weight = tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], float("inf"), tl.float32)
    below = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(scores + ids, mask=ids < size, other=float("-inf"))
        over = x > pivot
        weight += tl.where(over, tl.exp(x - top) if BY_MASS else 1.0, 0.0)
        above = tl.where(over, tl.minimum(above, x), above)
        below = tl.where(over, below, tl.maximum(below, x))
    return tl.sum(weight), tl.min(above), tl.max(below)


@jit
def _bisect(scores, size, low, top, target, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The highest score from `low` up such that it and the better ones weigh at least `target`."""
    high = top
    while low < high:
        pivot = low + (high - low) * 0.5
        weight, above, below = _split(scores, size, tl.where(pivot < high, pivot, low), top, BY_MASS, BLOCK)
        high = tl.where(weight >= target, high, tl.maximum(below, low))
        low = tl.where(weight >= target, above, low)
    return low


@jit
def _mass(scores, size, low, top, BLOCK: tl.constexpr):
    mass = tl.zeros([BLOCK], tl.float32)
    for first in range(0, size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(scores + ids, mask=ids < size, other=float("-inf"))
        mass += tl.where(x >= low, tl.exp(x - top), 0.0)
    return tl.sum(mass)


@jit
def _shortlist(scores, size, tops, top, scratch, LANES: tl.constexpr, DEPTH: tl.constexpr):
    """Copy the best lanes to `scratch`, after its first block. Returns a bound above which no score is left out."""
    block: tl.constexpr = tops.shape[0]
    lanes = tl.arange(0, block)
    tl.store(scratch + lanes, tops)
    tl.debug_barrier()
    bound = _bisect(scratch, block, tl.minimum(top, -1e38), top, LANES, False, block)
    chosen = (tops > bound).to(tl.int32)
    tl.debug_barrier()
    tl.store(scratch + tl.cumsum(chosen, 0) - 1, lanes.to(tl.float32), mask=chosen > 0)
    tl.debug_barrier()
    index = tl.arange(0, LANES)[None, :]
    layer = tl.arange(0, DEPTH)[:, None]
    ids = tl.load(scratch + index, mask=index < tl.sum(chosen), other=2.0**30).to(tl.int32) + layer * block
    tl.store(scratch + block + layer * LANES + index, tl.load(scores + ids, mask=ids < size, other=float("-inf")))
    tl.debug_barrier()
    return bound


@jit
def _search(scores, size, short, short_size, bound, low, top, target, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    weight, above, _ = _split(short, short_size, bound, top, BY_MASS, BLOCK)
    low = tl.where(weight >= target, tl.maximum(low, above), low)
    if low > bound:
        low = _bisect(short, short_size, low, top, target, BY_MASS, BLOCK)
    else:
        low = _bisect(scores, size, low, top, target, BY_MASS, BLOCK)
    return low


@jit
def cutoff(scores, size, tops, scratch, min_p, top_k, top_p, LANES: tl.constexpr, DEPTH: tl.constexpr):
    """`tops` is the `lane_tops` of the scores, and `scratch` has room for those and `LANES * DEPTH` more."""
    block: tl.constexpr = tops.shape[0]
    top = tl.maximum(tl.max(tops), -1e38)
    low = tl.maximum(top + tl.log(min_p), -1e38)
    if (top_k > 0) | (top_p < 1):
        bound = _shortlist(scores, size, tops, top, scratch, LANES, DEPTH)
        short = scratch + block
        if top_k > 0:
            low = _search(scores, size, short, LANES * DEPTH, bound, low, top, top_k.to(tl.float32), False, block)
        if top_p < 1:
            mass = _mass(short, LANES * DEPTH, low, top, block) if low > bound else _mass(scores, size, low, top, block)
            low = _search(
                scores, size, short, LANES * DEPTH, bound, low, top, tl.maximum(top_p * mass, 1e-30), True, block
            )
    return low
