"""The progress bar of `generate`. It asks the replicas how far they are, so the step loop does no work for it."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from tqdm.auto import tqdm

from ..outputs import RequestOutput
from ..protocol import Counts

REFRESH_SECONDS = 0.5


class ProgressBar:
    """Counts finished samples, and shows the tokens per second since the start, with those of unfinished samples."""

    def __init__(self, samples: Mapping[Future, int], ask: Callable[[], Mapping[Future, Counts]]) -> None:
        """`samples` has the size of each request. `ask` gives the counts of requests under way, also of other calls."""
        self._ask, self._unanswered = ask, dict.fromkeys(samples, Counts(0, 0))
        self._bar = tqdm(total=sum(samples.values()), unit="sample", smoothing=0)
        self._samples = self._tokens = 0
        self._started = self._refreshed = time.perf_counter()

    def answered(self, future: Future, output: RequestOutput) -> None:
        samples = output.outputs
        self._count(future, Counts(len(samples), sum(len(sample.token_ids) for sample in samples)))
        del self._unanswered[future]

    def refresh(self) -> None:
        """Does nothing if it has just been done."""
        if time.perf_counter() >= self._refreshed + REFRESH_SECONDS:
            for future, counts in self._ask().items():
                if future in self._unanswered:
                    self._count(future, counts)
            self._draw()

    def close(self) -> None:
        self._draw()
        self._bar.close()

    def _count(self, future: Future, counts: Counts) -> None:
        before, self._unanswered[future] = self._unanswered[future], counts
        self._samples += counts.finished_samples - before.finished_samples
        self._tokens += counts.tokens - before.tokens

    def _draw(self) -> None:
        self._refreshed, self._bar.n = time.perf_counter(), self._samples
        self._bar.set_postfix_str(f"{self._tokens / (self._refreshed - self._started):,.0f} tokens/s")
