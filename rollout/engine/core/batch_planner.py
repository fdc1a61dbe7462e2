"""Turns a scheduled step into the `Batch` that a model's layers read."""

from collections.abc import Mapping, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch

from ...device.stream import Stream
from ...kernels.attention_plan import WORK_WIDTH, AttentionMetadata, DecodeWork, plan_decode, plan_prefill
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


class _Run(NamedTuple):
    slot: int
    start: int
    tokens: Sequence[int]
    move: StateMove | None


class Decoding(NamedTuple):
    """All that the launches of a decode step depend on."""

    rows: int
    wide: bool
    partials: torch.Tensor


class BatchPlanner:
    def __init__(
        self, model: Dimensions, layout: CacheLayout, limits: SchedulerConfig, inputs: InputBatch, stream: Stream
    ) -> None:
        self.inputs, self._stream, self._state_pages = inputs, stream, limits.needs.state_pages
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

    def with_prefill(
        self, chunks: list[PrefillChunk], decode: Decoding | None
    ) -> tuple[list[PrefillChunk], torch.Tensor, Batch]:
        """The chunks in the order of their rows, which follow any that decode; all rows' tokens; and the batch."""
        self.inputs.sync([chunk.seq for chunk in chunks])
        waves = in_waves(chunks)
        chunks = [chunk for wave in waves for chunk in wave]
        runs = [_Run(seq.slot, start, seq.sequence.tokens[start:stop], move) for seq, start, stop, move in chunks]
        return chunks, *self._with_runs(runs, list(map(len, waves)), decode)

    def idle_prefill(self) -> tuple[torch.Tensor, Batch]:
        """One that launches every kernel on a row that takes no part. It overwrites the first page."""
        move = StateMove(None, [0] * self._state_pages) if self._state_pages else None
        return self._with_runs([_Run(self.inputs.empty_slot, 0, [], move)], [1], None)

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

    def decode(self, decode: Decoding) -> tuple[torch.Tensor, Batch]:
        """The tokens and the batch of the rows that `plan_decode` has planned, as the device has them now."""
        slots, state = self.slots[: decode.rows], self.inputs.state
        positions = state.position.index_select(0, slots)
        # A row that has ended reads some token or other, and writes nothing.
        tokens = state.tokens[slots, positions].clamp_(min=0)
        return tokens, self._batch(slots, positions, decode, dict.fromkeys(self._work), [])

    def _with_runs(self, runs: list[_Run], waves: list[int], decode: Decoding | None) -> tuple[torch.Tensor, Batch]:
        upload, first, lengths = self._stream.upload, decode.rows if decode else 0, [len(run.tokens) for run in runs]
        idle = not sum(lengths)  # states are only copied, but the kernels need a row
        rows = [*lengths[:-1], lengths[-1] + idle]
        places = np.concatenate([*(run.start + np.arange(len(run.tokens)) for run in runs), [-1] * idle])
        tokens = upload(np.concatenate([*(run.tokens for run in runs), [0] * idle]))
        slots, positions = upload(np.repeat([run.slot for run in runs], rows)), upload(places)
        if decode:
            earlier, batch = self.decode(decode)
            pairs = ((earlier, tokens), (batch.rows.slots, slots), (batch.positions, positions))
            tokens, slots, positions = map(torch.cat, pairs)
        states: list[tuple[StateMetadata, Wave | None]] = []
        if moves := [run.move for run in runs if run.move]:
            bounds, block_rows = np.cumsum([first, *lengths]), first + np.flatnonzero(places % PAGE == 0)
            table = upload([(source or [-1] * len(target), target) for source, target in moves])
            entries = upload(np.repeat([0, *range(len(moves))], [first, *rows]))
            metadata = StateMetadata(table, entries, positions, upload(bounds), upload(np.append(block_rows, 0)))
            segments = np.cumsum([0, *waves])
            edges = (segments, np.searchsorted(block_rows, bounds[segments]), bounds[segments])
            states += ((metadata, wave) for wave in map(Wave, *(starmap(range, pairwise(each)) for each in edges)))
        work = {heads: upload(plan_prefill(rows, heads.group, first)) for heads in self._work}
        return tokens, self._batch(slots, positions, decode, work, states)

    def _batch(
        self,
        slots: torch.Tensor,
        positions: torch.Tensor,
        decode: Decoding | None,
        prefill_work: Mapping[_Heads, torch.Tensor | None],
        states: list[tuple[StateMetadata, Wave | None]],
    ) -> Batch:
        def paged(table: int, heads: _Heads) -> AttentionMetadata:
            work = decode and DecodeWork(
                decode.rows, self._work[heads], self._partial_starts, decode.partials, decode.wide
            )
            return AttentionMetadata(self.inputs.page_tables[table], slots, positions, prefill_work[heads], work)

        if decode:
            states = [(StateMetadata(self.inputs.state_table, slots, positions[: decode.rows]), None), *states]
        return Batch(paged(0, next(iter(self._work))), [paged(*layer) if layer else states for layer in self._layers])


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
