"""Bounds on what a caller may have queued and on the size of results, so that neither runs a process out of memory."""

import logging

from ..errors import InvalidRequestError
from .params import SamplingParams, has_mask
from .protocol import ModelInfo

logger = logging.getLogger(__name__)

MAX_QUEUED_SAMPLES = 1 << 20
MAX_CANDIDATE_BYTES = 4 << 30
"""For `top_logprobs` and `kept_ids`: in one call's results, and in the requests that a replica has under way."""
_TOP_LOGPROB_BYTES, _KEPT_ID_BYTES = 64, 8
"""What each takes in the caller's dicts and lists."""
ID_AND_LOGPROB_BYTES = 12
"""What a top logprob takes in arrays."""
_SHORTEST_SHARE = 16
"""A call is refused at once if it would not fit even with samples this many times shorter than their `max_tokens`."""


def require_queue_room(samples: int) -> None:
    if samples > MAX_QUEUED_SAMPLES:
        raise InvalidRequestError(f"this would queue {samples} samples, and the limit is {MAX_QUEUED_SAMPLES}")


def warn_of_a_small_cache(model: ModelInfo) -> None:
    if model.max_model_len < model.context_limit:
        logger.warning(
            "the KV cache lowers max_model_len from the model's %d tokens to %d; a request whose max_tokens does not "
            "fit is refused. Raise kv_cache_bytes or gpu_memory_utilization, or set max_model_len to accept the limit",
            model.context_limit,
            model.max_model_len,
        )


def candidate_bytes(top_logprobs: int, kept_ids: int) -> int:
    return top_logprobs * _TOP_LOGPROB_BYTES + kept_ids * _KEPT_ID_BYTES


def least_candidate_bytes(params: SamplingParams, room: int, vocab_size: int) -> int:
    """For a request whose samples may grow by `room` tokens."""
    if not (params.top_logprobs or params.return_kept_ids):
        return 0
    may_stop = params.stop or params.stop_token_ids or not params.ignore_eos
    tokens = max(params.min_tokens, room // _SHORTEST_SHARE if params.max_tokens else 0, 1) if may_stop else room
    top_k_alone = params.top_p == 1 and not (params.min_p or has_mask(params))
    kept = min(params.top_k, vocab_size) if top_k_alone else 1
    return params.n * min(tokens, room) * candidate_bytes(params.top_logprobs, kept * params.return_kept_ids)


def too_many_candidates(whose: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"the top_logprobs and kept_ids of {whose} would take more than the limit of {MAX_CANDIDATE_BYTES / 2**30:g} "
        "GiB; lower top_logprobs or top_k, or ask for fewer tokens at once"
    )


def require_top_k_room(tokens: int, k: int) -> None:
    if (size := tokens * k * ID_AND_LOGPROB_BYTES) > MAX_CANDIDATE_BYTES:
        raise InvalidRequestError(
            f"k={k} for {tokens} tokens would take {size / 2**30:.1f} GiB, and the limit is "
            f"{MAX_CANDIDATE_BYTES / 2**30:g} GiB; lower k, or score fewer sequences at once"
        )


def require_padding_room(name: str, shape: tuple[int, ...], size: int) -> None:
    if size > MAX_CANDIDATE_BYTES:
        raise InvalidRequestError(
            f"padded to {list(shape)}, {name} would take {size / 2**30:.1f} GiB, and the limit is "
            f"{MAX_CANDIDATE_BYTES / 2**30:g} GiB; convert fewer samples at once, or set their {name} to None"
        )


class CandidateBudget:
    """What the results of one call have taken."""

    def __init__(self) -> None:
        self._bytes = 0

    def spend(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_CANDIDATE_BYTES:
            raise too_many_candidates("this call")
