"""A causal LM's logprobs for given tokens, without its full logits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ...engine.params import check_temperature
from ...errors import ConfigError, InvalidRequestError
from ..align import check_head
from ..packing import real_tokens
from ..wrappers import language_model
from .chunks import LogprobPass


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
    with LogprobPass(causal_lm, ids, mask, temperature).installed() as inner:
        check_head(causal_lm)
        returned = _logits_of(model(input_ids=ids, attention_mask=mask))
    # The gradient must pass through the wrappers' hooks, but FSDP may have rounded the values on the way out.
    if inner.logprobs is None or not _equal_but_for_rounding(returned, inner.logprobs):
        raise ConfigError(
            f"{type(model).__name__} does not return its logits as they are: a wrapper or a hook alters them"
        )
    places = torch.as_tensor((real & (real.cumsum(axis=1) > 1))[:, 1:], device=returned.device)
    result = inner.logprobs.new_zeros(places.shape).masked_scatter(places, returned.float())
    result.detach().masked_scatter_(places, inner.logprobs)
    return result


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
