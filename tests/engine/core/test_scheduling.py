"""The scheduler and the page allocator against a simulated device, which checks what every step reads."""

from array import array

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rollout import SamplingParams
from rollout.engine.core.scheduler import Prefill, Scheduler, SchedulerConfig, Sequence
from rollout.engine.protocol import Request
from rollout.kernels.kv_layout import PAGE

from .pages import audit

MAX_LENGTH = 5 * PAGE


def next_token(key, tokens):
    return hash((key, *tokens)) % 3


class Scheduling(RuleBasedStateMachine):
    @initialize(pages=st.integers(5, 12), slots=st.integers(1, 6), budget=st.integers(1, 90), steps=st.integers(1, 5))
    def start(self, pages, slots, budget, steps):
        self.scheduler = Scheduler(SchedulerConfig(pages, slots, MAX_LENGTH, budget, steps, decode_chunks=4))
        self.cells = {}  # (page, offset) -> the prefix whose last key is there, and the weights that computed it
        self.epoch, self.epochs, self.on_device = 0, {}, {}
        self.live, self.in_flight = [], None

    @rule(
        stem=st.integers(0, 1),
        length=st.integers(1, 60),
        new=st.integers(1, 20),
        keys=st.lists(st.integers(0, 1), max_size=3),
    )
    def add(self, stem, length, new, keys):
        prompt = array("i", [stem] * length)
        for key in keys:
            request = Request(("", 0), prompt, SamplingParams(), length + new, [])
            self.live.append(Sequence(request, key, prompt[:], frozenset()))
            self.scheduler.add(self.live[-1])

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 99))
    def abort(self, pick):
        self.scheduler.remove(self.live.pop(pick % len(self.live)))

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
        if isinstance(step, Prefill):
            assert sum(stop - start for _, start, stop in step.chunks) <= self.scheduler.limits.prefill_tokens
            for seq, start, stop in step.chunks:
                self.compute(seq, start, stop)
            return []
        assert len({seq.slot for seq in step.seqs}) == len(step.seqs) <= 4
        results = []
        for seq in step.seqs:
            tokens = self.on_device.setdefault(seq, list(seq.sequence.tokens))
            before = len(tokens)
            while len(tokens) < min(before + step.steps, seq.sequence.request.max_length):
                self.compute(seq, len(tokens) - 1, len(tokens))
                tokens.append(next_token(seq.sequence.key, tokens))
            results.append((seq, tokens[before:]))
        return results

    def compute(self, seq, start, stop):
        tokens, pages = self.on_device.setdefault(seq, list(seq.sequence.tokens)), seq.table.pages
        for at in range(start, stop):
            self.cells[pages[at // PAGE], at % PAGE] = (tokens[: at + 1], self.epoch)
        oldest = self.epochs.setdefault(seq, self.epoch)
        for at in range(stop):
            prefix, epoch = self.cells[pages[at // PAGE], at % PAGE]
            assert prefix == tokens[: at + 1]
            assert epoch >= oldest

    def record(self, results):
        for seq, tokens in results or ():
            if (sequence := seq.sequence).running is seq:
                sequence.tokens.extend(tokens)
                sequence.sample.tokens.extend(tokens)
                self.scheduler.recorded(seq)
                if len(sequence.tokens) == sequence.request.max_length:
                    self.scheduler.remove(sequence)
                    self.live.remove(sequence)

    @invariant()
    def pages_and_sequences_are_accounted_for(self):
        audit(self.scheduler.pages, (seq.table for seq in self.scheduler.running))
        assert {*self.scheduler.waiting, *(seq.sequence for seq in self.scheduler.running)} == set(self.live)

    def teardown(self):
        if hasattr(self, "scheduler"):
            self.step(100 * len(self.live) + 1)
            assert not self.live
            assert self.scheduler.pages.available == self.scheduler.pages.size


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=150, stateful_step_count=40, deadline=None, derandomize=True)
