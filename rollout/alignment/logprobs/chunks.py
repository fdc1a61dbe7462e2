"""Runs a causal LM's head a chunk of tokens at a time, and keeps of each chunk only what is made of its logits."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ...kernels.backend import cdiv
from .head import Deferred, Step, shadowed

CHUNK_TOKENS = 1024
"""With 152,000 ids, a chunk's backward pass takes 1.5 GiB, and its matmuls outweigh adding up the head's gradient."""

FIXED_CHUNKS = 16
"""Instead, for a head with modules inside. Each call of those may be a collective, so all ranks must make as many."""

GROUP_CHUNKS = 8
"""The head's gradient is added up in its own dtype. Over 128 chunks in a row, that would double its error in bf16."""

Reduce = Callable[..., torch.Tensor]
"""From a chunk's logits, and its rows of some other tensors, to a result with as many rows."""


def reduce_logits(
    head: Any, deferred: Deferred, rows: torch.Tensor, reduce: Reduce, *others: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For these `rows` of the flattened hidden states, of which `others` have one row each.

    The first result has passed through the head's hooks, as the gradient must. The second has the same values in fp32,
    as they were before FSDP could round them.
    """
    count, (hidden, autocast, finish), exact = len(rows), deferred, []
    chunks = FIXED_CHUNKS if list(head.children()) else max(cdiv(count, CHUNK_TOKENS), 1)
    rows, *filled = (functional.pad(x, (0, 0) * (x.ndim - 1) + (0, max(chunks - count, 0))) for x in (rows, *others))
    run = partial(_run_chunk, head, head.forward, finish, reduce)

    def in_chunks(hidden: torch.Tensor) -> torch.Tensor:
        inputs = zip(_aliases(head, chunks), *(x.tensor_split(chunks) for x in (hidden, *filled)), strict=True)
        result = torch.cat([checkpoint(run, *chunk, use_reentrant=False) for chunk in inputs]).float()
        exact.append(result.detach()[:count].clone())
        return result

    # The head is called once, so that its weight is gathered once, and as often on every rank.
    with shadowed(head, "forward", in_chunks), autocast:
        returned = head(hidden.flatten(0, 1).index_select(0, rows.to(hidden.device)))
    return returned[:count].clone(), exact[0]  # FSDP2 warns of a view


def scattered(places: torch.Tensor, returned: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """The results of `reduce_logits` at `places`, and zeros elsewhere: the gradient of one, the values of the other."""
    shape, places = (*places.shape, *exact.shape[1:]), places.view(*places.shape, *[1] * (exact.ndim - 1))
    result = exact.new_zeros(shape).masked_scatter(places, returned.float())
    result.detach().masked_scatter_(places, exact)
    return result


def _aliases(head: Any, chunks: int) -> Iterator[torch.Tensor | None]:
    """For each chunk, its group's view of the head's weight, at which autograd adds up that group's gradients."""
    weight = getattr(head, "weight", None) if chunks > GROUP_CHUNKS and not list(head.children()) else None
    for chunk in range(chunks):
        if chunk % GROUP_CHUNKS == 0:
            alias = weight.view_as(weight) if weight is not None and weight.requires_grad else None
        yield alias


def _run_chunk(
    head: Any,
    forward: Step,
    finish: Step,
    reduce: Reduce,
    weight: torch.Tensor | None,
    hidden: torch.Tensor,
    *others: torch.Tensor,
) -> torch.Tensor:
    with nullcontext() if weight is None else shadowed(head, "weight", weight):
        logits = finish(forward(hidden[None])).squeeze(0)
    return reduce(logits, *(x.to(logits.device) for x in others))
