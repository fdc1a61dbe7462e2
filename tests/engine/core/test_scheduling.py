"""The scheduler and the page allocator against a simulated device, which checks what every step reads."""

import itertools
from array import array

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rollout import SamplingParams
from rollout.engine.core.batch_planner import in_waves
from rollout.engine.core.cache_manager import PageNeeds
from rollout.engine.core.host_pool import HostPages
from rollout.engine.core.scheduler import Scheduler, SchedulerConfig, Sequence
from rollout.engine.protocol import Request
from rollout.kernels.kv_layout import PAGE

from .pages import audit

MAX_LENGTH = 8 * PAGE
NEEDS = [
    PageNeeds(),
    PageNeeds((20,)),
    PageNeeds((None, 33, 1)),
    PageNeeds((None,), state_pages=3),
    PageNeeds((None, 17), state_pages=1),
]


def next_token(key, tokens):
    return hash((key, *tokens)) % 3


class Scheduling(RuleBasedStateMachine):
    @initialize(
        needs=st.sampled_from(NEEDS),
        spare=st.integers(0, 7) | st.integers(8, 40),
        parked=st.sampled_from([0, 4, 30]),
        slots=st.integers(1, 6),
        budget=st.integers(1, 150),
        steps=st.integers(1, 5),
        mixed_rows=st.sampled_from([(), (4, 20)]),
        drafts=st.booleans(),
    )
    def start(self, needs, spare, parked, slots, budget, steps, mixed_rows, drafts):
        pages, budget = needs.least(MAX_LENGTH) + spare, max(budget, PAGE if needs.state_pages else 1)
        host = HostPages(parked, on_trial=parked % 2 == 1)
        mixed_rows = tuple(rows for rows in mixed_rows if rows <= budget and not needs.state_pages)
        limits = SchedulerConfig(pages, slots, MAX_LENGTH, budget, steps, 4, needs, host, mixed_rows)
        self.scheduler = Scheduler(
            limits._replace(decode_chunks=12, draft_widths=(2, 3, 4), draft_rows=8) if drafts else limits
        )
        self.draft_with(width=4, right=[3, 0, 1])
        self.cells = {}  # (page, offset) -> what is there, the prefix that it stands for, and the weights behind it
        self.epoch, self.epochs, self.on_device = 0, {}, {}
        self.live, self.in_flight = [], None

    @rule(
        stem=st.integers(0, 1),
        length=st.integers(1, 90) | st.sampled_from([16, 17, 33]),
        new=st.integers(1, 38),
        stop=st.sampled_from([(), ("x",)]),
        keys=st.lists(st.integers(0, 1), max_size=3),
    )
    def add(self, stem, length, new, stop, keys):
        prompt = array("i", [stem] * length)
        for key in keys:
            request = Request(("", 0), prompt, SamplingParams(stop=stop), length + new, [])
            self.live.append(Sequence(request, key, prompt[:], frozenset()))
            self.scheduler.add(self.live[-1])

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 99))
    def abort(self, pick):
        self.scheduler.remove(self.live.pop(pick % len(self.live)))

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 99), new=st.integers(1, 20), cut=st.sampled_from([0, 0, 9]))
    def abort_and_follow_up(self, pick, new, cut):
        ended = self.live.pop(pick % len(self.live))
        self.scheduler.finish(ended)
        del ended.tokens[max(len(ended.tokens) - cut, 1) :]
        request = Request(("", 0), ended.tokens[:], SamplingParams(), min(len(ended.tokens) + new, MAX_LENGTH), [])
        self.live.append(Sequence(request, 0, ended.tokens[:], frozenset()))
        self.scheduler.add(self.live[-1])

    @rule(width=st.integers(1, 4), right=st.lists(st.integers(0, 3), min_size=1, max_size=3))
    def draft_with(self, width, right):
        """`right` says how many drafts are, from one step to the next."""
        self.scheduler.drafts.widths, self.right = lambda *_: [width, 2, 1], itertools.cycle(right)

    @rule()
    def change_weights(self):
        self.record(self.in_flight)
        self.in_flight = None
        self.scheduler.weights_changed()
        self.epoch += 1

    @rule(times=st.integers(1, 6))
    def step(self, times):
        for _ in range(times):
            step = self.scheduler.schedule()
            assert step or self.in_flight or not self.live, "there is work, but nothing runs"
            previous, self.in_flight = self.in_flight, self.run(step) if step else None
            self.record(previous)

    def run(self, step):
        for to_host, device_pages, host_pages in step.transfers:
            for ours, theirs, offset in (
                (*pair, at) for pair in zip(device_pages, host_pages, strict=True) for at in range(PAGE)
            ):
                cells = [(ours, offset), ("host", theirs, offset)][:: 1 if to_host else -1]
                self.cells[cells[1]] = self.cells[cells[0]]
        assert not {chunk.seq for chunk in step.chunks} & set(step.seqs)
        if step.chunks:
            assert step.steps <= 1
            assert sum(stop - start for _, start, stop, _ in step.chunks) <= self.scheduler.limits.prefill_tokens
            for seq, start, stop, _ in step.chunks:
                self.write_keys(seq, start, stop)
            for seq, start, stop, _ in step.chunks:
                self.read_keys(seq, start, stop)
            for wave in in_waves(step.chunks):
                moves = [chunk for chunk in wave if chunk.move]
                for seq, start, stop, move in moves:  # they run at once, so any write may come before any read
                    assert start % PAGE == 0
                    if move.source != move.target:
                        self.write_state(seq, move.target, stop)
                for seq, start, stop, move in moves:
                    assert move.source or not start
                    self.read_state(seq, move.source or [], start)
                    self.write_state(seq, move.target, stop)
        limits = self.scheduler.limits
        assert len({seq.slot for seq in step.seqs}) == len(step.seqs) <= limits.decode_chunks // step.width
        assert step.width == 1 or (len(step.seqs) * step.width <= limits.draft_rows and not step.chunks)
        results = []
        for seq in step.seqs:
            tokens = self.tokens(seq)
            before = len(tokens)
            for _ in range(step.steps):
                self.decode(seq, step.width)
            results.append((seq, tokens[before:], step.steps * step.width))
        return results

    def decode(self, seq, width):
        tokens, states, right = self.tokens(seq), seq.allocation.states, next(self.right)
        first = len(tokens) - 1
        stop = min(
            first + width,
            seq.sequence.request.max_length - 1,
            max(first | PAGE - 1, first + 1) if states else MAX_LENGTH,
        )
        assert stop <= seq.computed, "the step's attention is planned for too few keys"
        for at in range(first, stop):
            if at > first + right:
                self.cells.update({(pages[at // PAGE], at % PAGE): "rejected" for pages in seq.allocation.tables})
                continue
            self.write_keys(seq, at, at + 1)
            self.read_keys(seq, at, at + 1)
            if states:
                self.read_state(seq, states[at // PAGE % len(states)], at)
                self.write_state(seq, states[(at + 1) // PAGE % len(states)], at + 1)
            tokens.append(next_token(seq.sequence.key, tokens))

    def tokens(self, seq):
        return self.on_device.setdefault(seq, list(seq.sequence.tokens))

    def write_keys(self, seq, start, stop):
        for table, pages in enumerate(seq.allocation.tables):
            for at in range(start, stop):
                self.cells[pages[at // PAGE], at % PAGE] = (table, self.tokens(seq)[: at + 1], self.epoch)

    def read_keys(self, seq, start, stop):
        for table, window in enumerate(self.scheduler.limits.needs.windows):
            for at in range(max(start - window + 1, 0) if window else 0, stop if stop > start else 0):
                self.read(seq, (seq.allocation.tables[table][at // PAGE], at % PAGE), table, at + 1)

    def write_state(self, seq, pages, length):
        """Offset 0 stands for the matrices, and each later one for a token of the present block."""
        for part, page in enumerate(pages):
            for offset in range(PAGE):
                held = length - length % PAGE + offset
                self.cells[page, offset] = (("state", part), self.tokens(seq)[:held] * (held <= length), self.epoch)

    def read_state(self, seq, pages, length):
        for part, page in enumerate(pages):
            for offset in range(length % PAGE + 1):
                self.read(seq, (page, offset), ("state", part), length - length % PAGE + offset)

    def read(self, seq, cell, kind, length):
        assert self.cells[cell][:2] == (kind, self.tokens(seq)[:length])
        assert self.cells[cell][2] >= self.epochs.setdefault(seq, self.epoch)

    def record(self, results):
        for seq, tokens, booked in results or ():
            if (sequence := seq.sequence).running is seq:
                sequence.tokens.extend(tokens)
                sequence.sample.tokens.extend(tokens)
                self.scheduler.recorded(seq, booked - len(tokens))
                if len(sequence.tokens) == sequence.request.max_length:
                    self.scheduler.finish(sequence)
                    self.live.remove(sequence)

    @invariant()
    def pages_and_sequences_are_accounted_for(self):
        audit(self.scheduler.cache, [seq.allocation for seq in self.scheduler.running])
        assert {*self.scheduler.waiting, *(seq.sequence for seq in self.scheduler.running)} == set(self.live)

    @invariant()
    def only_the_step_in_flight_is_booked(self):
        booked = {seq: count for seq, _, count in self.in_flight or ()}
        for seq in self.scheduler.running:
            if seq is not self.scheduler._prefilling:
                assert seq.computed + seq.past_end == len(seq.sequence.tokens) - 1 + booked.get(seq, 0)

    def teardown(self):
        if hasattr(self, "scheduler"):
            self.step(200 * len(self.live) + 1)
            assert not self.live
            assert self.scheduler.cache.pool.available == self.scheduler.cache.pool.size


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=250, stateful_step_count=40, deadline=None, derandomize=True)
