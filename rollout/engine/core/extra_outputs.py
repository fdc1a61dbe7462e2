"""What few requests ask of a decode step: the likeliest tokens, the ids that survived truncation, and the experts.

They are read off between replays of the graph, for those rows alone, so that other batches pay nothing.
"""

from collections import defaultdict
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
    """One row's extras, with an entry per step."""

    top: list[tuple[np.ndarray, np.ndarray]]
    kept: list[np.ndarray]
    routes: np.ndarray | None = None
    """For all steps, with a row per token from the first that the sample lacks."""


class ExtraOutputs:
    def __init__(self, seqs: list[RunningSequence], stream: Stream) -> None:
        self._seqs, self._stream = seqs, stream
        params = [seq.sequence.request.params for seq in seqs]
        self._top_groups = []
        for count in {p.top_logprobs for p in params} - {0}:
            for rows in _parts([row for row, p in enumerate(params) if p.top_logprobs == count]):
                temperatures = stream.upload([params[row].temperature or 1.0 for row in rows], np.float32)
                self._top_groups.append((count, rows, stream.upload(rows), temperatures))
        self._kept_groups = _parts([row for row, p in enumerate(params) if p.return_kept_ids])
        self._top: list = []
        self._kept: list = []
        self._routed_rows = [row for row, p in enumerate(params) if p.return_routed_experts]
        self._routes: list = []

    def read_step(self, logits: torch.Tensor, scores: ProcessedLogits) -> None:
        for count, rows, index, temperatures in self._top_groups:
            selected = logits.index_select(0, index)
            ids = top_ids(selected, count)
            self._top.append((rows, self._stream.download(ids, logprobs(selected, ids, temperatures))))
        for rows in self._kept_groups:
            values, cutoffs = (x.index_select(0, self._stream.upload(rows)) for x in scores)
            kept = values >= cutoffs[:, None]
            bits = functional.pad(kept, (0, -kept.shape[1] % 64)).view(len(kept), -1, 8)
            places = self._stream.upload(1 << np.arange(8), np.uint8)
            self._kept.append((rows, self._stream.download((bits * places).sum(dim=2, dtype=torch.uint8))))

    def read_routes(self, routes: torch.Tensor) -> None:
        """After the last step. They lie beside the keys, so those of a cached prompt are there too."""
        for rows in _parts(self._routed_rows):
            places = []
            for seq in (self._seqs[row] for row in rows):
                first = max(seq.routes_read, seq.sequence.sample.routed_tokens)
                pages, seq.routes_read = np.array(seq.allocation.tables[0][first // PAGE :]), seq.computed
                positions = np.arange(first, seq.computed)
                places.append(pages[positions // PAGE - first // PAGE] * PAGE + positions % PAGE)
            parts = self._stream.upload(np.concatenate(places)).split(_TOKENS_AT_ONCE)
            waits = [self._stream.download(routes.index_select(1, part)) for part in parts]
            self._routes.append((rows, np.cumsum(list(map(len, places)))[:-1], waits))

    def result(self) -> dict[int, ExtraOutput]:
        extras: dict[int, ExtraOutput] = defaultdict(lambda: ExtraOutput([], []))
        for rows, starts, waits in self._routes:
            by_token = np.concatenate([wait()[0].swapaxes(0, 1) for wait in waits])
            for row, experts in zip(rows, np.split(by_token, starts), strict=True):
                extras[row] = ExtraOutput([], [], experts)
        for rows, wait in self._top:
            for row, ids, values in zip(rows, *wait(), strict=True):
                extras[row].top.append((ids.copy(), values.copy()))
        for rows, wait in self._kept:
            for row, words in zip(rows, wait()[0].view(np.uint64), strict=True):
                used = np.flatnonzero(words)
                word, bit = np.divmod(np.flatnonzero(np.unpackbits(words[used].view(np.uint8), bitorder="little")), 64)
                extras[row].kept.append((used[word] * 64 + bit).astype(np.int32))
        return extras


def _parts(rows: list[int]) -> list[list[int]]:
    return [rows[first : first + _ROWS_AT_ONCE] for first in range(0, len(rows), _ROWS_AT_ONCE)]
