"""Owns a replica's open requests: it turns the steps' results into samples, and ends each request exactly once."""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...errors import DeadEndError, NotReadyError, RolloutError
from ...kernels.slots import FAILED
from .. import limits
from ..detokenizer import Detokenizer, TextStream
from ..params import banned_by_bias
from ..protocol import Counts, ModelInfo, Outcome, Progress, Report, Request, Sample, cost
from .extra_outputs import ExtraOutput
from .model_runner import DecodeOutput
from .scheduler import RunningSequence, Scheduler, Sequence
from .scoring import PrefillOutput
from .stop_checker import StopChecker

_NOT_FINITE = "the model gave NaN or infinite logits"


@dataclass(slots=True)
class StreamCursor:
    """How much of a streamed sample has been reported."""

    place: int
    tokens: int = 0
    routed_tokens: int = 0

    def advance(self, sample: Sample) -> Sample:
        """Gives the part that it passes."""
        part = sample.since(self.tokens, self.routed_tokens)
        self.tokens, self.routed_tokens = len(sample.tokens), sample.routed_tokens
        return part


@dataclass(slots=True)
class TrackedRequest:
    request: Request
    sequences: list[Sequence]
    unfinished: int
    held: bool = True
    """Whether the scheduler has yet to get it."""
    candidate_bytes: int = 0
    cursors: dict[Sequence, StreamCursor] | None = None
    """If it is streamed."""


class RequestTracker:
    def __init__(self, scheduler: Scheduler, model: ModelInfo) -> None:
        self._scheduler, self._eos_ids = scheduler, model.eos_ids
        self._detokenizer = None if model.tokenizer is None else Detokenizer(model.tokenizer)
        self.open: dict[tuple[str, int], TrackedRequest] = {}
        self.loads: dict[str, int] = {}
        """The cost of the open requests, for each client that has any."""
        self._outcomes: list[Outcome] = []
        self._unreported: dict[Sequence, None] = {}
        """The sequences of streamed requests that have new tokens."""
        self.generated_tokens = self.finished_requests = self.held_sequences = self._candidate_bytes = 0

    def add(self, request: Request) -> TrackedRequest:
        stop_ids = frozenset(request.params.stop_token_ids).union(() if request.params.ignore_eos else self._eos_ids)
        sequences = [
            Sequence(request, key, request.prompt + tokens if tokens else request.prompt, stop_ids)
            for key, tokens in request.starts
        ]
        tracked = self.open[request.id] = TrackedRequest(request, sequences, len(sequences))
        if request.streamed:
            tracked.cursors = {sequence: StreamCursor(place) for place, sequence in enumerate(sequences)}
        self.loads[request.id[0]] = self.loads.get(request.id[0], 0) + cost(request)
        self.held_sequences += len(sequences)
        return tracked

    def schedule(self, tracked: TrackedRequest) -> None:
        tracked.held = False
        self.held_sequences -= len(tracked.sequences)
        for sequence in tracked.sequences:
            self._scheduler.add(sequence)

    def end(self, request_id: tuple[str, int], error: RolloutError | None = None) -> None:
        """Answer a request with an error, or with its samples as they are. Does nothing if it has been answered."""
        if (tracked := self.open.pop(request_id, None)) is None:
            return
        self.loads[client_id := request_id[0]] -= cost(tracked.request)
        if not self.loads[client_id]:
            del self.loads[client_id]
        self.held_sequences -= tracked.held * len(tracked.sequences)
        self._candidate_bytes -= tracked.candidate_bytes
        for sequence in tracked.sequences:
            self._scheduler.finish(sequence)
            sequence.sample.finish_reason = sequence.sample.finish_reason or "abort"
        cursors = tracked.cursors
        samples = [cursors[each].advance(each.sample) if cursors else each.sample for each in tracked.sequences]
        self._outcomes.append(Outcome(request_id, error or samples))
        self.finished_requests += 1

    def end_all(self, which: Callable[[TrackedRequest], bool], not_ready_reason: str | None = None) -> None:
        for tracked in list(filter(which, self.open.values())):
            self.end(tracked.request.id, NotReadyError(not_ready_reason) if not_ready_reason else None)

    def take_reports(self) -> list[Report]:
        parts: dict[tuple[str, int], dict[int, Sample]] = {}
        for sequence in self._unreported:
            if (tracked := self.open.get(sequence.request.id)) and (cursor := (tracked.cursors or {}).get(sequence)):
                parts.setdefault(sequence.request.id, {})[cursor.place] = cursor.advance(sequence.sample)
        reports: list[Report] = [*(Progress(*each) for each in parts.items()), *self._outcomes]
        self._outcomes, self._unreported = [], {}
        return reports

    def counts(self, client_id: str) -> dict[int, Counts]:
        """Any thread may call this."""
        counts = {}
        for (sender, number), tracked in self.open.copy().items():
            if sender == client_id and (tokens := sum(len(each.sample.tokens) for each in tracked.sequences)):
                counts[number] = Counts(len(tracked.sequences) - tracked.unfinished, tokens)
        return counts

    def record(self, result: PrefillOutput | DecodeOutput, version: int) -> None:
        if isinstance(result, PrefillOutput):
            self._record_scores(result)
        else:
            if result.verdicts:
                self._scheduler.drafts.record(result.verdicts)
            self._record_tokens(result, array("q", [version]))
            while self._candidate_bytes > limits.MAX_CANDIDATE_BYTES:
                largest = max(self.open.values(), key=lambda tracked: tracked.candidate_bytes).request.id
                self.end(largest, limits.too_many_candidates("a replica's requests, of which this is the largest,"))

    def _record_scores(self, result: PrefillOutput) -> None:
        for (seq, start, stop, _), ids, values in result.chunks:
            sequence = seq.sequence
            if sequence.running is not seq:
                continue
            if np.isnan(values).any():
                self.end(sequence.request.id, RolloutError(_NOT_FINITE))
                continue
            sample = sequence.sample
            if sequence.request.params.top_logprobs:
                sample.top = [*(sample.top if start else ()), (ids.copy(), values.copy())]  # it may have started over
            else:
                sample.logprobs[start:] = array("f", values.tobytes())
            if stop == len(sequence.tokens) - 1:
                self._finish(sequence, "length")

    def _record_tokens(self, result: DecodeOutput, version: array) -> None:
        columns = (result.counts, result.tokens, result.logprobs, result.sampler_logprobs)
        rows = zip(result.seqs, *(column.tolist() for column in columns), strict=True)
        for row, (seq, count, tokens, logprobs, sampler_logprobs) in enumerate(rows):
            sequence = seq.sequence
            if sequence.running is not seq:
                continue
            request, sample, before = sequence.request, sequence.sample, len(sequence.tokens)
            failed, unused = tokens[count - 1] == FAILED, result.booked - count
            if sequence.tokens is request.prompt:
                sequence.tokens = request.prompt[:]
            sequence.tokens.extend(tokens[: count - failed])
            stop_string = self._cut_at_stop_string(sequence, before) if request.params.stop else None
            count = len(sequence.tokens) - before
            sample.tokens.extend(tokens[:count])
            sample.logprobs.extend(logprobs[:count])
            sample.sampler_logprobs.extend(sampler_logprobs[:count])
            sample.versions.extend(version * count)
            if extra := result.extras.get(row):
                self._record_extra(sequence, extra, count)
            if request.streamed:
                self._unreported[sequence] = None
            self.generated_tokens += count
            self._scheduler.recorded(seq, unused)

            if failed and stop_string is None:
                sample.error = _why_no_token(seq, logprobs[count])
                self._finish(sequence, "error")
            elif tokens[count - 1] in sequence.stop_ids:
                seq.computed = len(sequence.tokens) - 1  # the device has stopped there too
                self._finish(sequence, "stop", tokens[count - 1])
            elif stop_string is not None:
                self._finish(sequence, "stop", stop_string)
            elif len(sequence.tokens) == request.max_length:
                self._finish(sequence, "length")

    def _record_extra(self, sequence: Sequence, extra: ExtraOutput, count: int) -> None:
        sample, top, kept = sequence.sample, extra.top[:count], extra.kept[:count]
        sample.top += top
        sample.kept += kept
        size = limits.candidate_bytes(len(top) * sequence.request.params.top_logprobs, sum(map(len, kept)))
        sample.candidate_bytes += size
        self.open[sequence.request.id].candidate_bytes += size
        self._candidate_bytes += size
        if (routes := extra.routes) is not None:
            sample.routes.frombytes(
                routes[
                    sample.routed_tokens - extra.first_route : len(sequence.tokens) - 1 - extra.first_route
                ].tobytes()
            )
            sample.routed_tokens, sample.route_width = len(sequence.tokens) - 1, math.prod(routes.shape[1:])

    def _cut_at_stop_string(self, sequence: Sequence, before: int) -> str | None:
        prompt, params, unseen = sequence.request.prompt, sequence.request.params, before
        if sequence.stop_checker is None:  # a resumed sample has tokens already
            assert self._detokenizer
            sequence.stop_checker, unseen = StopChecker(TextStream(self._detokenizer, prompt), params.stop), len(prompt)
        for at in range(unseen, len(sequence.tokens)):
            stop = sequence.stop_checker.step(sequence.tokens[at])
            if stop is not None and at >= max(before, len(prompt) + params.min_tokens):
                del sequence.tokens[at + 1 :]
                return stop
        return None

    def _finish(self, sequence: Sequence, reason: str, stop_reason: int | str | None = None) -> None:
        sequence.sample.finish_reason, sequence.sample.stop_reason = reason, stop_reason
        self._scheduler.finish(sequence)
        sequence.tokens, sequence.stop_checker = sequence.request.prompt, None
        (tracked := self.open[sequence.request.id]).unfinished -= 1
        if not tracked.unfinished:
            self.end(sequence.request.id)


def _why_no_token(seq: RunningSequence, logprob: float) -> RolloutError:
    """A failed draw has a `logprob` too. It comes from the logits as the model gave them, so it is NaN if they are."""
    sequence = seq.sequence
    params, where = sequence.request.params, f"at position {len(sequence.tokens) - 1}"
    holds_back_stops = len(sequence.tokens) < len(sequence.request.prompt) + params.min_tokens
    rules = {
        "structured_outputs": params.structured_outputs,
        "allowed_token_ids": params.allowed_token_ids,
        "bad_words": params.bad_words,
        "logit_bias": banned_by_bias(params),
        "min_tokens": holds_back_stops and sequence.stop_ids and not params.structured_outputs,
    }
    names = " and ".join(name for name, rule in rules.items() if rule)
    if math.isnan(logprob) or not names:  # with no rule, a penalty has made the logits overflow
        return RolloutError(f"{_NOT_FINITE} {where}")
    return seq.failure or DeadEndError(f"every token was excluded by {names} {where}")
