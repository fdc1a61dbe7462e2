"""The engine's router and mixture of experts as one differentiable op."""

from functools import partial
from typing import Any

import torch
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional

from ..engine.models.family import Family
from ..kernels.activation import gated
from ..kernels.attention_plan import AttentionMetadata
from ..kernels.experts import combine, grouped_linear
from ..kernels.ordered_sum import ordered_sum
from ..kernels.router import Choice, new_counts, route, topk_weights_reference
from .matmul import Delta, Form, delta_gradients, merged
from .ops import activation_gradients, gradients, laid_out, launch


class Experts(Function):
    """The weights lie as transformers has them. `shared` is each rank's term of a shared expert's output.

    There are three `deltas` for each adapter, and the first `on_gate_up` adapters are those of `gate_up`. Each pass
    merges them anew, so that no merged weight outlasts it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        family: Family,
        form: Form,
        x: torch.Tensor,
        logits: torch.Tensor,
        shared: torch.Tensor | None,
        gate_up: torch.Tensor,
        down: torch.Tensor,
        on_gate_up: int,
        *deltas: Any,
    ) -> torch.Tensor:
        lefts, rights, ctx.scales = deltas[0::3], deltas[1::3], deltas[2::3]
        adapters: list[Delta] = list(zip(lefts, rights, ctx.scales, strict=True))
        choice, ids, rows = _route(family, logits)
        projected = launch(grouped_linear, x, form.held(merged(gate_up, adapters[:on_gate_up])), choice)
        hidden, weight, terms = launch(gated, *projected.chunk(2, dim=1)), merged(down, adapters[on_gate_up:]), []
        for rank, operands in enumerate(form.by_rank(hidden, weight)):
            outputs = launch(grouped_linear, *operands, choice)
            terms.append(launch(combine, outputs, choice, rows, None if shared is None else shared[rank]))
        ctx.renormalise, ctx.ranks, ctx.on_gate_up = family.renormalise, len(terms), on_gate_up
        routing = (logits, ids, choice.counts[: len(down)], choice.topk_weights)
        whole = None if shared is None else shared.sum(dim=0)
        ctx.save_for_backward(x, whole, gate_up, down, projected, *routing, *lefts, *rights)
        return launch(ordered_sum, torch.stack(terms)) if form.splits else terms[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        """It sorts the pairs by expert. Their outputs are not kept: a pair's weight has its gradient from `hidden`."""
        x, shared, gate_up, down, projected, logits, ids, counts, topk_weights, *factors = ctx.saved_tensors
        adapters = list(zip(factors[: len(ctx.scales)], factors[len(ctx.scales) :], ctx.scales, strict=True))
        chosen, order = ids.shape[1], ids.flatten().argsort(stable=True)
        tokens, places = order // chosen, order.argsort()
        back = partial(_matmul_gradients, counts.cumsum(dim=0, dtype=torch.int32))
        gate, up = projected.index_select(0, order).chunk(2, dim=1)
        hidden, weights = launch(gated, gate, up), topk_weights[:, :chosen].flatten()[order, None]

        weighted, second = torch.mul(hidden, weights, out=torch.empty_like(hidden)), adapters[ctx.on_gate_up :]
        for_hidden, for_down, for_second = back(weighted, down, second, grad[tokens], ctx.needs_input_grad[6])
        for_weights = _row_products(for_hidden, hidden)[places].view(-1, chosen)
        for_projected = torch.cat(activation_gradients(gate, up, for_hidden.mul_(weights)), dim=1)
        del gate, up, hidden, weighted, for_hidden
        first = adapters[: ctx.on_gate_up]
        for_pairs, for_gate_up, for_first = back(x[tokens], gate_up, first, for_projected, ctx.needs_input_grad[5])
        for_x = for_pairs.index_select(0, places).view(len(x), chosen, -1).sum(dim=1)

        for_shared, has_shared = None, shared is not None
        if has_shared:
            for_weights = torch.cat([for_weights, _row_products(grad, shared)], dim=1)
            for_shared = (grad * topk_weights[:, chosen:]).to(grad.dtype).expand(ctx.ranks, -1, -1)
        routing = partial(topk_weights_reference, ids=ids.long(), renormalise=ctx.renormalise, shared=has_shared)
        (for_logits,) = gradients(routing, [logits], ctx.needs_input_grad[3:4], for_weights)
        return None, None, for_x, for_logits, for_shared, for_gate_up, for_down, None, *for_first, *for_second


def _route(family: Family, logits: torch.Tensor) -> tuple[Choice, torch.Tensor, torch.Tensor]:
    """Also gives each row's experts, and its position: as one sequence, the rows have their routes stored in order."""
    rows = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
    batch = AttentionMetadata(rows.expand(len(rows), -1), rows, rows, None)
    ids = rows.new_empty(len(rows), family.experts_per_token, dtype=torch.int16)
    (counts,), has_shared = new_counts(1, family.experts, logits.device), bool(family.shared_expert_size)
    return launch(route, logits, family.renormalise, batch, ids, counts, has_shared), ids, rows


def _matmul_gradients(
    ends: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, adapters: list[Delta], grad: torch.Tensor, wanted: bool
) -> tuple[torch.Tensor, torch.Tensor | None, list[Any]]:
    """For `x`, for the weight if that is `wanted`, and for the adapters. Each expert's rows stop at its `ends`."""
    for_x = functional.grouped_mm(grad, laid_out(merged(weight, adapters)), offs=ends)
    if not (wanted or adapters):
        return for_x, None, []
    for_weight = functional.grouped_mm(grad.t(), x, offs=ends)
    for_adapters = [each for adapter in adapters for each in delta_gradients(for_weight, *adapter)]
    return for_x, for_weight if wanted else None, for_adapters


def _row_products(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a * b).sum(dim=1, keepdim=True, dtype=torch.float32)
