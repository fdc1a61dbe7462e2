"""What few requests ask of a decode step: the likeliest tokens, the ids that survived truncation, and the experts.

They are read off between replays of the graph, for those rows alone, so that other batches pay nothing.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from ...device.stream import Stream
from ...kernels.kv_layout import PAGE
from ...kernels.logits_processing import ProcessedLogits
from ...kernels.logprobs import logprobs
from ...kernels.top_ids import top_ids
from .scheduler import RunningSequence

_ROWS_AT_ONCE = 128
"""Bounds the copies of logits, which the memory budget does not count."""
_TOKENS_AT_ONCE = 1 << 15
"""The same for the copies of routes."""


class ExtraOutput(NamedTuple):
    """One row's extras, with an entry per token."""

    top: list[tuple[np.ndarray, np.ndarray]]
    kept: list[np.ndarray]
    routes: np.ndarray | None = None
    """For all steps, with a row per token from `first_route` on. Rows of rejected drafts may follow."""
    first_route: int = 0


class ExtraOutputs:
    def __init__(self, seqs: list[RunningSequence], width: int, stream: Stream) -> None:
        """Each sequence has `width` rows."""
        self._seqs, self._width, self._stream, self._step = seqs, width, stream, 0
        params = [seq.sequence.request.params for seq in seqs for _ in range(width)]
        self._top_groups = []
        for count in {p.top_logprobs for p in params} - {0}:
            for rows in _parts([row for row, p in enumerate(params) if p.top_logprobs == count]):
                temperatures = stream.upload([params[row].temperature or 1.0 for row in rows], np.float32)
                self._top_groups.append((count, rows, stream.upload(rows), temperatures))
        self._kept_groups = _parts([row for row, p in enumerate(params) if p.return_kept_ids])
        self._top: list = []
        self._kept: list = []
        self._routed_rows = [row for row, p in enumerate(params[::width]) if p.return_routed_experts]
        self._routes: list = []

    def read_step(self, logits: torch.Tensor, scores: ProcessedLogits) -> None:
        for count, rows, index, temperatures in self._top_groups:
            selected = logits.index_select(0, index)
            ids = top_ids(selected, count)
            self._top.append((self._step, rows, self._stream.download(ids, logprobs(selected, ids, temperatures))))
        for rows in self._kept_groups:
            values, cutoffs = (x.index_select(0, self._stream.upload(rows)) for x in scores)
            kept = values >= cutoffs[:, None]
            bits = functional.pad(kept, (0, -kept.shape[1] % 64)).view(len(kept), -1, 8)
            places = self._stream.upload(1 << np.arange(8), np.uint8)
            self._kept.append((self._step, rows, self._stream.download((bits * places).sum(dim=2, dtype=torch.uint8))))
        self._step += 1

    def read_routes(self, routes: torch.Tensor) -> None:
        """After the last step. They lie beside the keys, so those of a cached prompt are there too."""
        for rows in _parts(self._routed_rows):
            places, firsts = [], []
            for seq in (self._seqs[row] for row in rows):
                firsts.append(first := max(seq.routes_read, seq.sequence.sample.routed_tokens))
                pages, seq.routes_read = np.array(seq.allocation.tables[0][first // PAGE :]), len(seq.sequence.tokens)
                positions = np.arange(first, seq.computed)
                places.append(pages[positions // PAGE - first // PAGE] * PAGE + positions % PAGE)
            parts = self._stream.upload(np.concatenate(places)).split(_TOKENS_AT_ONCE)
            waits = [self._stream.download(routes.index_select(1, part)) for part in parts]
            self._routes.append((rows, firsts, np.cumsum(list(map(len, places)))[:-1], waits))

    def result(self, taken: np.ndarray | None) -> dict[int, ExtraOutput]:
        """By sequence. With drafts, `taken` says how many rows of each have counted in each step."""
        extras: dict[int, ExtraOutput] = defaultdict(lambda: ExtraOutput([], []))

        def counted(reads: list) -> Iterator[tuple[ExtraOutput, list[np.ndarray]]]:
            for step, rows, wait in reads:
                for row, *arrays in zip(rows, *wait(), strict=True):
                    sequence, nth = divmod(row, self._width)
                    if taken is None or nth < taken[step, sequence]:
                        yield extras[sequence], arrays

        for rows, firsts, starts, waits in self._routes:
            by_token = np.concatenate([wait()[0].swapaxes(0, 1) for wait in waits])
            for row, first, experts in zip(rows, firsts, np.split(by_token, starts), strict=True):
                extras[row] = ExtraOutput([], [], experts, first)
        for extra, (ids, values) in counted(self._top):
            extra.top.append((ids.copy(), values.copy()))
        for extra, (packed,) in counted(self._kept):
            used = np.flatnonzero(words := packed.view(np.uint64))
            word, bit = np.divmod(np.flatnonzero(np.unpackbits(words[used].view(np.uint8), bitorder="little")), 64)
            extra.kept.append((used[word] * 64 + bit).astype(np.int32))
        return extras


def _parts(rows: list[int]) -> list[list[int]]:
    return [rows[first : first + _ROWS_AT_ONCE] for first in range(0, len(rows), _ROWS_AT_ONCE)]
