"""Runs scheduled steps on the device. Launching does not wait for a step: it returns functions that do."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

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
from .constraints import Constraints
from .extra_outputs import ExtraOutput, ExtraOutputs
from .host_cache import HostCache
from .input_batch import InputBatch
from .memory_plan import largest_attention, logit_rows
from .scheduler import RunningSequence, SchedulerConfig, Step
from .scoring import PrefillOutput, no_scores, score
from .shapes import Shape, graph_shapes, shape_of

Size = TypeVar("Size", Shape, int)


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
        self, model: Model, layout: CacheLayout, limits: SchedulerConfig, constraints: Constraints, stream: Stream
    ) -> None:
        sizes, dtype, device = model.dimensions, layout.dtype, stream.device
        self._model, self.limits, self.stream = model, limits, stream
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

        self._shapes = graph_shapes(limits) if device.type == "cuda" and model.capturable else []
        self.graphs: dict[tuple[str, Shape | int], torch.cuda.CUDAGraph] = {}
        """Of `_forward` and `_sample`, by name and argument. They are apart so that masks can be uploaded between."""
        if device.type == "cuda":
            compile_ahead(self._launch_every_kernel)
            self._launch_every_kernel()
        if self._shapes:
            self._capture_graphs()

    def launch(
        self, step: Step, record_earlier: Callable[[], None]
    ) -> list[Callable[[], PrefillOutput | DecodeOutput]]:
        """A grammar's mask depends on the last token. So a step that has one calls `record_earlier`, which waits."""
        for transfer in step.transfers:
            self.host_cache.copy(transfer)
        shape = shape_of(step, self._shapes)
        if not step.seqs:
            return [self._with_prefill(step, shape)]
        seqs, wide = self._planner.plan_decode(step.seqs, shape)
        shape = shape._replace(wide=wide)
        self._counts.zero_()
        extras, waits = ExtraOutputs(seqs, self.stream), []
        with_grammar = [seq for seq in seqs if seq.sequence.request.params.structured_outputs]
        for left in reversed(range(step.steps)):
            if step.chunks:
                waits = [self._with_prefill(step, shape)]
            else:
                self._replay(self._forward, shape)
            if not left:  # before anything is recorded, since a sequence that ends gives up its pages
                extras.read_routes(self._cache.routes)
            if with_grammar:  # on a GPU, this runs beside the forward pass
                record_earlier()
                self._inputs.sync_grammars(with_grammar)
            self._replay(self._sample, shape.decoding)
            extras.read_step(self._logits, self._scores)
        wait = self.stream.download(*(tensor[: len(seqs)] for tensor in (self._counts, *self._record)))
        return [*waits, lambda: DecodeOutput(seqs, *wait(), extras.result())]  # type: ignore[call-arg, arg-type]

    def _with_prefill(self, step: Step, shape: Shape) -> Callable[[], PrefillOutput | DecodeOutput]:
        chunks = self._planner.plan_prefill(step.chunks, len(step.seqs), shape)
        if not any(chunk.seq.sequence.request.scoring for chunk in chunks):
            self._replay(self._forward, shape)
            return no_scores(self.stream)
        hidden = self._hidden(shape, cache_only=False)
        wait = score(self._model, hidden[len(step.seqs) :], chunks, self._logits, self.stream)
        self._make_logits(hidden[: shape.decoding])
        return wait

    def _forward(self, shape: Shape) -> None:
        self._make_logits(self._hidden(shape, cache_only=True)[: shape.decoding])

    def _hidden(self, shape: Shape, cache_only: bool) -> torch.Tensor:
        tokens, batch = self._planner.batch(shape, self._partials)
        return self._model.forward(tokens, self._cache, batch, cache_only)

    def _make_logits(self, hidden: torch.Tensor) -> None:
        if len(hidden):
            self._model.logits(hidden, self._logits[: len(hidden)])

    def _sample(self, rows: int) -> None:
        state, slots = self._inputs.state, self._planner.slots[:rows]
        draws = sample(self._logits[:rows], state, slots, self._scores)
        self._model.tp_group.broadcast(draws.tokens)  # ranks on unlike chips must not drift apart
        advance(state, slots, draws, self._record, self._counts)

    def _replay(self, work: Callable[[Size], None], size: Size) -> None:
        """From its graph, if it has one."""
        if graph := self.graphs.get((work.__name__, size)):
            graph.replay()
        else:
            work(size)

    def _launch_every_kernel(self) -> None:
        """Launch, on rows that take no part, all that a request can, so that none waits for the compiler."""
        most = self.limits.slots
        self._forward(Shape(most, most, wide=True))
        self._sample(most)
        for decoding in (0, 1, most):
            self._planner.plan_idle_prefill(shape := Shape(decoding + 1, decoding, chunks=1))
            self._hidden(shape, cache_only=False)
        logprobs(self._logits[:1], self._counts[:1, None], self._scores.cutoffs[:1])
        self._model.compile_matmuls(self.limits.prefill_tokens + most, len(self._logits))

    def _capture_graphs(self) -> None:
        pool = torch.cuda.graph_pool_handle()
        for shape in reversed(self._shapes):  # the largest go first, so that the others fit in their memory
            if shape.chunks:
                self._planner.plan_idle_prefill(shape)
            self._capture(pool, self._forward, shape)
        for rows in sorted({shape.decoding for shape in self._shapes}, reverse=True):
            self._capture(pool, self._sample, rows)
        self.stream.synchronize()

    def _capture(self, pool: Any, work: Callable[[Size], None], size: Size) -> None:
        work(size)  # nothing may be compiled or loaded during a capture
        graph = self.graphs[work.__name__, size] = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work(size)
        finally:
            graph.capture_end()
