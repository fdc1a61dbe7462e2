"""Turns a scheduled step into the `Batch` that a model's layers read."""

from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch

from ...device.stream import Stream
from ...kernels.attention_plan import (
    PREFILLS,
    WORK_WIDTH,
    AttentionMetadata,
    DecodeWork,
    plan_decode,
    plan_prefill,
    plan_unsplit,
    rows_per_item,
    unsplit_is_faster,
)
from ...kernels.kv_layout import PAGE, KVSpec
from ...kernels.state_layout import StateMetadata, Wave
from ..models.base import Batch
from .cache_layout import CacheLayout
from .cache_manager import StateMove
from .input_batch import InputBatch
from .scheduler import PrefillChunk, RunningSequence, SchedulerConfig
from .shapes import Shape


class _Heads(NamedTuple):
    """Layers that agree in these share a plan."""

    group: int
    kv_heads: int


class _Run(NamedTuple):
    slot: int
    start: int
    tokens: Sequence[int]
    move: StateMove | None


class BatchPlanner:
    """Plans are uploaded to fixed addresses, and a forward pass reads them there, so that its graph can be replayed."""

    def __init__(
        self, layers: slice, layout: CacheLayout, limits: SchedulerConfig, inputs: InputBatch, stream: Stream
    ) -> None:
        """For the model that has these of the cache's `layers`."""
        self.inputs, self._stream, self._state_pages = inputs, stream, limits.needs.state_pages
        self._layers = [
            (layout.table(i), _Heads(layer.heads // layer.kv_heads, layer.kv_heads))
            if isinstance(layer, KVSpec)
            else None
            for i, layer in list(enumerate(layout.model.layers))[layers]
        ]
        self._trims, self._fp8 = any(limits.needs.windows), layout.kv_dtype != layout.dtype
        self.slots = torch.full((limits.slots,), self.inputs.empty_slot, dtype=torch.int32, device=stream.device)
        zeros, rows = self.slots.new_zeros, limits.prefill_tokens + limits.slots
        kinds = [layer[1] for layer in self._layers if layer] or [_Heads(1, 1)]
        self._partial_starts = zeros(limits.decode_rows)
        self._decode_work = {heads: zeros(2 * limits.decode_chunks + 1, WORK_WIDTH) for heads in kinds}
        self._unsplit_work = zeros(limits.slots, 2)
        self._prefill_rows = zeros(rows, 3)
        """Each has its token, slot and position."""
        self._prefill_work = {heads: zeros(rows + limits.slots, 2) for heads in kinds}
        self._prefill_states: Sequence[tuple[StateMetadata, Wave | None]] = []

    def plan_decode(self, seqs: list[RunningSequence], shape: Shape) -> tuple[list[RunningSequence], Shape]:
        """Gives the sequences in the order of their rows, and the shape with the kind of attention that it plans."""
        slots = np.array([seq.slot for seq in seqs], dtype=np.int32)
        ends, lengths = self.inputs.stride_ends(slots), np.array([seq.computed for seq in seqs])
        trimmed = np.array([seq.allocation.trimmed for seq in seqs]) if self._trims else None
        plans = [plan_decode(slots, ends, lengths, *heads, trimmed, shape.width) for heads in self._decode_work]
        order = plans[0].order  # it does not depend on the heads, and nor do the partial results' places
        upload, size = self._stream.upload_into, shape.decoding
        upload(self.slots, _padded(slots[order], size, self.inputs.empty_slot))
        upload(
            self._partial_starts, _padded(plans[0].partial_starts, size * shape.width, PREFILLS if shape.chunks else 0)
        )
        for work, plan in zip(self._decode_work.values(), plans, strict=True):
            upload(work, plan.work)
        unsplit = shape.width > 1 and all(
            unsplit_is_faster(plan, lengths, *heads, shape.width, self._fp8)
            for heads, plan in zip(self._decode_work, plans, strict=True)
        )
        if unsplit:
            upload(self._unsplit_work, _padded(plan_unsplit(plans[0], lengths, shape.width), size, 0))
        wide = unsplit or any(plan.wide for plan in plans)
        return [seqs[i] for i in order.tolist()], shape._replace(wide=wide, unsplit=unsplit)

    def plan_prefill(self, chunks: list[PrefillChunk], first: int, shape: Shape, shift: int = 0) -> list[PrefillChunk]:
        """Gives the chunks in the order of their rows, which start at `first`. A `shift` gives rows later tokens."""
        waves = in_waves(chunks)
        chunks = [chunk for wave in waves for chunk in wave]
        runs = [
            _Run(seq.slot, start, seq.sequence.tokens[start + shift : stop + shift], move)
            for seq, start, stop, move in chunks
        ]
        self._plan_runs(runs, list(map(len, waves)), first, shape)
        return chunks

    def plan_idle_prefill(self, shape: Shape) -> None:
        """One that launches every kernel on rows that take no part. It overwrites the first page."""
        move = StateMove(None, [0] * self._state_pages) if self._state_pages else None
        self._plan_runs([_Run(self.inputs.empty_slot, 0, [], move)], [1], shape.decoding, shape)

    def batch(
        self,
        shape: Shape,
        partials: torch.Tensor,
        given: torch.Tensor | None = None,
        known: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, Batch]:
        """The tokens and the batch of the planned rows. Those that decode are read as the device has them now.

        They stand at their sequences' last tokens, unless their positions are `given`. Tokens that are `known` are not
        looked up.
        """
        state, size, states = self.inputs.state, shape.sampled.rows, self._prefill_states if shape.chunks else []
        if size:
            slots = self.row_slots(shape)
            positions = state.position.index_select(0, slots) if given is None else given
            # A row that has ended reads some token or other, and writes nothing.
            tokens = state.tokens[slots, positions].clamp_(min=0) if known is None else known
            states = [(StateMetadata(self.inputs.state_table, slots, positions, tokens=shape.width), None), *states]
        if shape.chunks:
            rows = self._prefill_rows[: shape.rows]
            if size:
                prefills = self._partial_starts[:size, None] == PREFILLS
                rows[:size] = rows[:size].where(prefills, torch.stack([tokens, slots, positions], dim=1))
            tokens, slots, positions = (column.clone(memory_format=torch.contiguous_format) for column in rows.T)

        def paged(table: int, heads: _Heads) -> AttentionMetadata:
            work = self._prefill_work[heads][: _most_items(shape, heads)] if shape.chunks else None
            unsplit = self._unsplit_work[: shape.decoding] if shape.unsplit else None
            split = (self._decode_work[heads], self._partial_starts, partials, shape.wide)
            decode = DecodeWork(size, *split, shape.width, unsplit)
            return AttentionMetadata(self.inputs.page_tables[table], slots, positions, work, decode if size else None)

        layers = [paged(*layer) if layer else states for layer in self._layers]
        return tokens, Batch(paged(0, next(iter(self._decode_work))), layers)

    def row_slots(self, shape: Shape) -> torch.Tensor:
        """That of each decoding row."""
        return self.slots[: shape.decoding, None].expand(-1, shape.width).flatten().contiguous()

    def _plan_runs(self, runs: list[_Run], waves: list[int], first: int, shape: Shape) -> None:
        lengths = [len(run.tokens) for run in runs]
        bounds = np.cumsum([first, *lengths])
        rows = np.tile(np.array([0, self.inputs.empty_slot, -1], dtype=np.int32), (shape.rows, 1))
        for run, own in zip(runs, np.split(rows, bounds)[1:], strict=False):
            own[:, 0], own[:, 1], own[:, 2] = run.tokens, run.slot, run.start + np.arange(len(own))
        self._stream.upload_into(self._prefill_rows, rows)
        for heads, work in self._prefill_work.items():
            items = plan_prefill(lengths, heads.group, first)
            self._stream.upload_into(work, _padded(items, _most_items(shape, heads), 0))
        if moves := [run.move for run in runs if run.move]:
            upload, block_rows = self._stream.upload, np.flatnonzero(rows[:, 2] % PAGE == 0)
            table = upload([(source or [-1] * len(target), target) for source, target in moves])
            entries = _padded(np.repeat([0, *range(len(moves))], [first, *lengths]), shape.rows, len(moves) - 1)
            placed = (upload(entries), upload(rows[:, 2].copy()))
            metadata = StateMetadata(table, *placed, upload(bounds), upload([*block_rows, 0]))
            segments = np.cumsum([0, *waves])
            edges = (segments, np.searchsorted(block_rows, bounds[segments]), bounds[segments])
            each_wave = map(Wave, *(starmap(range, pairwise(each)) for each in edges))
            self._prefill_states = [(metadata, wave) for wave in each_wave]


def _most_items(shape: Shape, heads: _Heads) -> int:
    return shape.rows // rows_per_item(heads.group) + shape.chunks


def _padded(values: np.ndarray, length: int, filler: int) -> np.ndarray:
    padded = np.full((length, *values.shape[1:]), filler, dtype=np.int32)
    padded[: len(values)] = values
    return padded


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
