"""A causal LM's logprobs for given tokens, without its full logits."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ..engine.params import check_temperature
from ..errors import ConfigError, InvalidRequestError
from ..kernels.backend import cdiv
from . import ops
from .finding import language_model
from .head import Step, shadowed, without_head
from .packing import real_tokens

CHUNK_TOKENS = 1024
"""How many tokens' logits exist at once."""

FIXED_CHUNKS = 16
"""For a head with modules inside. Each call of those may be a collective, so all ranks must make as many."""


def token_logprobs(
    model: nn.Module, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, *, temperature: float = 1.0
) -> torch.Tensor:
    """`[rows, columns - 1]` in fp32, differentiable: column `t` is the logprob of `input_ids[:, t + 1]`.

    A row's real tokens are one sequence, wherever its padding lies. Its first token and its padding get 0. `model` is
    a transformers causal LM, or the PEFT, DDP, DeepSpeed or FSDP module around one.
    """
    temperature, causal_lm = check_temperature(temperature) or 1.0, language_model(model)
    _check_ids(input_ids)
    real = real_tokens(attention_mask, input_ids.shape)
    ids, mask = _right_padded(input_ids, real, causal_lm.config.get_text_config().vocab_size)
    run = _Pass(causal_lm, ids, mask, temperature)
    with shadowed(causal_lm, "forward", run):
        output = model(input_ids=ids, attention_mask=mask)
    carried = output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
    if run.values is None or getattr(carried, "shape", None) != run.values.shape:
        raise ConfigError(f"{type(model).__name__} does not hand on the logits of its {type(causal_lm).__name__}")

    # The gradient must pass through the wrappers' hooks, but FSDP may have rounded the values on the way.
    places = torch.as_tensor((real & (real.cumsum(axis=1) > 1))[:, 1:], device=carried.device)
    result = run.values.new_zeros(places.shape).masked_scatter(places, carried.float())
    result.detach().masked_scatter_(places, run.values)
    return result


def _check_ids(input_ids: Any) -> None:
    if not isinstance(input_ids, torch.Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        found = getattr(input_ids, "dtype", type(input_ids).__name__)
        raise InvalidRequestError(f"input_ids must be a tensor of torch.int64 or torch.int32, not {found}")
    if input_ids.ndim != 2 or not input_ids.numel():
        raise InvalidRequestError(f"input_ids must be [rows, columns] and not empty, but is {tuple(input_ids.shape)}")


def _right_padded(input_ids: torch.Tensor, real: np.ndarray, vocab_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and their mask. Right padding is the one kind that every causal LM ignores."""
    tokens, lengths = input_ids.cpu().numpy()[real], real.sum(axis=1, keepdims=True)
    if len(unknown := tokens[(tokens < 0) | (tokens >= vocab_size)]):
        raise InvalidRequestError(f"input_ids holds {unknown[0]}, but the model's ids are from 0 to {vocab_size - 1}")
    mask = np.arange(max(lengths.max(), 1)) < lengths
    ids = np.zeros(mask.shape, dtype=np.int64)
    ids[mask] = tokens
    mask[:, 0] = True  # some kinds of attention give NaN for a row of nothing but padding
    return torch.as_tensor(ids, device=input_ids.device), torch.as_tensor(mask, device=input_ids.device).long()


class _Pass:
    """Takes the place of the causal LM's forward pass for one call, and gives logprobs where that gives logits."""

    def __init__(self, causal_lm: Any, ids: torch.Tensor, mask: torch.Tensor, temperature: float) -> None:
        self._causal_lm, self._forward, self._shape = causal_lm, causal_lm.forward, ids.shape
        self._rows = functional.pad(mask[:, 1:], (0, 1)).flatten().nonzero()[:, 0]  # those that predict a token
        self._targets, self._temperature = ids.flatten()[self._rows + 1], temperature
        self.values: torch.Tensor | None = None

    @torch.compiler.disable
    def __call__(self, *arguments: Any, **named: Any) -> Any:
        forward = partial(self._forward, *arguments, **named | {"use_cache": False, "return_dict": True})
        output, (hidden, autocast, finish) = without_head(self._causal_lm, forward)
        if hidden.shape[:-1] != self._shape:
            name = type(self._causal_lm).__name__
            raise ConfigError(f"the head of {name} gets {tuple(hidden.shape)} for {tuple(self._shape)} tokens")
        # The head is called once, so that its weight is gathered once, and as often on every rank.
        head, count = self._causal_lm.get_output_embeddings(), len(self._rows)
        chunks = FIXED_CHUNKS if list(head.children()) else max(cdiv(count, CHUNK_TOKENS), 1)
        rows, targets = (functional.pad(x, (0, max(chunks - count, 0))) for x in (self._rows, self._targets))
        score = partial(_score, head.forward, finish, self._temperature)

        def in_chunks(hidden: torch.Tensor) -> torch.Tensor:
            pieces = zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True)
            logprobs = torch.cat([checkpoint(score, *piece, use_reentrant=False) for piece in pieces])
            self.values = logprobs.detach()[:count]
            return logprobs

        with shadowed(head, "forward", in_chunks), autocast:
            output.logits = head(hidden.flatten(0, 1).index_select(0, rows.to(hidden.device)))[:count]
        return output


def _score(head: Step, finish: Step, temperature: float, hidden: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    logits = finish(head(hidden[None])).squeeze(0)
    return ops.Logprob.apply(logits, tokens.to(logits.device)[:, None], temperature)[:, 0]
