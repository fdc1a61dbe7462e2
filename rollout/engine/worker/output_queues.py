"""The results that wait for each client to collect them."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ...errors import WorkerDiedError
from ..protocol import Outcome, Progress, Report


@dataclass
class _Queue:
    roll_calls: int
    """How many the client has answered."""
    outcomes: list[Outcome] = field(default_factory=list)
    progress: dict[tuple[str, int], Progress] = field(default_factory=dict)
    """One for each request, however long the client stays away."""
    collected_at: float = field(default_factory=time.monotonic)

    def put(self, report: Report) -> None:
        if isinstance(report, Outcome):
            self.outcomes.append(report)
        elif (waiting := self.progress.setdefault(report.id, report)) is not report:
            for place, part in report.parts.items():
                if waiting.parts.setdefault(place, part) is not part:
                    waiting.parts[place].extend(part)

    def take(self) -> list[Report]:
        reports: list[Report] = [*self.progress.values(), *self.outcomes]
        self.outcomes, self.progress, self.collected_at = [], {}, time.monotonic()
        return reports


class OutputQueues:
    def __init__(self) -> None:
        self._queues: dict[str, _Queue] = {}
        self._changed = threading.Condition()
        self.roll_calls = 0

    def open(self, client_id: str) -> None:
        with self._changed:
            self._queues[client_id] = _Queue(self.roll_calls)

    def close(self, client_id: str) -> None:
        with self._changed:
            self._queues.pop(client_id, None)
            self._changed.notify_all()

    def queue_of(self, client_id: str) -> _Queue:
        if (queue := self._queues.get(client_id)) is None:
            raise WorkerDiedError("a worker has been restarted")
        return queue

    def deliver(self, reports: list[Report]) -> None:
        """Even with no reports, this makes all who wait look again."""
        with self._changed:
            for report in reports:
                if queue := self._queues.get(report.id[0]):
                    queue.put(report)
            self._changed.notify_all()

    def take(self, client_id: str, roll_calls: int, seconds: float, has_news: Callable[[], bool]) -> list[Report]:
        with self._changed:
            if roll_calls > (queue := self.queue_of(client_id)).roll_calls:
                queue.roll_calls = roll_calls
                self._changed.notify_all()
            self._changed.wait_for(lambda: self.queue_of(client_id).outcomes or queue.progress or has_news(), seconds)
            return queue.take()

    def call_roll(self, seconds: float) -> None:
        with self._changed:
            self.roll_calls = number = self.roll_calls + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: all(each.roll_calls >= number for each in self._queues.values()), seconds)

    def await_silence(self, client_id: str, seconds: float) -> None:
        """Returns once the client has collected nothing for this long, or has disconnected."""
        while (queue := self._queues.get(client_id)) and time.monotonic() < queue.collected_at + seconds:
            time.sleep(1)
