"""Runs scheduled steps on the device. Launching never waits: it returns a function that waits for the result."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ...device.arena import Arena
from ...device.stream import Stream
from ...kernels.attention_plan import new_partials
from ...kernels.backend import compile_ahead
from ...kernels.logits_processing import ProcessedLogits, new_processed_logits
from ...kernels.logprobs import logprobs
from ...kernels.sampling import sample
from ...kernels.slots import advance, new_sampler_output
from ..models.base import Model
from .batch_planner import BatchPlanner
from .cache_layout import CacheLayout
from .extra_outputs import ExtraOutput, ExtraOutputs
from .memory_plan import largest_attention, logit_rows
from .scheduler import Decode, Prefill, PrefillChunk, RunningSequence, SchedulerConfig


class PrefillOutput(NamedTuple):
    """The result of a prefill: for chunks that are scored, the logprob of each token's successor."""

    chunks: list[tuple[PrefillChunk, np.ndarray]]


class DecodeOutput(NamedTuple):
    """The result of a decode. Row `i` is `seqs[i]`, and has `counts[i]` tokens."""

    seqs: list[RunningSequence]
    counts: np.ndarray
    tokens: np.ndarray
    logprobs: np.ndarray
    sampler_logprobs: np.ndarray
    extras: dict[int, ExtraOutput]


class ModelRunner:
    def __init__(self, model: Model, dtype: torch.dtype, limits: SchedulerConfig, stream: Stream) -> None:
        sizes, device = model.dimensions, stream.device
        self._model, self.limits, self.stream = model, limits, stream
        layout = CacheLayout(sizes, dtype)
        self.kv_arena = Arena(limits.pages * layout.page_bytes, device)
        self._cache = layout.cache(self.kv_arena.bytes)
        self._planner = BatchPlanner(sizes, layout, limits, stream)

        # A decode step writes nothing else, so that a graph of it can be replayed.
        self._counts = torch.zeros_like(self._planner.slots)
        meta, widest = torch.device("meta"), largest_attention(sizes)
        scratch = [
            new_partials(limits.decode_chunks, widest.heads, widest.head_dim, meta),
            torch.empty(logit_rows(limits.slots), sizes.vocab_size, dtype=dtype, device=meta),
            *new_processed_logits(limits.slots, sizes.vocab_size, meta),
        ]
        self.scratch_arena, (self._partials, self._logits, *scores) = Arena.holding(scratch, device)
        self._scores = ProcessedLogits(*scores)
        self._record = new_sampler_output(limits.slots, limits.decode_steps, device=device)

        self._sizes: list[int] = []
        self.graphs: dict[tuple[int, bool], torch.cuda.CUDAGraph] = {}
        """By the number of rows, and whether attention has wide work items."""
        if device.type == "cuda":
            compile_ahead(self._launch_every_kernel)
            self._launch_every_kernel()
            if model.capturable:
                self._capture_decode()

    def launch(self, step: Prefill | Decode) -> Callable[[], PrefillOutput | DecodeOutput]:
        return self._prefill(step.chunks) if isinstance(step, Prefill) else self._decode(step.seqs, step.steps)

    def _prefill(self, chunks: list[PrefillChunk]) -> Callable[[], PrefillOutput]:
        chunks, tokens, batch = self._planner.prefill(chunks)
        cache_only = not any(chunk.seq.sequence.request.scoring for chunk in chunks)
        hidden = self._model.forward(tokens, self._cache, batch, cache_only)
        lengths = [chunk.stop - chunk.start for chunk in chunks]
        placed = zip(chunks, itertools.accumulate(lengths, initial=0), strict=False)
        scored = [(chunk, first) for chunk, first in placed if chunk.seq.sequence.request.scoring]
        wait = self.stream.download(*([self._score(hidden, scored)] if scored else []))
        ends = np.cumsum([chunk.stop - chunk.start for chunk, _ in scored])

        def result() -> PrefillOutput:
            values = [part for array in wait() for part in np.split(array, ends[:-1])]
            return PrefillOutput([(chunk, part) for (chunk, _), part in zip(scored, values, strict=True)])

        return result

    def _score(self, hidden: torch.Tensor, scored: list[tuple[PrefillChunk, int]]) -> torch.Tensor:
        """Logprobs of the given chunks' next tokens, with only as many logits at once as the decode buffer holds."""
        rows = np.concatenate([first + np.arange(stop - start) for (_, start, stop, _), first in scored])
        targets = np.concatenate([seq.sequence.tokens[start + 1 : stop + 1] for (seq, start, stop, _), _ in scored])
        temperatures = np.repeat(
            [chunk.seq.sequence.request.params.temperature or 1.0 for chunk, _ in scored],
            [chunk.stop - chunk.start for chunk, _ in scored],
        )
        upload, parts = self.stream.upload, []
        for first in range(0, len(rows), len(self._logits)):
            part = slice(first, first + len(self._logits))
            logits = self._model.logits(hidden.index_select(0, upload(rows[part])), self._logits[: len(rows[part])])
            parts.append(logprobs(logits, upload(targets[part, None]), upload(temperatures[part], np.float32)))
        return torch.cat(parts)[:, 0]

    def _decode(self, seqs: list[RunningSequence], steps: int) -> Callable[[], DecodeOutput]:
        rows = next((size for size in self._sizes if size >= len(seqs)), len(seqs))
        seqs, wide = self._planner.plan_decode(seqs, rows)
        self._counts.zero_()

        extras = ExtraOutputs(seqs, self.stream)
        for _ in range(steps):
            if self.graphs:
                self.graphs[rows, wide].replay()
            else:
                self._decode_step(rows, wide)
            extras.read_step(self._logits, self._scores)
        extras.read_routes(self._cache.routes)
        wait = self.stream.download(*(tensor[: len(seqs)] for tensor in (self._counts, *self._record)))
        return lambda: DecodeOutput(seqs, *wait(), extras.result())  # type: ignore[call-arg, arg-type]

    def _decode_step(self, rows: int, wide: bool) -> None:
        state, batch = self._planner.inputs.state, self._planner.decode(rows, wide, self._partials)
        slots = batch.rows.slots
        # A row that has ended reads some token or other, and writes nothing.
        tokens = state.tokens[slots, batch.positions].clamp_(min=0)
        logits = self._model.logits(self._model.forward(tokens, self._cache, batch), self._logits[:rows])
        draws = sample(logits, state, slots, self._scores)
        self._model.tp_group.broadcast(draws.tokens)  # ranks on unlike chips must not drift apart
        advance(state, slots, draws, self._record, self._counts)

    def _launch_every_kernel(self) -> None:
        """Launch, on rows that take no part, all that a request can, so that none waits for the compiler."""
        self._decode_step(self.limits.slots, wide=True)
        tokens, batch = self._planner.idle_prefill()
        self._model.forward(tokens, self._cache, batch)
        logprobs(self._logits[:1], self._counts[:1, None], self._scores.cutoffs[:1])
        self._model.compile_matmuls(max(self.limits.prefill_tokens, self.limits.slots), len(self._logits))

    def _capture_decode(self) -> None:
        most = self.limits.slots
        steps = (4, 8, 16, 32, *range(64, 1024, 64), *range(1024, most, 256))
        self._sizes = [*(size for size in steps if size < most), most]
        pool = torch.cuda.graph_pool_handle()
        # The largest go first, so that the others fit in their memory.
        for rows, wide in itertools.product(reversed(self._sizes), (True, False)):
            if wide:  # nothing may be compiled or loaded during a capture
                self._decode_step(rows, wide)
            graph = self.graphs[rows, wide] = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._decode_step(rows, wide)
            finally:
                graph.capture_end()
        self.stream.synchronize()
