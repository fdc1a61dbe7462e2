"""Runs scheduled steps on the device. Launching does not wait for a step: it returns functions that do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ...common.garbage import no_garbage_collection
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
from .draft_policy import Verdicts
from .draft_rows import DraftRows, judge
from .drafters.base import Drafter, Workspace
from .extra_outputs import ExtraOutput, ExtraOutputs
from .host_cache import HostCache
from .input_batch import InputBatch
from .memory_plan import largest_attention, logit_rows
from .scheduler import RunningSequence, SchedulerConfig, Step
from .scoring import PrefillOutput, no_scores, score
from .shapes import Shape, graph_shapes, shape_of


class DecodeOutput(NamedTuple):
    """The result of a decode. Row `i` is `seqs[i]`, and has `counts[i]` tokens."""

    seqs: list[RunningSequence]
    counts: np.ndarray
    tokens: np.ndarray
    logprobs: np.ndarray
    sampler_logprobs: np.ndarray
    extras: dict[int, ExtraOutput]
    booked: int
    """How many tokens each row could have had."""
    verdicts: Verdicts | None


class ModelRunner:
    def __init__(
        self,
        model: Model,
        layout: CacheLayout,
        limits: SchedulerConfig,
        constraints: Constraints,
        stream: Stream,
        drafter: Callable[[Workspace], Drafter],
    ) -> None:
        sizes, dtype, device = model.dimensions, layout.dtype, stream.device
        self._model, self.limits, self.stream = model, limits, stream
        self.kv_arena = Arena(limits.pages * layout.page_bytes, device)
        cache, own = layout.cache(self.kv_arena.bytes), slice(len(sizes.layers))
        self._cache = cache._replace(layers=cache.layers[own])
        self.host_cache = HostCache(layout.by_page(self.kv_arena.bytes), limits.host_pages.most, stream)
        self._inputs = InputBatch(limits, constraints, stream)
        self._planner = BatchPlanner(own, layout, limits, self._inputs, stream)

        # A decode step writes nothing else, so that a graph of it can be replayed.
        self._counts = torch.zeros_like(self._planner.slots)
        meta, widest = torch.device("meta"), largest_attention(layout.model)
        scratch = [
            new_partials(limits.decode_chunks, widest.heads, widest.head_dim, meta),
            torch.empty(logit_rows(limits), sizes.vocab_size, dtype=dtype, device=meta),
            *new_processed_logits(limits.decode_rows, sizes.vocab_size, meta),
        ]
        self.scratch_arena, (self._partials, self._logits, *scores) = Arena.holding(scratch, device)
        self._scores = ProcessedLogits(*scores)
        self._record = new_sampler_output(
            limits.slots, limits.decode_steps * max(limits.draft_widths, default=1), device=device
        )

        scratch_space = (self._partials, self._logits, self._scores)
        self._drafter = drafter(
            Workspace(self._inputs, layout, limits, stream, cache.layers[own.stop :], *scratch_space)
        )
        self._draft_rows = DraftRows(self._inputs.state, limits, model.tp_group)
        self.working_memory: list[Arena | HostCache] = [
            self.kv_arena,
            self.scratch_arena,
            self.host_cache,
            *self._drafter.arenas,
        ]

        self._shapes = graph_shapes(limits) if device.type == "cuda" and model.capturable else []
        self.decode_sizes = {(shape.decoding, shape.width) for shape in self._shapes if not shape.chunks}
        self.graphs: dict[tuple[str, Shape], torch.cuda.CUDAGraph] = {}
        """Of `_draft`, `_forward` and `_sample`, by name and shape. Between them, the host can make masks."""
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
        self._inputs.sync([*step.seqs, *dict.fromkeys(chunk.seq for chunk in step.chunks)], self._drafter.admit)
        shape = shape_of(step, self._shapes)
        if not step.seqs:
            return [self._with_prefill(step, shape)]
        seqs, shape = self._planner.plan_decode(step.seqs, shape)
        shape = shape._replace(wide=self._drafter.plan_decode(step.seqs, shape) or shape.wide)
        counts, drafts = self._counts.zero_()[: len(seqs)], self._draft_rows.drafts(shape)
        extras, waits, verified = ExtraOutputs(seqs, step.width, self.stream), [], []
        has_grammar = any(seq.sequence.request.params.structured_outputs for seq in seqs)
        for left in reversed(range(step.steps)):
            if drafts is not None:
                self._replay(self._draft, shape.drafted)
            drafted = self.stream.download(drafts) if has_grammar and drafts is not None else None
            if step.chunks:
                waits = [self._with_prefill(step, shape)]
            else:
                self._replay(self._forward, shape)
            if not left:  # before anything is recorded, since a sequence that ends gives up its pages
                extras.read_routes(self._cache.routes)
            if has_grammar:  # on a GPU, this runs beside the forward pass
                record_earlier()
                self._inputs.sync_grammars(seqs, drafted()[0] if drafted else np.empty((len(seqs), 0), np.int32))
            self._replay(self._sample, shape.sampled)
            extras.read_step(self._logits, self._scores)
            if drafts is not None:
                verified.append(self.stream.download(drafts[: len(seqs)], counts))
        booked = step.steps * step.width
        wait = self.stream.download(counts, *(tensor[: len(seqs)] for tensor in self._record))

        def result() -> DecodeOutput:
            totals, *record = wait()
            tokens, logprobs, sampler_logprobs = (each[:, :booked] for each in record)
            taken, verdicts = judge(verified) if verified else (None, None)
            return DecodeOutput(
                seqs, totals, tokens, logprobs, sampler_logprobs, extras.result(taken), booked, verdicts
            )

        return [*waits, result]

    def _with_prefill(self, step: Step, shape: Shape) -> Callable[[], PrefillOutput | DecodeOutput]:
        chunks = self._planner.plan_prefill(step.chunks, len(step.seqs), shape)
        self._drafter.plan_prefill(step.chunks, len(step.seqs), shape)
        if not any(chunk.seq.sequence.request.scoring for chunk in chunks):
            self._replay(self._forward, shape)
            return no_scores(self.stream)
        hidden = self._hidden(shape, cache_only=False)
        wait = score(self._model, hidden[len(step.seqs) :], chunks, self._logits, self.stream)
        self._make_logits(hidden[: shape.decoding])
        return wait

    def _draft(self, shape: Shape) -> None:
        self._draft_rows.fill(shape, self._planner.slots[: shape.decoding], self._drafter)

    def _forward(self, shape: Shape) -> None:
        self._make_logits(self._hidden(shape, cache_only=not self._drafter.reads_hidden_states)[: shape.sampled.rows])

    def _hidden(self, shape: Shape, cache_only: bool) -> torch.Tensor:
        tokens, batch = self._planner.batch(shape, self._partials, positions := self._draft_rows.positions(shape))
        for given, read in self._model.read_as:
            tokens = tokens.masked_fill(tokens == given, read)
        hidden = self._model.forward(tokens, self._cache, batch, cache_only)
        self._drafter.follow(shape, self._planner.slots[: shape.decoding], hidden, positions)
        return hidden

    def _make_logits(self, hidden: torch.Tensor) -> None:
        if len(hidden):
            self._model.logits(hidden, self._logits[: len(hidden)])

    def _sample(self, shape: Shape) -> None:
        state, slots, rows = self._inputs.state, self._planner.slots[: shape.decoding], self._draft_rows
        draws = sample(
            self._logits[: shape.rows], state, self._planner.row_slots(shape), self._scores, rows.positions(shape)
        )
        self._model.tp_group.broadcast(draws.tokens)  # ranks on unlike chips must not drift apart
        advance(state, slots, draws, self._record, self._counts, rows.drafts(shape))
        self._drafter.settle(shape, slots, draws.tokens)

    def _replay(self, work: Callable[[Shape], None], shape: Shape) -> None:
        """From its graph, if it has one."""
        if graph := self.graphs.get((work.__name__, shape)):
            graph.replay()
        else:
            work(shape)

    def _launch_every_kernel(self) -> None:
        """Launch, on rows that take no part, all that a request can, so that none waits for the compiler."""
        limits, most = self.limits, self.limits.slots
        drafting = ((size, n) for n in limits.draft_widths for size in (1, min(most, limits.draft_rows // n)))
        for size, width in [(1, 1), (most, 1), *drafting]:
            shape = Shape(size * width, size, wide=True, width=width)
            if width > 1:
                self._draft(shape)
                self._forward(shape._replace(unsplit=True))
            self._forward(shape)
            self._sample(shape.sampled)
        for decoding in (0, 1, most):
            self._plan_idle_prefill(shape := Shape(decoding + 1, decoding, chunks=1))
            self._hidden(shape, cache_only=False)
        logprobs(self._logits[:1], self._counts[:1, None], self._scores.cutoffs[:1])
        self._model.compile_matmuls(max(limits.prefill_tokens + most, limits.draft_rows), len(self._logits))
        self._drafter.compile_matmuls(max(limits.prefill_tokens + most, limits.draft_rows))

    def _plan_idle_prefill(self, shape: Shape) -> None:
        self._planner.plan_idle_prefill(shape)
        self._drafter.plan_prefill([], shape.decoding, shape)

    def _capture_graphs(self) -> None:
        pool = torch.cuda.graph_pool_handle()
        for shape in reversed(self._shapes):  # the largest go first, so that the others fit in their memory
            if shape.chunks:
                self._plan_idle_prefill(shape)
            if shape.width > 1 and shape == shape.drafted:
                self._capture(pool, self._draft, shape)
            self._capture(pool, self._forward, shape)
        for shape in sorted({shape.sampled for shape in self._shapes}, reverse=True):
            self._capture(pool, self._sample, shape)
        self.stream.synchronize()

    @no_garbage_collection()  # freeing an old graph, such as a failed engine's, would end the capture
    def _capture(self, pool: Any, work: Callable[[Shape], None], shape: Shape) -> None:
        work(shape)  # nothing may be compiled or loaded during a capture
        graph = self.graphs[work.__name__, shape] = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work(shape)
        finally:
            graph.capture_end()
