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
from ..kernels.router import new_counts, route, topk_weights_reference
from .ops import activation_gradients, gradients, launch


class Experts(Function):
    """The weights lie as transformers has them. `shared` is each rank's term of a shared expert's output."""

    @staticmethod
    def forward(
        ctx: Any,
        family: Family,
        splits: tuple[slice, ...],
        x: torch.Tensor,
        logits: torch.Tensor,
        shared: torch.Tensor | None,
        gate_up: torch.Tensor,
        down: torch.Tensor,
    ) -> torch.Tensor:
        # As the tokens of one sequence whose pages are in order, the rows have their routes stored in order.
        rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
        batch = AttentionMetadata(rows.expand(len(x), -1), rows, rows, None)
        ids, counts = (
            rows.new_empty(len(x), family.experts_per_token, dtype=torch.int16),
            new_counts(1, len(down), x.device),
        )
        choice = launch(route, logits, family.renormalise, batch, ids, counts[0], shared is not None)
        projected = launch(grouped_linear, x, gate_up, choice)
        hidden, terms = launch(gated, *projected.chunk(2, dim=1)), []
        for rank, inputs in enumerate(splits or [slice(None)]):
            outputs = launch(grouped_linear, hidden[:, inputs], down[:, :, inputs], choice)
            terms.append(launch(combine, outputs, choice, rows, None if shared is None else shared[rank]))
        ctx.renormalise, ctx.ranks = family.renormalise, len(terms)
        whole = None if shared is None else shared.sum(dim=0)
        ctx.save_for_backward(
            x, logits, whole, gate_up, down, projected, ids, counts[0, : len(down)], choice.topk_weights
        )
        return launch(ordered_sum, torch.stack(terms)) if splits else terms[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        """It sorts the pairs by expert. Their outputs are not kept: a pair's weight has its gradient from `hidden`."""
        x, logits, shared, gate_up, down, projected, ids, counts, topk_weights = ctx.saved_tensors
        chosen, order = ids.shape[1], ids.flatten().argsort(stable=True)
        tokens, places = order // chosen, order.argsort()
        matmul = partial(functional.grouped_mm, offs=counts.cumsum(dim=0, dtype=torch.int32))
        gate, up = projected.index_select(0, order).chunk(2, dim=1)
        hidden, weights = launch(gated, gate, up), topk_weights[:, :chosen].flatten()[order, None]

        for_outputs = grad.index_select(0, tokens)
        for_hidden = matmul(for_outputs, down)
        for_weights = _row_products(for_hidden, hidden)[places].view(-1, chosen)
        for_down = matmul(for_outputs.t(), hidden.mul_(weights)) if ctx.needs_input_grad[6] else None
        del for_outputs, hidden
        for_projected = torch.cat(activation_gradients(gate, up, for_hidden.mul_(weights)), dim=1)
        del gate, up, for_hidden
        for_gate_up = matmul(for_projected.t(), x.index_select(0, tokens)) if ctx.needs_input_grad[5] else None
        for_x = matmul(for_projected, gate_up).index_select(0, places).view(len(x), chosen, -1).sum(dim=1)

        for_shared = None
        if shared is not None:
            for_weights = torch.cat([for_weights, _row_products(grad, shared)], dim=1)
            for_shared = (grad * topk_weights[:, chosen:]).to(grad.dtype).expand(ctx.ranks, -1, -1)
        routing = partial(
            topk_weights_reference, ids=ids.long(), renormalise=ctx.renormalise, shared=shared is not None
        )
        (for_logits,) = gradients(routing, [logits], ctx.needs_input_grad[3:4], for_weights)
        return None, None, for_x, for_logits, for_shared, for_gate_up, for_down


def _row_products(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a * b).sum(dim=1, keepdim=True, dtype=torch.float32)
