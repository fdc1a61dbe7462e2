"""A causal LM's forward pass that ends in logprobs, for which it runs the head a chunk of tokens at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ...errors import ConfigError
from ...kernels.backend import cdiv
from ..ops import Logprob
from .head import Step, shadowed, without_head

CHUNK_TOKENS = 1024
"""With 152,000 ids, a chunk's backward pass takes 1.5 GiB, and its matmuls outweigh adding up the head's gradient."""

FIXED_CHUNKS = 16
"""Instead, for a head with modules inside. Each call of those may be a collective, so all ranks must make as many."""

GROUP_CHUNKS = 8
"""The head's gradient is added up in its own dtype. Over 128 chunks in a row, that would double its error in bf16."""


class LogprobPass:
    """Takes the place of the causal LM's forward pass, and gives logprobs, end to end, where that gives logits."""

    def __init__(self, causal_lm: Any, ids: torch.Tensor, mask: torch.Tensor, temperature: float) -> None:
        self._causal_lm, self._shape, self._temperature = causal_lm, ids.shape, temperature
        self._rows = functional.pad(mask[:, 1:], (0, 1)).flatten().nonzero()[:, 0]  # those that predict a token
        self._targets = ids.flatten()[self._rows + 1]
        self.logprobs: torch.Tensor | None = None

    @contextmanager
    def installed(self) -> Iterator["LogprobPass"]:
        model = self._causal_lm
        if vars(model).setdefault("_logprob_pass", self) is not self:
            raise ConfigError(f"token_logprobs is already running on this {type(model).__name__}, in another thread")
        try:
            with shadowed(model, "forward", partial(self._forward, model.forward)):
                yield self
        finally:
            del model._logprob_pass

    @torch.compiler.disable
    def _forward(self, stock: Any, /, *arguments: Any, **named: Any) -> Any:
        forward = partial(stock, *arguments, **named | {"use_cache": False, "return_dict": True})
        output, (hidden, autocast, finish) = without_head(self._causal_lm, forward)
        if hidden.shape[:-1] != self._shape:
            name = type(self._causal_lm).__name__
            raise ConfigError(f"the head of {name} gets {tuple(hidden.shape)} for {tuple(self._shape)} tokens")
        # The head is called once, so that its weight is gathered once, and as often on every rank.
        head, count = self._causal_lm.get_output_embeddings(), len(self._rows)
        chunks = FIXED_CHUNKS if list(head.children()) else max(cdiv(count, CHUNK_TOKENS), 1)
        rows, targets = (functional.pad(x, (0, max(chunks - count, 0))) for x in (self._rows, self._targets))
        score = partial(_score, head, head.forward, finish, self._temperature)

        def in_chunks(hidden: torch.Tensor) -> torch.Tensor:
            inputs = zip(_aliases(head, chunks), hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True)
            logprobs = torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in inputs]).float()
            self.logprobs = logprobs.detach()[:count].clone()
            return logprobs

        with shadowed(head, "forward", in_chunks), autocast:
            output.logits = head(hidden.flatten(0, 1).index_select(0, rows.to(hidden.device)))[:count]
        return output


def _aliases(head: Any, chunks: int) -> Iterator[torch.Tensor | None]:
    """For each chunk, its group's view of the head's weight, at which autograd adds up that group's gradients."""
    weight = getattr(head, "weight", None) if chunks > GROUP_CHUNKS and not list(head.children()) else None
    for chunk in range(chunks):
        if chunk % GROUP_CHUNKS == 0:
            alias = weight.view_as(weight) if weight is not None and weight.requires_grad else None
        yield alias


def _score(
    head: Any,
    forward: Step,
    finish: Step,
    temperature: float,
    weight: torch.Tensor | None,
    hidden: torch.Tensor,
    tokens: torch.Tensor,
) -> torch.Tensor:
    with nullcontext() if weight is None else shadowed(head, "weight", weight):
        logits = finish(forward(hidden[None])).squeeze(0)
    return Logprob.apply(logits, tokens.to(logits.device)[:, None], temperature)[:, 0]
