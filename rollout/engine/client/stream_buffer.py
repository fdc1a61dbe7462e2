"""What has arrived of a streamed request, and how far its reader has got."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future

from ..protocol import Sample, Start


class StreamBuffer:
    """Each token is held once, in the arrays that become the result. So falling behind costs a reader no memory."""

    def __init__(self, samples: int) -> None:
        self.samples = [Sample() for _ in range(samples)]
        self._sent = list(range(samples))
        """The samples of the request that a replica has now."""
        self._unread: OrderedDict[int, int] = OrderedDict()
        """For each sample with news, its first unread token. The one that has waited longest comes first."""
        self._lock, self._ended = threading.Lock(), False
        self._news: Future[None] | None = None

    def remaining(self, starts: list[Start]) -> list[Start]:
        """What to send to a replica: the unfinished samples, each from the tokens that have arrived."""
        self._sent = [index for index, sample in enumerate(self.samples) if not sample.finish_reason]
        return [Start(starts[index].key, starts[index].tokens + self.samples[index].tokens) for index in self._sent]

    def add(self, parts: Iterable[tuple[int, Sample]]) -> None:
        """Each part comes with its sample's place among those that were sent."""
        with self._lock:
            for place, part in parts:
                if not (sample := self.samples[index := self._sent[place]]).finish_reason:
                    self._unread.setdefault(index, len(sample.tokens))
                    sample.extend(part)
        self._wake()

    def end(self) -> None:
        """From now on, no reader waits."""
        self._ended = True
        self._wake()

    def news(self) -> Future[None]:
        """It is done once there is something to take, or nothing more to wait for."""
        with self._lock:
            news = self._news or Future()
            if self._news is None:
                news.set_running_or_notify_cancel()  # readers share it, so none may cancel it
                if self._unread or self._ended:
                    news.set_result(None)
                else:
                    self._news = news
            return news

    def take(self) -> tuple[int, Sample] | None:
        """A sample's index, and its unread part."""
        with self._lock:
            if not self._unread:
                return None
            index, first = self._unread.popitem(last=False)
            return index, self.samples[index].since(first, self.samples[index].routed_tokens)

    def _wake(self) -> None:
        with self._lock:
            news, self._news = self._news, None
        if news:
            news.set_result(None)
