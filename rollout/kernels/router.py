"""Chooses each token's experts, and lists for each expert the tokens that chose it."""

from typing import NamedTuple

import torch

from . import backend
from .attention_plan import AttentionMetadata
from .backend import jit, load_hot, pdl_wait, power_of_two, tl
from .kv_layout import PAGE


class Choice(NamedTuple):
    """A pair is a row and one of its experts, and has the number `row * chosen + rank`."""

    topk_weights: torch.Tensor
    """`[rows, chosen]`, fp32: what each pair's output is multiplied by. A shared expert adds a column."""
    pairs: torch.Tensor
    """`[experts, rows]`: each expert's pairs, in no fixed order."""
    counts: torch.Tensor
    """How many each expert has."""
    chosen: int


def new_counts(layers: int, experts: int, device: torch.device) -> torch.Tensor:
    """Zeros for a pass through all layers, which so takes one launch to clear. Every row is aligned alike."""
    return torch.zeros(layers, power_of_two(max(experts, 4)), dtype=torch.int32, device=device)


def route(
    logits: torch.Tensor,
    renormalise: bool,
    batch: AttentionMetadata,
    routes: torch.Tensor,
    counts: torch.Tensor,
    shared: bool = False,
) -> Choice:
    """Give each live row its likeliest experts, the lowest index first among equals.

    They are also written to `routes`, `[pages * PAGE, chosen]`, at the place of the row's key. `counts` is a fresh
    row of `new_counts`. If `renormalise`, a row's weights add up to 1. If `shared`, the last logit is the gate of
    a shared expert, whose weight is its sigmoid.
    """
    if not backend.use_triton(logits):
        return route_reference(logits, renormalise, batch, routes, counts, shared)
    rows, experts, chosen = len(logits), logits.shape[1] - shared, routes.shape[1]
    weights = logits.new_empty(rows, chosen + shared, dtype=torch.float32)
    choice = Choice(weights, counts.new_empty(experts, rows), counts, chosen)
    backend.launch(
        _route,
        (rows,),
        *(logits, *choice[:3], routes, batch.page_table, batch.page_table.stride(0), batch.slots, batch.positions),
        EXPERTS=experts,
        EXPERTS_PADDED=len(counts),
        CHOSEN=chosen,
        RENORMALISE=renormalise,
        SHARED=int(shared),
        PAGE=PAGE,
        num_warps=1,
    )
    return choice


def route_reference(
    logits: torch.Tensor,
    renormalise: bool,
    batch: AttentionMetadata,
    routes: torch.Tensor,
    counts: torch.Tensor,
    shared: bool = False,
) -> Choice:
    rows, experts, chosen = len(logits), logits.shape[1] - shared, routes.shape[1]
    ids = logits[:, :experts].argsort(dim=1, descending=True, stable=True)[:, :chosen]
    live = batch.positions >= 0
    positions = batch.positions[live]
    routes[batch.page_table[batch.slots[live], positions // PAGE] * PAGE + positions % PAGE] = ids[live].to(routes)

    pairs = counts.new_empty(experts, rows)
    for expert in ids[live].unique().tolist():
        listed = ((ids == expert) & live[:, None]).flatten().nonzero()[:, 0]
        pairs[expert, : len(listed)], counts[expert] = listed, len(listed)
    return Choice(topk_weights_reference(logits, ids, renormalise, shared), pairs, counts, chosen)


def topk_weights_reference(logits: torch.Tensor, ids: torch.Tensor, renormalise: bool, shared: bool) -> torch.Tensor:
    logits, gate = logits.float().tensor_split([logits.shape[1] - shared], dim=1)
    weights = logits.softmax(dim=1).gather(1, ids)
    weights = weights / weights.sum(dim=1, keepdim=True) if renormalise else weights
    return torch.cat([weights, gate.sigmoid()], dim=1)


@jit
def _route(
    logits, topk_weights, pairs, counts, routes, page_table, table_width, slots, positions,
    EXPERTS: tl.constexpr, EXPERTS_PADDED: tl.constexpr, CHOSEN: tl.constexpr, RENORMALISE: tl.constexpr,
    SHARED: tl.constexpr, PAGE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row, expert = tl.program_id(0), tl.arange(0, EXPERTS_PADDED)
    position, slot = load_hot(positions + row), load_hot(slots + row)
    logits, topk_weights = logits + row * (EXPERTS + SHARED), topk_weights + row * (CHOSEN + SHARED)
    logit = tl.load(logits + expert, mask=expert < EXPERTS, other=float("-inf")).to(tl.float32)
    if position < 0:
        return
    page = load_hot(page_table + slot * table_width + position // PAGE).to(tl.int64)

    # Even a row of NaN must get distinct experts, or their lists would overflow. Its weights are NaN.
    score = tl.where(logit == logit, logit, float("inf"))
    rank, free = tl.full([EXPERTS_PADDED], CHOSEN, tl.int32), expert < EXPERTS
    for nth in tl.static_range(CHOSEN):
        best = tl.max(tl.where(free, score, float("-inf")))
        winner = expert == tl.min(tl.where(free & (score == best), expert, EXPERTS_PADDED))
        rank, free = tl.where(winner, nth, rank), free & ~winner
    chosen, pair = rank < CHOSEN, row * CHOSEN + rank
    # The order of a list differs from run to run, and changes no row's result.
    place = tl.atomic_add(counts + expert, 1, mask=chosen, sem="relaxed")
    mass = tl.exp(logit - tl.max(score))
    tl.store(topk_weights + rank, mass / tl.sum(tl.where(chosen, mass, 0.0) if RENORMALISE else mass), mask=chosen)
    if SHARED:
        tl.store(topk_weights + CHOSEN, 1.0 / (1.0 + tl.exp(-tl.load(logits + EXPERTS).to(tl.float32))))
    tl.store(routes + (page * PAGE + position % PAGE) * CHOSEN + rank, expert, mask=chosen)
    tl.store(pairs + expert * tl.num_programs(0) + place, pair, mask=chosen)
