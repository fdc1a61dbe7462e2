"""Decides what runs next. Plain Python, with no tensors and no clock.

Prefill covers all of a sequence's tokens but the last, and never samples: every token is drawn by a decode
step. So a new sample, a sibling that shares its prompt, and a preempted or resumed one all start alike.

A step with drafts gives a sequence several rows. It is booked as if all were accepted, and the rest is rolled back
when its tokens are recorded.
"""

import itertools
import math
from array import array
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ...errors import RolloutError
from ...kernels.attention_plan import CHUNK
from ...kernels.backend import cdiv
from ...kernels.kv_layout import PAGE
from ..protocol import Request, Sample
from .cache_manager import Allocation, CacheManager, PageNeeds, StateMove
from .draft_policy import DraftPolicy, StepCost
from .host_pool import HostPages, Transfer
from .stop_checker import StopChecker
from .waiting_queue import WaitingQueue

_SPREAD_STEPS = 24
"""The most steps that prefills are spread over, so that they can use arithmetic which decoding leaves idle."""


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    key: int
    tokens: array
    """The prompt and all tokens recorded so far. Before the first and after the last, the request's own prompt."""
    stop_ids: frozenset[int]
    sample: Sample = field(default_factory=Sample)
    running: "RunningSequence | None" = None
    stop_checker: StopChecker | None = None
    episode: int = 0
    """Its place in the queue, which a later turn has from the first."""
    known: int = 0
    """How many of its tokens have been computed before. They count as recomputed if the cache has lost them."""


@dataclass(slots=True, eq=False)
class RunningSequence:
    """A sequence while it has a slot. After a preemption it gets a new one, and results for the old are dropped."""

    sequence: Sequence
    slot: int
    allocation: Allocation
    computed: int
    """Tokens that are in the cache, or will be once the scheduled steps have run. With drafts, at most so many."""
    past_end: int = 0
    """What is booked beyond its greatest length. With `computed`, it adds up to all that is recorded or booked."""
    routes_read: int = 0
    """Tokens whose experts have been read off, if the request asks for them."""
    failure: RolloutError | None = None
    """Why its grammar cannot go on."""


class PrefillChunk(NamedTuple):
    seq: RunningSequence
    start: int
    stop: int
    move: StateMove | None = None
    """If the model has recurrent layers. A chunk may then be empty, and only copy a state."""


class Step(NamedTuple):
    """Chunks to prefill and sequences to decode. If there are both, they share one forward pass."""

    chunks: list[PrefillChunk]
    seqs: list[RunningSequence]
    steps: int
    """How often the sequences decode, which is once with chunks or a grammar. One that ends early sits out the rest."""
    transfers: list[Transfer]
    """Pages to copy to and from the host first."""
    width: int = 1
    """The rows of each sequence in each of the `steps`: one, and one for each draft."""


class SchedulerConfig(NamedTuple):
    pages: int
    slots: int
    max_length: int
    prefill_tokens: int
    decode_steps: int
    decode_chunks: int
    """The most attention chunks, summed over its rows, that a decode step has room for."""
    needs: PageNeeds = PageNeeds()
    host_pages: HostPages = HostPages()
    mixed_rows: tuple[int, ...] = ()
    """The sizes of the steps that prefill a little beside their decoding, in ascending order. They have graphs."""
    draft_widths: tuple[int, ...] = ()
    """The rows that a step with drafts may give each sequence. There are none without speculation."""
    draft_rows: int = 0
    """The most rows of such a step."""
    step_cost: StepCost = StepCost()

    @property
    def decode_rows(self) -> int:
        """The most rows that a step decodes, with drafts or without."""
        return max(self.slots, self.draft_rows)


class Scheduler:
    def __init__(self, limits: SchedulerConfig, graphs: Collection[tuple[int, int]] = ()) -> None:
        """`graphs` is for the `DraftPolicy`."""
        self.limits = limits
        self.cache = CacheManager(limits.pages, limits.needs, limits.host_pages)
        self.drafts = DraftPolicy(limits.step_cost, limits.draft_widths, graphs)
        self.waiting: WaitingQueue[Sequence] = WaitingQueue()
        """Older episodes go first, so that they end and leave their room to the others."""
        self.running: dict[RunningSequence, None] = {}
        """Oldest first."""
        self.prefilled_tokens = self.cached_tokens = self.recomputed_tokens = 0
        self.started_sequences = self.preemptions = 0
        self.lacks_room = False
        """Whether a sequence waited for pages when the last step was scheduled."""
        self._episodes, self._requeued = itertools.count(), itertools.count(-1, -1)
        self._slots = list(reversed(range(limits.slots)))
        self._prefilling: RunningSequence | None = None
        self._in_burst = False
        """Whether the last step was a full one. Spreading out the rest of a batch would only make it end later."""
        self._trims = any(limits.needs.windows)

    def add(self, sequence: Sequence) -> None:
        episode = None
        if not sequence.request.scoring:
            episode, sequence.known = self.cache.recognise(sequence.tokens)
        sequence.episode = next(self._episodes) if episode is None else episode
        self.waiting.add(sequence, sequence.episode)

    def finish(self, sequence: Sequence) -> None:
        """Remove a sequence that has its answer, and which a later turn may so go on from."""
        if (seq := sequence.running) and sequence.sample.tokens:
            self.cache.expect_turn(seq.allocation, sequence.episode, len(sequence.request.prompt), len(sequence.tokens))
        self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Steps in flight may still write to its pages, but they run before any step that reuses them."""
        self.waiting.remove(sequence)
        if seq := sequence.running:
            del self.running[seq]
            self.cache.release(seq.allocation, seq.computed)
            self._slots.append(seq.slot)
            sequence.running = None
            if seq is self._prefilling:
                self._prefilling = None

    def schedule(self) -> Step | None:
        for seq in self.running if self._trims else ():
            self.cache.trim(seq.allocation)
        self.lacks_room = False
        chunks = self._schedule_prefill()
        seqs, steps, width = self._schedule_decode(chunks)
        self.cache.step_scheduled()
        return Step(chunks, seqs, steps, self.cache.host.take_transfers(), width) if chunks or seqs else None

    def recorded(self, seq: RunningSequence, unused: int = 0) -> None:
        """The sequence has new tokens, whose pages follow-up prompts can reuse: `unused` fewer than were booked."""
        if unused:
            seq.computed -= max(unused - seq.past_end, 0)
            seq.past_end = max(seq.past_end - unused, 0)
        self.cache.publish(seq.allocation, seq.sequence.tokens, len(seq.sequence.tokens) - 1)

    def weights_changed(self, keep_cache: bool = False) -> None:
        """Sequences with nothing to show yet start over, so that they owe nothing to the old weights."""
        for seq in reversed(list(self.running)):
            if not seq.sequence.sample.tokens:
                self._requeue(seq.sequence)
        if not keep_cache:
            self._forget()

    def cache_lost(self) -> None:
        """Every sequence is computed again."""
        for seq in reversed(list(self.running)):
            self._requeue(seq.sequence)
        self._forget()

    def _forget(self) -> None:
        self.cache.forget()
        for sequence in self.waiting:
            sequence.known = 0

    def _prefill_budget(self) -> int:
        """The decoding rows count too, so that a full step has a round number of rows."""
        most = self.limits.prefill_tokens
        decoding = sum(seq is not self._prefilling and _steps_left(seq) > 0 for seq in self.running)
        if decoding and self.limits.mixed_rows and not self._in_burst:
            backlog = self._backlog()
            for rows in self.limits.mixed_rows:
                if rows > decoding and backlog <= _SPREAD_STEPS * (rows - decoding):
                    return rows - decoding
        self._in_burst = True
        return max(most - decoding, most // 2, min(most, PAGE))

    def _backlog(self) -> float:
        """About how many tokens there is room to prefill now. Scores count as endless, since they have no graphs."""
        room, pending = self.cache.pool.available * PAGE // len(self.limits.needs.windows), []
        if seq := self._prefilling:
            pending.append((seq.sequence, seq.computed))
        for sequence in itertools.islice(self.waiting, len(self._slots)):
            pending.append((sequence, sequence.known))
            if (room := room - len(sequence.tokens)) < 0:
                break
        return sum(math.inf if each.request.scoring else len(each.tokens) - known for each, known in pending)

    def _schedule_prefill(self) -> list[PrefillChunk]:
        chunks, budget = [], self._prefill_budget()
        while budget and (seq := self._prefilling or self._admit()):
            self._prefilling, allocation, tokens = seq, seq.allocation, seq.sequence.tokens
            start, last = seq.computed, len(tokens) - 1
            stop = self.cache.reach(allocation, start + budget, last)
            if start == stop < last:
                break
            budget -= stop - start
            self.prefilled_tokens += stop - start
            self.recomputed_tokens += max(min(stop, seq.sequence.known) - start, 0)
            seq.computed = stop
            # A layer writes all keys before it reads any, so even the rest of this batch can share these pages.
            self.cache.publish(allocation, tokens, stop)
            move = self.cache.move_state(allocation, stop) if allocation.states else None
            if stop > start or move:
                chunks.append(PrefillChunk(seq, start, stop, move))
            if stop == last and not allocation.borrowed:
                self._prefilling = None
        self._in_burst &= not budget
        return chunks

    def _admit(self) -> RunningSequence | None:
        if not (self.waiting and self._slots):
            return None
        sequence = self.waiting.head()
        # Only the host sees stop strings. A spare page for each running sequence keeps the newcomer from being
        # preempted at once.
        reuse, overruns = not sequence.request.scoring, bool(sequence.request.params.stop)
        if (allocation := self.cache.acquire(sequence.tokens, reuse, overruns, spare=len(self.running))) is None:
            self.lacks_room = True
            return None
        self.waiting.pop()
        self.started_sequences += 1
        seq = sequence.running = RunningSequence(sequence, self._slots.pop(), allocation, allocation.published * PAGE)
        self.running[seq] = None
        self.cached_tokens += seq.computed
        return seq

    def _schedule_decode(self, chunks: list[PrefillChunk]) -> tuple[list[RunningSequence], int, int]:
        """Beside a prefill nothing is preempted, since the youngest sequences are those that it has just admitted."""
        seqs, room = [], self.limits.decode_chunks
        prefilling = {self._prefilling, *(chunk.seq for chunk in chunks)}
        # The host makes a grammar's mask, and needs each token for the next.
        once = chunks or any(seq.sequence.request.params.structured_outputs for seq in self.running)
        wanted = 1 if once else self.limits.decode_steps
        # A last token leaves nothing to draft, which the policy would take for a draft that was refused.
        may_draft = self.limits.draft_rows and not chunks and any(_steps_left(seq) > 1 for seq in self.running)
        width = self._choose_width(wanted) if may_draft else 1
        if width > 1 and any(len(seq.allocation.states) > 1 for seq in self.running):
            wanted = max(wanted // width, 1)  # a second state saves only one page of tokens beyond a stop string
        booked = []
        for seq in list(self.running):
            left = _steps_left(seq)
            if left == 0 or seq in prefilling or seq not in self.running:
                continue
            length = seq.computed + min(wanted * width, left)
            room -= cdiv(length, CHUNK)
            if room < 0 or not (
                self.cache.grow(seq.allocation, length) or (not chunks and self._make_room(seq, length))
            ):
                break
            booked.append(length - seq.computed)
            seq.computed = length
            seqs.append(seq)
        steps = min(wanted, max(booked, default=0))
        for seq, count in zip(seqs, booked, strict=True):
            seq.past_end += steps * width - count
        return seqs, steps, width

    def _choose_width(self, steps: int) -> int:
        """Drafts take only room that is left over. No sequence waits or is preempted for them."""
        pool, count = self.cache.pool, len(self.running)

        def fits(width: int) -> bool:
            pages = count * len(self.limits.needs.windows) * cdiv(steps * width, PAGE)
            chunks = (cdiv(seq.computed + steps * width, CHUNK) for seq in self.running)
            has_room = count * width <= self.limits.draft_rows and pages <= pool.available
            return has_room and width * sum(chunks) <= self.limits.decode_chunks

        return next(
            width for width in self.drafts.widths(count, pool.size - pool.available) if width == 1 or fits(width)
        )

    def _make_room(self, seq: RunningSequence, length: int) -> bool:
        """Preempt the youngest sequences until `seq` can grow, or has been preempted itself."""
        while not self.cache.grow(seq.allocation, length):
            youngest = next(reversed(self.running))
            youngest.sequence.known = max(youngest.sequence.known, youngest.computed)
            self._requeue(youngest.sequence)
            self.preemptions += 1
            if youngest is seq:
                return False
        return True

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.add(sequence, next(self._requeued))


def _steps_left(seq: RunningSequence) -> int:
    return seq.sequence.request.max_length - 1 - seq.computed
