"""The logprobs of tokens that were given, or of the likeliest ones, from the hidden states of a prefill."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ...device.stream import Stream
from ...kernels.logprobs import logprobs
from ...kernels.top_ids import top_ids
from ..models.base import Model
from .scheduler import PrefillChunk


class ChunkScores(NamedTuple):
    """A row for each token: its successor and that one's logprob, or else the `top_logprobs` likeliest successors."""

    chunk: PrefillChunk
    ids: np.ndarray
    logprobs: np.ndarray


class PrefillOutput(NamedTuple):
    """The result of a prefill, for the chunks that are scored."""

    chunks: list[ChunkScores]


def score(
    model: Model, hidden: torch.Tensor, chunks: list[PrefillChunk], buffer: torch.Tensor, stream: Stream
) -> Callable[[], PrefillOutput]:
    """`hidden` starts with the rows of `chunks`. As many logits as `buffer` holds are made at once."""
    firsts = itertools.accumulate((chunk.stop - chunk.start for chunk in chunks), initial=0)
    by_k: dict[int, list[tuple[PrefillChunk, int]]] = {}
    for chunk, first in zip(chunks, firsts, strict=False):
        if (request := chunk.seq.sequence.request).scoring:
            by_k.setdefault(request.params.top_logprobs, []).append((chunk, first))
    waits = [_score_alike(model, hidden, placed, k, buffer, stream) for k, placed in by_k.items()]
    return lambda: PrefillOutput([scores for wait in waits for scores in wait()])


def no_scores(stream: Stream) -> Callable[[], PrefillOutput]:
    """Waits for a prefill with nothing to score, or the loop would run any number of steps ahead of the device."""
    done = stream.download()

    def result() -> PrefillOutput:
        done()
        return PrefillOutput([])

    return result


def _score_alike(
    model: Model,
    hidden: torch.Tensor,
    placed: list[tuple[PrefillChunk, int]],
    k: int,
    buffer: torch.Tensor,
    stream: Stream,
) -> Callable[[], list[ChunkScores]]:
    """`placed` has chunks with their first rows in `hidden`. All ask for the `k` likeliest tokens, or for none."""
    chunks = [chunk for chunk, _ in placed]
    lengths = [chunk.stop - chunk.start for chunk in chunks]
    rows = np.concatenate([first + np.arange(length) for (_, first), length in zip(placed, lengths, strict=True)])
    targets = np.concatenate([seq.sequence.tokens[start + 1 : stop + 1] for seq, start, stop, _ in chunks])
    temperatures = np.repeat([chunk.seq.sequence.request.params.temperature or 1.0 for chunk in chunks], lengths)
    upload, ids, values = stream.upload, [], []
    for first in range(0, len(rows), len(buffer)):
        part = slice(first, first + len(buffer))
        logits = model.logits(hidden.index_select(0, upload(rows[part])), buffer[: len(rows[part])])
        ids.append(top_ids(logits, k) if k else upload(targets[part, None]))
        values.append(logprobs(logits, ids[-1], upload(temperatures[part], np.float32)))
    wait, ends = stream.download(torch.cat(ids), torch.cat(values)), np.cumsum(lengths)[:-1]
    return lambda: list(map(ChunkScores, chunks, *(np.split(array, ends) for array in wait())))
