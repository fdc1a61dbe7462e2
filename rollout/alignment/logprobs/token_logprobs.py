"""A causal LM's logprobs for given tokens, without its full logits."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ...engine.params import check_temperature
from ...errors import ConfigError, InvalidRequestError
from ..ops import Logprob
from ..packing import real_tokens
from ..wrappers import language_model
from .chunks import reduce_logits, scattered
from .head import shadowed, without_head


def token_logprobs(
    model: nn.Module,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *,
    temperature: float = 1.0,
    return_aux_loss: bool = False,
) -> Any:
    """`[rows, columns - 1]` in fp32, differentiable: column `t` is the logprob of `input_ids[:, t + 1]`.

    A row's real tokens are one sequence, wherever its padding lies. Its first token and its padding get 0. `model` is
    a transformers causal LM, or the PEFT, DDP, DeepSpeed or FSDP module around one. With `return_aux_loss`, the result
    is a pair, whose second is the load-balancing loss of a mixture of experts.
    """
    temperature, causal_lm = check_temperature(temperature) or 1.0, language_model(model)
    _check_ids(input_ids)
    real = real_tokens(attention_mask, input_ids.shape)
    ids, mask = _right_padded(input_ids, real, causal_lm.config.get_text_config().vocab_size)
    with _LogprobPass(causal_lm, ids, mask, temperature, return_aux_loss).installed() as inner:
        returned = _logits_of(output := model(input_ids=ids, attention_mask=mask))
    # The gradient must pass through the wrappers' hooks, but FSDP may have rounded the values on the way out.
    if inner.logprobs is None or not _equal_but_for_rounding(returned, inner.logprobs):
        raise ConfigError(
            f"{type(model).__name__} does not return its logits as they are: a wrapper or a hook alters them"
        )
    places = torch.as_tensor((real & (real.cumsum(axis=1) > 1))[:, 1:], device=returned.device)
    result = scattered(places, returned, inner.logprobs)
    if not return_aux_loss:
        return result
    if not isinstance(aux_loss := getattr(output, "aux_loss", None), torch.Tensor):
        raise ConfigError(f"{type(model).__name__} returns no aux_loss, which only a mixture of experts has")
    return result, aux_loss


class _LogprobPass:
    """Takes the place of the causal LM's forward pass, and gives logprobs, end to end, where that gives logits."""

    def __init__(
        self, causal_lm: Any, ids: torch.Tensor, mask: torch.Tensor, temperature: float, aux_loss: bool
    ) -> None:
        self._causal_lm, self._shape, self._temperature = causal_lm, ids.shape, temperature
        self._rows = functional.pad(mask[:, 1:], (0, 1)).flatten().nonzero()[:, 0]  # those that predict a token
        self._targets = ids.flatten()[self._rows + 1]
        self._settings = {"use_cache": False, "return_dict": True} | (
            {"output_router_logits": True} if aux_loss else {}
        )
        self.logprobs: torch.Tensor | None = None

    @contextmanager
    def installed(self) -> Iterator["_LogprobPass"]:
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
        output, deferred = without_head(self._causal_lm, partial(stock, *arguments, **named | self._settings))
        if deferred.hidden.shape[:-1] != self._shape:
            name, found = type(self._causal_lm).__name__, tuple(deferred.hidden.shape)
            raise ConfigError(f"the head of {name} gets {found} for {tuple(self._shape)} tokens")
        head = self._causal_lm.get_output_embeddings()
        output.logits, self.logprobs = reduce_logits(head, deferred, self._rows, self._score, self._targets)
        return output

    def _score(self, logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return Logprob.apply(logits, tokens[:, None], self._temperature)[:, 0]


def _logits_of(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits")
    return output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)


def _equal_but_for_rounding(returned: Any, exact: torch.Tensor) -> bool:
    if not isinstance(returned, torch.Tensor) or returned.shape != exact.shape:
        return False
    return torch.allclose(returned.float(), exact, rtol=2**-7, atol=1e-6, equal_nan=True)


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
