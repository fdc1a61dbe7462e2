"""Turns a scheduled step into the `Batch` that a model's layers read."""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from ...device.stream import Stream
from ...kernels.attention_plan import WORK_WIDTH, AttentionMetadata, plan_decode, plan_prefill
from ...kernels.kv_layout import PAGE, KVSpec
from ...kernels.state_layout import StateMetadata, Wave
from ..models.base import Batch, Dimensions
from .cache_layout import CacheLayout
from .cache_manager import StateMove
from .input_batch import InputBatch
from .scheduler import PrefillChunk, RunningSequence, SchedulerConfig


class _Heads(NamedTuple):
    """Layers that agree in these share a plan."""

    group: int
    kv_heads: int


class BatchPlanner:
    def __init__(self, model: Dimensions, layout: CacheLayout, limits: SchedulerConfig, stream: Stream) -> None:
        self.inputs, self._stream, self._state_pages = InputBatch(limits, stream), stream, limits.needs.state_pages
        self._layers = [
            (layout.table(i), _Heads(layer.heads // layer.kv_heads, layer.kv_heads))
            if isinstance(layer, KVSpec)
            else None
            for i, layer in enumerate(model.layers)
        ]
        self._trims = any(limits.needs.windows)
        # A decode step reads its plan from these alone, so that a graph of it can be replayed.
        self.slots = torch.full((limits.slots,), self.inputs.empty_slot, dtype=torch.int32, device=stream.device)
        self._partial_starts = torch.zeros_like(self.slots)
        kinds = [layer[1] for layer in self._layers if layer] or [_Heads(1, 1)]
        self._work = {heads: self.slots.new_zeros(2 * limits.decode_chunks + 1, WORK_WIDTH) for heads in kinds}

    def prefill(self, chunks: list[PrefillChunk]) -> tuple[list[PrefillChunk], torch.Tensor, Batch]:
        """The chunks in the order of their rows, their tokens, and the batch."""
        self.inputs.sync([chunk.seq for chunk in chunks])
        waves = in_waves(chunks)
        chunks = [chunk for wave in waves for chunk in wave]
        tokens, batch = self._prefill(
            [chunk.seq.sequence.tokens[chunk.start : chunk.stop] for chunk in chunks],
            [chunk.seq.slot for chunk in chunks],
            [np.arange(chunk.start, chunk.stop) for chunk in chunks],
            [chunk.move for chunk in chunks if chunk.move],
            list(map(len, waves)),
        )
        return chunks, tokens, batch

    def idle_prefill(self) -> tuple[torch.Tensor, Batch]:
        """One that launches every kernel on a row that takes no part. It overwrites the first page."""
        moves = [StateMove(None, [0] * self._state_pages)] if self._state_pages else []
        return self._prefill([[]], [self.inputs.empty_slot], [np.arange(0)], moves, [1])

    def plan_decode(self, seqs: list[RunningSequence], rows: int) -> tuple[list[RunningSequence], bool]:
        """Upload the plan. Gives the sequences in the order of their rows, and whether it has wide items."""
        self.inputs.sync(seqs)
        slots = np.array([seq.slot for seq in seqs], dtype=np.int32)
        ends, lengths = self.inputs.stride_ends(slots), np.array([seq.computed for seq in seqs])
        trimmed = np.array([seq.allocation.trimmed for seq in seqs]) if self._trims else None
        plans = [plan_decode(slots, ends, lengths, *heads, trimmed) for heads in self._work]
        order = plans[0].order  # it does not depend on the heads, and nor do the partial results' places
        padded = np.full(rows, self.inputs.empty_slot, dtype=np.int32)
        padded[: len(seqs)] = slots[order]
        self._stream.upload_into(self.slots, padded)
        self._stream.upload_into(self._partial_starts, plans[0].partial_starts)
        for work, plan in zip(self._work.values(), plans, strict=True):
            self._stream.upload_into(work, plan.work)
        return [seqs[i] for i in order.tolist()], any(plan.wide for plan in plans)

    def decode(self, rows: int, wide: bool, partials: torch.Tensor) -> Batch:
        slots = self.slots[:rows]
        positions = self.inputs.state.position.index_select(0, slots)
        states = StateMetadata(self.inputs.state_table, slots, positions)
        return self._batch(slots, positions, self._work, states, self._partial_starts, partials, wide)

    def _prefill(
        self, tokens: list, slots: list[int], positions: list[np.ndarray], moves: list[StateMove], waves: list[int]
    ) -> tuple[torch.Tensor, Batch]:
        upload, lengths = self._stream.upload, list(map(len, positions))
        if idle := not sum(lengths):  # states are only copied, but a forward pass needs a row
            tokens[-1], positions[-1] = [0], np.array([-1])
        rows, places = [*lengths[:-1], lengths[-1] + idle], np.concatenate(positions)
        on_device, states = upload(places), None
        if moves:
            bounds, block_rows = np.cumsum([0, *lengths]), np.flatnonzero(places % PAGE == 0)
            segments = np.cumsum([0, *waves])
            edges = (segments, np.searchsorted(block_rows, bounds[segments]), bounds[segments])
            spans = (itertools.starmap(range, itertools.pairwise(each)) for each in edges)
            table = upload([(source or [-1] * len(target), target) for source, target in moves])
            entries = upload(np.repeat(np.arange(len(moves)), rows))
            states = StateMetadata(
                table, entries, on_device, upload(bounds), upload(np.append(block_rows, 0)), tuple(map(Wave, *spans))
            )
        work = {heads: upload(plan_prefill(rows, heads.group)) for heads in self._work}
        return upload(np.concatenate(tokens)), self._batch(upload(np.repeat(slots, rows)), on_device, work, states)

    def _batch(
        self,
        slots: torch.Tensor,
        positions: torch.Tensor,
        work: dict[_Heads, torch.Tensor],
        states: StateMetadata | None,
        partial_starts: torch.Tensor | None = None,
        partials: torch.Tensor | None = None,
        wide: bool = False,
    ) -> Batch:
        def paged(table: int, heads: _Heads) -> AttentionMetadata:
            planned = (work[heads], partial_starts, partials, wide)
            return AttentionMetadata(self.inputs.page_tables[table], slots, positions, *planned)

        return Batch(paged(0, next(iter(work))), [paged(*layer) if layer else states for layer in self._layers])


def in_waves(chunks: list[PrefillChunk]) -> list[list[PrefillChunk]]:
    """A chunk comes one wave after the one that ends with the state that it starts from."""
    waves: list[list[PrefillChunk]] = []
    written: dict[int, int] = {}
    for chunk in chunks:
        wave = written.get(chunk.move.source[0], -1) + 1 if chunk.move and chunk.move.source else 0
        if chunk.move:
            written[chunk.move.target[0]] = wave
        waves += [[]] * (wave == len(waves))
        waves[wave].append(chunk)
    return waves
