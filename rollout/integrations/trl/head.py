"""For an aligned model, the head that takes the place of TRL's fused one, which rounds in its own way."""

import logging
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch.nn import functional
from transformers.utils import ModelOutput

from ...alignment.align import align_with
from ...alignment.logprobs.chunks import reduce_logits, scattered
from ...alignment.logprobs.head import without_head
from ...alignment.ops import Entropy, Logprob
from ...alignment.wrappers import language_model
from ...errors import ConfigError
from ...weights.arithmetic import alignment_of

_IGNORED = -100


@dataclass
class HeadOutput(ModelOutput):
    """FSDP may round the tensors of an output, so the values wait in `place`, and only the gradient is in `scores`."""

    scores: Any = None
    aux_loss: torch.Tensor | None = None
    place: Any = None

    @property
    def log_probs(self) -> torch.Tensor:
        return self.place(self.scores)[..., 0]

    @property
    def entropy(self) -> torch.Tensor:
        return self.place(self.scores)[..., 1]


def use_aligned_heads(trainer: Any) -> None:
    """For the policy and the reference model, as far as they are aligned by now. It may be called again.

    An aligned policy's reference is aligned too, or else the KL between equal weights would not be 0.
    """
    reference, alignment = getattr(trainer, "ref_model", None), alignment_of(trainer.model)
    if reference is not None and alignment:
        try:
            if not (own := alignment_of(reference)) or own.arithmetic != alignment.arithmetic:
                align_with(reference, alignment.arithmetic)
        except ConfigError as error:
            _warn_once(f"the KL term includes the difference in rounding from the reference model: {error}")
    for model in (trainer.model, reference):
        if model is not None and alignment_of(model):
            inner = language_model(model)
            if not isinstance(inner.forward, _BoundForward):  # each new trainer adds TRL's on top
                inner.forward = _BoundForward.around(inner.forward, inner, trainer.temperature)


class _BoundForward(partial):
    """`_forward`, for one model."""

    @classmethod
    def around(cls, stock: Callable, causal_lm: Any, temperature: float) -> Callable:
        return update_wrapper(cls(_forward, causal_lm, stock, temperature), stock)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable:
        """TRL's forward pass holds the original model in a closure, so a copy gets that of its class instead."""
        original, _, temperature = self.args
        copy = deepcopy(original, memo)
        return self.around(MethodType(type(copy).forward, copy), copy, temperature)


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("rollout").warning(message)


@torch.compiler.disable
def _forward(
    causal_lm: Any, stock: Callable, temperature: float, /, *arguments: Any, fused_lm_head: bool = False, **named: Any
) -> Any:
    if not fused_lm_head:
        return stock(*arguments, **named)
    labels, kept_ids = named.pop("labels")[:, 1:], named.pop("support_ids", None)
    settings = {"use_cache": False, "return_dict": True}
    output, deferred = without_head(causal_lm, partial(stock, *arguments, **named | settings))
    places = labels != _IGNORED
    rows = functional.pad(places, (0, 1)).flatten().nonzero()[:, 0]
    per_row = [labels[places]] if kept_ids is None else [labels[places], kept_ids[:, 1:][places]]
    head, score = causal_lm.get_output_embeddings(), partial(_score, temperature)
    returned, exact = reduce_logits(head, deferred, rows, score, *per_row)
    return HeadOutput(returned, output.get("aux_loss"), lambda scores: scattered(places, scores, exact))


def _score(
    temperature: float, logits: torch.Tensor, tokens: torch.Tensor, kept_ids: torch.Tensor | None = None
) -> torch.Tensor:
    """A logprob is normalised over the ids that the sampler kept, which -1 pads. The entropy is over all."""
    tokens, entropy = tokens[:, None], Entropy.apply(logits, temperature)
    if kept_ids is not None:
        ids = torch.cat([tokens, torch.where(kept_ids < 0, tokens, kept_ids)], dim=1)
        logits = logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).scatter_(1, ids, False), -torch.inf)
    return torch.cat([Logprob.apply(logits, tokens, temperature), entropy[:, None]], dim=1)
