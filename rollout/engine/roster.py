"""Which replicas a front end can reach. It goes on greeting those that it has lost."""

import logging
import threading
import uuid
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ..errors import RolloutError, WorkerDiedError, fresh_copy
from ..weight_sync.deadline import Deadline, in_thread
from ..weight_sync.turn import Replica
from .lifeline import Lifeline
from .link import ANSWER_SECONDS, Link, answer
from .messages import Outcome

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class Roster:
    def __init__(self, replicas: list[Replica]) -> None:
        self.id = uuid.uuid4().hex
        greeting = [in_thread(Link, replica, index, self.id) for index, replica in enumerate(replicas)]
        self.links: list[Link] = [link.result() for link in greeting]
        """The latest link to each replica."""
        self.epoch = max(link.greeting.latest_epoch for link in self.reachable())
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._lifeline: Lifeline | None = None

    def open_lifeline(self, host: str) -> None:
        """Lets replicas in other processes, which reach this one at `host`, notice its death."""
        self._lifeline = Lifeline(host)
        self._announce_lifeline(self.reachable())

    def start(self, settle: Callable[[Link, Outcome], None], strand: Callable[[Link], None]) -> None:
        """`settle` is given every outcome, and `strand` every link that fails."""
        self._settle, self._strand = settle, strand
        for link in list(self.links):
            self.on_failure(link) if link.failure else link.start(self)

    def reachable(self) -> list[Link]:
        """Raises if there are none."""
        links = list(self.links)
        if found := [link for link in links if not link.failure]:
            return found
        raise fresh_copy(links[0].failure)

    def ask(self, method: str, *args: Any) -> dict[Link, Any]:
        """The answers of the replicas that give one. Raises if none does."""
        answers, failure = {}, None
        for link, call in [(link, link.call(method, *args)) for link in self.reachable()]:
            try:
                answers[link] = answer(call)
            except WorkerDiedError as error:
                failure = error
        if not answers:
            raise fresh_copy(failure)
        return answers

    def weight_version(self) -> int:
        """Asks the replica with the latest commit, since another handle may just have made an update."""
        for link in sorted(self.reachable(), key=lambda link: -link.status.epoch):
            with suppress(WorkerDiedError):
                return answer(link.call("weight_version"))
        raise WorkerDiedError("no replica answers")

    def flush(self, deadline: Deadline) -> None:
        """So that the requests made so far count as earlier ones."""
        for link in self.links:
            link.flush(deadline.left)

    def committed(self, serving: dict[str, bool], note: tuple[str, Any], epoch: int = 0) -> None:
        """Note at once what the replicas with these ids will say with their next answers. The others get the `note`."""
        for link in self.links:
            if link.replica.id not in serving:
                link.replica.leave_note(*note)
            elif not link.failure:
                link.note(link.status._replace(serving=serving[link.replica.id], epoch=epoch or link.status.epoch))
                self.on_answer(link, [])

    def on_answer(self, link: Link, outcomes: list[Outcome]) -> None:
        with self._lock:
            self.epoch = max(self.epoch, link.status.epoch)
        for outcome in outcomes:
            self._settle(link, outcome)

    def on_failure(self, link: Link) -> None:
        if not self._closed.is_set():
            if isinstance(link.failure, WorkerDiedError):
                logger.warning("lost replica %d: %s", link.index, link.failure)
            in_thread(self._reconnect, link)
        self._strand(link)

    def close(self, error: RolloutError) -> list[Future]:
        """Fail every link, and take leave of the replicas."""
        with self._lock:
            self._closed.set()
        reachable = [link for link in self.links if not link.failure]
        for link in reachable:  # so that no request is moved to the next
            link.status = link.status._replace(serving=False)
        for link in reachable:
            link.fail(error)
        if self._lifeline:
            self._lifeline.close()
        return [link.replica.call("leave", link.id) for link in reachable]

    def _announce_lifeline(self, links: list[Link]) -> None:
        if self._lifeline:
            futures.wait([link.call("watch_client", link.id, self._lifeline.address) for link in links], ANSWER_SECONDS)

    def _reconnect(self, lost: Link) -> None:
        while not self._closed.wait(_RETRY_SECONDS):
            if (link := Link(lost.replica, lost.index, self.id)).failure:
                lost.failure = link.failure  # it may say why a restart fails
                continue
            lost.replica.call("drop_requests", lost.id)  # if it was only silent, it still has them
            self._announce_lifeline([link])
            with self._lock:
                if self._closed.is_set():
                    lost.replica.call("leave", link.id)
                    return
                self.epoch = max(self.epoch, link.greeting.latest_epoch)
                link.start(self)
                self.links[link.index] = link
            logger.info("replica %d answers again", link.index)
            return
