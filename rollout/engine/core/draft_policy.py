"""How many drafts a step should verify. It has no clock, so all ranks of a replica decide alike."""

import itertools
import math
import operator
from collections.abc import Collection
from typing import NamedTuple

from ...kernels.slots import MAX_DRAFTS

_MOST_EVIDENCE = 256
"""Drafts. Older ones fade as more come, so that the rates follow the text."""
_CREDIT = 4.0
"""Accepted drafts that it starts with, so that a first short request does not end all drafting."""
_FADING = 0.995
"""What each round leaves of the counts. Without drafts a rate drifts up, until they are worth another try."""
_CACHE_READ_PER_DRAFT, _LAUNCHES_PER_DRAFT = 0.1, 0.01


class StepCost(NamedTuple):
    """A model of a decode step's time, in units of the time that it takes to read all weights."""

    balance: float = math.inf
    """The rows at which a matmul's arithmetic takes as long as reading its weight."""
    experts: float = 0.0
    """Their share of the weights."""
    chosen: float = 1.0
    """The share of the experts that a row goes to."""
    page: float = 0.0
    drafter: float = 0.0
    """What one of its passes reads."""
    extra_passes: int = 0
    """Beside one for each draft. A draft model needs one in every step, to keep its cache whole."""

    def time(self, sequences: int, pages: int, width: int, padding: int = 0) -> float:
        """`padding` counts the blank sequences that fill its graph. They go through all matmuls but the experts'."""
        rows, drafts = sequences * width, width - 1
        reading = 1 - self.experts * (1 - self.chosen) ** rows
        arithmetic = ((rows + padding * width) * (1 - self.experts) + rows * self.experts * self.chosen) / self.balance
        drafting = self.drafter * math.hypot(1, sequences / self.balance) + _LAUNCHES_PER_DRAFT
        return (
            math.hypot(reading, arithmetic)
            + pages * self.page * (1 + drafts * _CACHE_READ_PER_DRAFT)
            + (drafts + self.extra_passes) * drafting
        )


class Verdicts(NamedTuple):
    """What has become of a round's drafts."""

    drafted: int
    reached: list[int]
    """For each number of drafts from none up, how often a step has accepted at least so many of a sequence's."""


class DraftPolicy:
    def __init__(self, cost: StepCost, widths: tuple[int, ...], graphs: Collection[tuple[int, int]] = ()) -> None:
        """`graphs` has the sequences and the width of each size that a step may be padded to."""
        self._cost, self._widths = cost, widths
        self._sizes = {width: [size for size, own in graphs if own == width] for width in (1, *widths)}
        self.drafted = self.accepted = 0
        self._tried, self._hits = [_CREDIT] * MAX_DRAFTS, [_CREDIT] * MAX_DRAFTS
        """For the first draft, and for each later one if those before it were accepted."""

    def widths(self, sequences: int, pages: int) -> list[int]:
        """For the next round, by the time that a token is expected to take, the best first. 1 is among them."""
        self._fade([_FADING] * MAX_DRAFTS)
        rates = ((hits + 1) / (tried + 1) for hits, tried in zip(self._hits, self._tried, strict=True))
        tokens = list(itertools.accumulate(itertools.accumulate(rates, operator.mul), initial=1.0))

        def time_a_token(width: int) -> float:
            padding = min((size - sequences for size in self._sizes[width] if size >= sequences), default=0)
            return self._cost.time(sequences, pages, width, padding) / tokens[width - 1]

        return sorted((1, *self._widths), key=time_a_token)

    def record(self, verdicts: Verdicts) -> None:
        self.drafted += verdicts.drafted
        self.accepted += sum(verdicts.reached[1:])
        for nth, (tried, hits) in enumerate(itertools.pairwise(verdicts.reached)):
            self._tried[nth] += tried
            self._hits[nth] += hits
        self._fade([_MOST_EVIDENCE / max(tried, _MOST_EVIDENCE) for tried in self._tried])

    def _fade(self, factors: list[float]) -> None:
        self._tried, self._hits = (list(map(operator.mul, each, factors)) for each in (self._tried, self._hits))
