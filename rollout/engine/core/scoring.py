"""The logprobs of tokens that were given, from the hidden states of a prefill."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ...device.stream import Stream
from ...kernels.logprobs import logprobs
from ..models.base import Model
from .scheduler import PrefillChunk


class PrefillOutput(NamedTuple):
    """The result of a prefill: for chunks that are scored, the logprob of each token's successor."""

    chunks: list[tuple[PrefillChunk, np.ndarray]]


def score(
    model: Model, hidden: torch.Tensor, chunks: list[PrefillChunk], buffer: torch.Tensor, stream: Stream
) -> Callable[[], PrefillOutput]:
    """`hidden` has the rows of `chunks`, if any is scored. As many logits as `buffer` holds are made at once."""
    firsts = itertools.accumulate((chunk.stop - chunk.start for chunk in chunks), initial=0)
    placed = [
        (chunk, first) for chunk, first in zip(chunks, firsts, strict=False) if chunk.seq.sequence.request.scoring
    ]
    if not placed:  # the loop still waits, or it would run any number of steps ahead of the device
        done = stream.download()
        return lambda: PrefillOutput(list(zip([], done(), strict=True)))
    scored = [chunk for chunk, _ in placed]
    lengths = [chunk.stop - chunk.start for chunk in scored]
    rows = np.concatenate([first + np.arange(length) for (_, first), length in zip(placed, lengths, strict=True)])
    targets = np.concatenate([seq.sequence.tokens[start + 1 : stop + 1] for seq, start, stop, _ in scored])
    temperatures = np.repeat([chunk.seq.sequence.request.params.temperature or 1.0 for chunk in scored], lengths)
    upload, parts = stream.upload, []
    for first in range(0, len(rows), len(buffer)):
        part = slice(first, first + len(buffer))
        logits = model.logits(hidden.index_select(0, upload(rows[part])), buffer[: len(rows[part])])
        parts.append(logprobs(logits, upload(targets[part, None]), upload(temperatures[part], np.float32)))
    wait = stream.download(torch.cat(parts)[:, 0])
    return lambda: PrefillOutput(list(zip(scored, np.split(wait()[0], np.cumsum(lengths)[:-1]), strict=True)))
