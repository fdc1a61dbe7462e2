"""What a replica owes to each of its clients."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ...errors import WorkerDiedError
from ..protocol import Abort, Add, Command, Outcome, cost


@dataclass
class _Box:
    costs: dict[int, int] = field(default_factory=dict)
    """Of the open requests, by their numbers."""
    load: int = 0
    outcomes: list[Outcome] = field(default_factory=list)
    roll_calls: int = 0
    collected_at: float = field(default_factory=time.monotonic)


class OutputQueues:
    def __init__(self) -> None:
        self._boxes: dict[str, _Box] = {}
        self._changed = threading.Condition()
        self.roll_calls = 0

    def open(self, link_id: str) -> None:
        with self._changed:
            self._boxes[link_id] = _Box(roll_calls=self.roll_calls)

    def close(self, link_id: str) -> list[Command]:
        """Returns the commands that end the link's open requests."""
        with self._changed:
            self._changed.notify_all()
            return [Abort((link_id, number)) for number in self._boxes.pop(link_id, _Box()).costs]

    def expect(self, link_id: str, commands: list[Command]) -> None:
        with self._changed:
            box = self._box(link_id)
            for request in (command.request for command in commands if isinstance(command, Add)):
                box.costs[request.id[1]] = cost(request)
                box.load += cost(request)

    def deliver(self, outcomes: list[Outcome]) -> None:
        """Even with no outcomes, this makes all who wait look again."""
        with self._changed:
            for outcome in outcomes:
                if box := self._boxes.get(outcome.id[0]):
                    box.load -= box.costs.pop(outcome.id[1])
                    box.outcomes.append(outcome)
            self._changed.notify_all()

    def call_roll(self, seconds: float) -> None:
        """Wait until every link has answered, or for this long."""
        with self._changed:
            self.roll_calls = number = self.roll_calls + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: all(box.roll_calls >= number for box in self._boxes.values()), seconds)

    def take(self, link_id: str, roll_calls: int, patience: float, has_news: Callable[[], bool]) -> list[Outcome]:
        with self._changed:
            if roll_calls > (box := self._box(link_id)).roll_calls:
                box.roll_calls = roll_calls
                self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._box(link_id).outcomes or roll_calls < self.roll_calls or has_news(), patience
            )
            outcomes, box.outcomes, box.collected_at = box.outcomes, [], time.monotonic()
            return outcomes

    def await_silence(self, link_id: str, seconds: float) -> None:
        """Returns once the link has collected nothing for this long, or has been closed."""
        while (box := self._boxes.get(link_id)) and time.monotonic() < box.collected_at + seconds:
            time.sleep(1)

    def loads(self) -> dict[str, int]:
        with self._changed:
            return {link_id: box.load for link_id, box in self._boxes.items()}

    def _box(self, link_id: str) -> _Box:
        if link_id not in self._boxes:
            raise WorkerDiedError("a worker has been restarted")
        return self._boxes[link_id]
