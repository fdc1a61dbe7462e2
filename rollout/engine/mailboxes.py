"""What a replica owes to each of its front ends."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ..errors import WorkerDiedError
from .messages import Abort, Add, Command, Outcome, cost


@dataclass
class _Box:
    costs: dict[int, int] = field(default_factory=dict)
    """Of the open requests, by their numbers."""
    load: int = 0
    outcomes: list[Outcome] = field(default_factory=list)


class Mailboxes:
    def __init__(self) -> None:
        self._boxes: dict[str, _Box] = {}
        self._changed = threading.Condition()

    def open(self, handle: str) -> None:
        with self._changed:
            self._boxes[handle] = _Box()

    def close(self, handle: str) -> list[Command]:
        """Returns the commands that end the handle's open requests."""
        with self._changed:
            self._changed.notify_all()
            return [Abort((handle, number)) for number in self._boxes.pop(handle, _Box()).costs]

    def expect(self, handle: str, commands: list[Command]) -> None:
        with self._changed:
            box = self._box(handle)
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

    def take(self, handle: str, patience: float, has_news: Callable[[], bool]) -> list[Outcome]:
        with self._changed:
            self._changed.wait_for(lambda: self._box(handle).outcomes or has_news(), patience)
            box = self._box(handle)
            outcomes, box.outcomes = box.outcomes, []
            return outcomes

    def loads(self) -> dict[str, int]:
        with self._changed:
            return {handle: box.load for handle, box in self._boxes.items()}

    def _box(self, handle: str) -> _Box:
        if handle not in self._boxes:
            raise WorkerDiedError("a worker has been restarted")
        return self._boxes[handle]
