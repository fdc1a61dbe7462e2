"""Decides what runs next. Plain Python, with no tensors and no clock.

Prefill covers all of a sequence's tokens but the last, and never samples: every token is drawn by a decode
step. So a new sample, a sibling that shares its prompt, and a preempted or resumed one all start alike.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from ...kernels.attention_plan import CHUNK
from ...kernels.backend import cdiv
from ...kernels.kv_layout import PAGE
from ..protocol import Request, Sample
from .page_pool import Holding, PagePool
from .stop_checker import StopChecker


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    key: int
    tokens: array
    """The prompt and all tokens recorded so far. Before the first and after the last, the request's own prompt."""
    stop_ids: frozenset[int]
    sample: Sample = field(default_factory=Sample)
    seat: "Seat | None" = None
    stop_checker: StopChecker | None = None


@dataclass(slots=True, eq=False)
class Seat:
    """One stay of a sequence on the device. Results that arrive for a seat which it has left are dropped."""

    sequence: Sequence
    slot: int
    holding: Holding
    computed: int
    """Tokens whose keys and values are in the cache, or will be once the scheduled steps have run."""
    routes_read: int = 0
    """Tokens whose experts have been read off, if the request asks for them."""


class Span(NamedTuple):
    seat: Seat
    start: int
    stop: int


class Prefill(NamedTuple):
    spans: list[Span]


class Decode(NamedTuple):
    """Several steps of the same rows. A row that ends early sits out the rest."""

    seats: list[Seat]
    steps: int


class Limits(NamedTuple):
    pages: int
    slots: int
    max_length: int
    prefill_tokens: int
    decode_steps: int
    decode_chunks: int
    """The most attention chunks, summed over its rows, that a decode step has room for."""


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pages = PagePool(limits.pages)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Seat, None] = {}
        """Oldest first."""
        self.prefilled_tokens = self.cached_tokens = self.preemptions = 0
        self._slots = list(reversed(range(limits.slots)))
        self._prefilling: Seat | None = None

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Steps in flight may still write to its pages, but they run before any step that reuses them."""
        self.waiting.pop(sequence, None)
        if seat := sequence.seat:
            del self.running[seat]
            self.pages.release(seat.holding)
            self._slots.append(seat.slot)
            sequence.seat = None
            if seat is self._prefilling:
                self._prefilling = None

    def schedule(self) -> Prefill | Decode | None:
        return self._schedule_prefill() or self._schedule_decode()

    def recorded(self, seat: Seat) -> None:
        """Note that the sequence has new tokens, whose pages later turns can reuse."""
        self.pages.publish(seat.holding, seat.sequence.tokens, len(seat.sequence.tokens) - 1)

    def weights_changed(self) -> None:
        """Sequences with nothing to show yet start over, so that they owe nothing to the old weights."""
        for seat in reversed(list(self.running)):
            if not seat.sequence.sample.tokens:
                self._requeue(seat.sequence)
        self.pages.forget()

    def cache_lost(self) -> None:
        """Every sequence has its keys and values computed again."""
        for seat in reversed(list(self.running)):
            self._requeue(seat.sequence)
        self.pages.forget()

    def _schedule_prefill(self) -> Prefill | None:
        spans, budget = [], self.limits.prefill_tokens
        while budget and (seat := self._prefilling or self._admit()):
            tokens = seat.sequence.tokens
            start, stop = seat.computed, min(len(tokens) - 1, seat.computed + budget)
            if stop > start:
                spans.append(Span(seat, start, stop))
            budget -= stop - start
            self.prefilled_tokens += stop - start
            seat.computed = stop
            # A layer writes all keys before it reads any, so even the rest of this batch can share these pages.
            self.pages.publish(seat.holding, tokens, stop)
            self._prefilling = seat if stop < len(tokens) - 1 else None
        return Prefill(spans) if spans else None

    def _admit(self) -> Seat | None:
        if not (self.waiting and self._slots):
            return None
        sequence = next(iter(self.waiting))
        reusable = 0 if sequence.request.scoring else len(sequence.tokens) - 1
        # A spare page per running sequence keeps the newcomer from being preempted at once.
        if (holding := self.pages.acquire(sequence.tokens, reusable, spare=len(self.running))) is None:
            return None
        del self.waiting[sequence]
        seat = sequence.seat = Seat(sequence, self._slots.pop(), holding, holding.published * PAGE)
        self.running[seat] = None
        self.cached_tokens += seat.computed
        return seat

    def _schedule_decode(self) -> Decode | None:
        seats, most_steps, room = [], 0, self.limits.decode_chunks
        for seat in list(self.running):
            steps = min(self.limits.decode_steps, seat.sequence.request.max_length - 1 - seat.computed)
            if steps == 0 or seat not in self.running:
                continue
            room -= cdiv(seat.computed + steps, CHUNK)
            if room < 0 or not self._make_room(seat, seat.computed + steps):
                break
            seat.computed += steps
            seats.append(seat)
            most_steps = max(most_steps, steps)
        return Decode(seats, most_steps) if seats else None

    def _make_room(self, seat: Seat, length: int) -> bool:
        """Preempt the youngest sequences until `seat` can grow, or has been preempted itself."""
        while not self.pages.grow(seat.holding, length):
            youngest = next(reversed(self.running))
            self._requeue(youngest.sequence)
            self.preemptions += 1
            if youngest is seat:
                return False
        return True

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)
