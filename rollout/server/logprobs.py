"""Logprobs in the three shapes that clients read. A long answer spends its time here, so entries are plain dicts."""

from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ..engine.params import SamplingParams, has_mask, penalises, truncates
from ..engine.protocol import Sample
from .text import Vocabulary

LOWEST = -9999.0
"""It stands for minus infinity, which JSON lacks."""
UNRANKED = 2**31 - 1
"""The engine ranks only the likeliest tokens. TRL sorts by rank, so the others cannot have null."""

Top = dict[int, float]
"""The likeliest tokens at one position, the likeliest first."""


class PromptScores(NamedTuple):
    """For each token of a prompt but the first."""

    logprobs: list[float]
    top: list[Top]

    @classmethod
    def of(cls, logprobs: list[float], top: tuple[np.ndarray, np.ndarray] | None) -> "PromptScores":
        rows = zip(top[0].tolist(), np.maximum(top[1], LOWEST).tolist(), strict=True) if top else ()
        tops = [dict(zip(*row, strict=True)) for row in rows] if top else [{}] * len(logprobs)
        return cls([max(logprob, LOWEST) for logprob in logprobs], tops)


def is_reshaped(params: SamplingParams) -> bool:
    """If not, the sampler's distribution is the model's, without the ids that were cut and scaled up to 1."""
    return bool(penalises(params) or has_mask(params) or params.logit_bias or params.bad_words or params.min_tokens)


def likeliest(part: Sample, params: SamplingParams) -> list[Top]:
    """With the sampler's logprobs. The engine gives the model's likeliest tokens, from before sampling."""
    if not params.top_logprobs:
        return [{}] * len(part.tokens)
    tops, only_sampled = [], params.temperature == 0 or is_reshaped(params)
    for at, (ids, values) in enumerate(part.top):
        token, logprob = part.tokens[at], part.sampler_logprobs[at]
        if only_sampled:  # greedy sampling can draw no other, and otherwise no other was asked for
            others = [other for other in ids.tolist() if other != token][: params.top_logprobs - 1]
            tops.append({token: logprob} | dict.fromkeys(others, LOWEST))
            continue
        if truncates(params):
            values = np.minimum(values + (logprob - part.logprobs[at]), 0)
            values = np.where(np.isin(ids, part.kept[at]), values, LOWEST) if part.kept else values
        top = dict(zip(ids.tolist(), np.maximum(values, LOWEST).tolist(), strict=True))
        if token in top:
            top[token] = logprob
        tops.append(top)
    return tops


def id_label(token: int) -> str:
    return f"token_id:{token}"


def for_chat(part: Sample, tops: list[Top], vocabulary: Vocabulary, as_ids: bool) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text, data = vocabulary.spelling(token)
        return {"token": id_label(token) if as_ids else text, "logprob": logprob, "bytes": data}

    content = list(map(entry, part.tokens, part.sampler_logprobs))
    for sampled, top in zip(content, tops, strict=True):
        sampled["top_logprobs"] = [entry(*item) for item in top.items()] if top else ()
    return {"content": content}


def for_generate(part: Sample, tops: list[Top]) -> dict[str, Any]:
    """Clients read `token` or `token_id`, depending on the release of vLLM that they were written for."""

    def others(top: Top) -> list[dict[str, Any]]:
        return [{"token": id_label(token), "token_id": token, "logprob": logprob} for token, logprob in top.items()]

    content = [
        {"token": id_label(token), "token_id": token, "logprob": logprob, "top_logprobs": others(top) if top else ()}
        for token, logprob, top in zip(part.tokens, part.sampler_logprobs, tops, strict=True)
    ]
    return {"content": content}


def for_completion(
    tokens: Sequence[int],
    logprobs: Sequence[float | None],
    tops: list[Top],
    label: Callable[[int], str],
    offset: int,
) -> dict[str, Any]:
    """`offset` is the length of the labels so far. A prompt's first token has no logprob."""
    labels = list(map(label, tokens))
    return {
        "tokens": labels,
        "token_logprobs": logprobs,
        "top_logprobs": [
            None if logprob is None else _by_label(top, label) | {name: logprob} if top else {name: logprob}
            for name, logprob, top in zip(labels, logprobs, tops, strict=True)
        ],
        "text_offset": list(accumulate(map(len, labels), initial=offset))[:-1],
    }


def _by_label(top: Top, label: Callable[[int], str]) -> dict[str, float]:
    """Of tokens with the same text, the likeliest counts."""
    labelled: dict[str, float] = {}
    for token, logprob in top.items():
        labelled.setdefault(label(token), logprob)
    return labelled


def for_prompt(prompt: array, scores: PromptScores, k: int, vocabulary: Vocabulary) -> list[dict[int, Any] | None]:
    def entry(token: int, logprob: float, rank: int | None) -> dict[str, Any]:
        return {"logprob": logprob, "rank": rank, "decoded_token": vocabulary.spelling(token)[0]}

    positions: list[dict[int, Any] | None] = [None]
    for token, logprob, top in zip(prompt[1:], scores.logprobs, scores.top, strict=True):
        ranked = {other: entry(other, top[other], rank) for rank, other in zip(range(1, k + 1), top, strict=False)}
        positions.append({token: entry(token, logprob, UNRANKED if k else None)} | ranked)
    return positions
