"""Runs scheduled steps on the device. Launching does not wait for a step: it returns functions that do."""

from collections.abc import Callable
from typing import Any, NamedTuple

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
from .batch_planner import BatchPlanner, Decoding
from .cache_layout import CacheLayout
from .constraints import Constraints
from .extra_outputs import ExtraOutput, ExtraOutputs
from .host_cache import HostCache
from .input_batch import InputBatch
from .memory_plan import largest_attention, logit_rows
from .scheduler import PrefillChunk, RunningSequence, SchedulerConfig, Step
from .scoring import PrefillOutput, score


class DecodeOutput(NamedTuple):
    """The result of a decode. Row `i` is `seqs[i]`, and has `counts[i]` tokens."""

    seqs: list[RunningSequence]
    counts: np.ndarray
    tokens: np.ndarray
    logprobs: np.ndarray
    sampler_logprobs: np.ndarray
    extras: dict[int, ExtraOutput]


class ModelRunner:
    def __init__(
        self, model: Model, dtype: torch.dtype, limits: SchedulerConfig, constraints: Constraints, stream: Stream
    ) -> None:
        sizes, device = model.dimensions, stream.device
        self._model, self.limits, self.stream = model, limits, stream
        layout = CacheLayout(sizes, dtype)
        self.kv_arena = Arena(limits.pages * layout.page_bytes, device)
        self._cache = layout.cache(self.kv_arena.bytes)
        self.host_cache = HostCache(layout.by_page(self.kv_arena.bytes), limits.host_pages.most, stream)
        self._inputs = InputBatch(limits, constraints, stream)
        self._planner = BatchPlanner(sizes, layout, limits, self._inputs, stream)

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
        self.graphs: dict[tuple[Any, ...], torch.cuda.CUDAGraph] = {}
        """Of `_forward` and `_sample`, by name and arguments. They are apart so that masks can be uploaded between."""
        if device.type == "cuda":
            compile_ahead(self._launch_every_kernel)
            self._launch_every_kernel()
            if model.capturable:
                self._capture_decode()

    def launch(
        self, step: Step, record_earlier: Callable[[], None]
    ) -> list[Callable[[], PrefillOutput | DecodeOutput]]:
        """A grammar's mask depends on the last token. So a step that has one calls `record_earlier`, which waits."""
        for transfer in step.transfers:
            self.host_cache.copy(transfer)
        if not step.seqs:
            return self._with_prefill(step.chunks, None)
        rows = len(step.seqs)
        if not step.chunks:
            rows = next((size for size in self._sizes if size >= rows), rows)
        seqs, wide = self._planner.plan_decode(step.seqs, rows)
        self._counts.zero_()
        extras, waits = ExtraOutputs(seqs, self.stream), []
        with_grammar = [seq for seq in seqs if seq.sequence.request.params.structured_outputs]
        for left in reversed(range(step.steps)):
            if step.chunks:
                waits = self._with_prefill(step.chunks, Decoding(rows, wide, self._partials))
            else:
                self._replay(self._forward, rows, wide)
            if not left:  # before anything is recorded, since a sequence that ends gives up its pages
                extras.read_routes(self._cache.routes)
            if with_grammar:  # on a GPU, this runs beside the forward pass
                record_earlier()
                self._inputs.sync_grammars(with_grammar)
            self._replay(self._sample, rows)
            extras.read_step(self._logits, self._scores)
        wait = self.stream.download(*(tensor[: len(seqs)] for tensor in (self._counts, *self._record)))
        return [*waits, lambda: DecodeOutput(seqs, *wait(), extras.result())]  # type: ignore[call-arg, arg-type]

    def _with_prefill(
        self, chunks: list[PrefillChunk], decode: Decoding | None
    ) -> list[Callable[[], PrefillOutput | DecodeOutput]]:
        chunks, tokens, batch = self._planner.with_prefill(chunks, decode)
        scoring, rows = any(chunk.seq.sequence.request.scoring for chunk in chunks), decode.rows if decode else 0
        hidden = self._model.forward(tokens, self._cache, batch, cache_only=not scoring)
        wait = score(self._model, hidden[rows:], chunks, self._logits, self.stream)
        if rows:
            self._model.logits(hidden[:rows], self._logits[:rows])
        return [wait]

    def _forward(self, rows: int, wide: bool) -> None:
        tokens, batch = self._planner.decode(Decoding(rows, wide, self._partials))
        self._model.logits(self._model.forward(tokens, self._cache, batch), self._logits[:rows])

    def _sample(self, rows: int) -> None:
        state, slots = self._inputs.state, self._planner.slots[:rows]
        draws = sample(self._logits[:rows], state, slots, self._scores)
        self._model.tp_group.broadcast(draws.tokens)  # ranks on unlike chips must not drift apart
        advance(state, slots, draws, self._record, self._counts)

    def _replay(self, work: Callable[..., None], *args: int) -> None:
        """From its graph, if it has one."""
        if graph := self.graphs.get((work.__name__, *args)):
            graph.replay()
        else:
            work(*args)

    def _launch_every_kernel(self) -> None:
        """Launch, on rows that take no part, all that a request can, so that none waits for the compiler."""
        self._forward(self.limits.slots, wide=True)
        self._sample(self.limits.slots)
        tokens, batch = self._planner.idle_prefill()
        self._model.forward(tokens, self._cache, batch)
        logprobs(self._logits[:1], self._counts[:1, None], self._scores.cutoffs[:1])
        self._model.compile_matmuls(self.limits.prefill_tokens + self.limits.slots, len(self._logits))

    def _capture_decode(self) -> None:
        most = self.limits.slots
        steps = (4, 8, 16, 32, *range(64, 1024, 64), *range(1024, most, 256))
        self._sizes = [*(size for size in steps if size < most), most]
        pool = torch.cuda.graph_pool_handle()
        # The largest go first, so that the others fit in their memory.
        for rows in reversed(self._sizes):
            self._forward(rows, wide=True)  # nothing may be compiled or loaded during a capture
            self._sample(rows)
            self._capture(pool, self._forward, rows, True)
            self._capture(pool, self._forward, rows, False)
            self._capture(pool, self._sample, rows)
        self.stream.synchronize()

    def _capture(self, pool: Any, work: Callable[..., None], *args: int) -> None:
        graph = self.graphs[work.__name__, *args] = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work(*args)
        finally:
            graph.capture_end()
