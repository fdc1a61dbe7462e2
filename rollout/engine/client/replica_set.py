"""Which replicas a client can reach. It goes on greeting those that it has lost."""

import logging
import threading
import uuid
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ...common.deadline import ANSWER_SECONDS, Deadline, answer, in_thread
from ...distributed.lifeline import Lifeline
from ...errors import RolloutError, WorkerDiedError, fresh_copy
from ...weight_sync.transaction import Replica
from ..protocol import Outcome
from .replica_client import ReplicaClient

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class ReplicaSet:
    def __init__(self, replicas: list[Replica], address_for: Callable[[set[str]], str] | None) -> None:
        self.id = uuid.uuid4().hex
        handshake_reply = [in_thread(ReplicaClient, replica, index, self.id) for index, replica in enumerate(replicas)]
        self.links: list[ReplicaClient] = [link.result() for link in handshake_reply]
        """The latest link to each replica."""
        self.epoch = max(link.handshake_reply.latest_epoch for link in self.reachable())
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._address_for = address_for
        self._lifelines: dict[frozenset[str], Lifeline] = {}
        """By the nodes of a replica."""
        self._announce_lifelines(self.reachable())

    def start(self, settle: Callable[[ReplicaClient, Outcome], None], strand: Callable[[ReplicaClient], None]) -> None:
        """`settle` is given every outcome, and `strand` every link that fails."""
        self._settle, self._strand = settle, strand
        for link in list(self.links):
            self.on_failure(link) if link.failure else link.start(self)

    def reachable(self) -> list[ReplicaClient]:
        """Raises if there are none."""
        links = list(self.links)
        if found := [link for link in links if not link.failure]:
            return found
        raise fresh_copy(links[0].failure)

    def ask(self, method: str, *args: Any) -> dict[ReplicaClient, Any]:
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
            with suppress(WorkerDiedError, TimeoutError):  # one that is silent must not hold the caller up
                return link.call("weight_version").result(_RETRY_SECONDS)
        return max(self.ask("weight_version").items(), key=lambda item: item[0].status.epoch)[1]

    def call_roll(self, deadline: Deadline) -> None:
        """Returns once all handles have moved their requests off lost replicas, or have had the time to."""
        seconds = min(deadline.left, ANSWER_SECONDS)
        futures.wait([link.call("call_roll", seconds) for link in self.reachable()], seconds)

    def on_roll_call(self) -> None:
        for link, probe in [(link, link.call("post", link.id, [], self.epoch)) for link in self.links]:
            try:
                answer(probe)
            except RolloutError as error:
                link.fail(error)
                self._strand(link)  # another thread may have failed it, and not have got that far
        self.flush(Deadline(ANSWER_SECONDS))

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

    def on_answer(self, link: ReplicaClient, outcomes: list[Outcome]) -> None:
        with self._lock:
            self.epoch = max(self.epoch, link.status.epoch)
        for outcome in outcomes:
            self._settle(link, outcome)

    def on_failure(self, link: ReplicaClient) -> None:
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
        for lifeline in list(self._lifelines.values()):
            lifeline.close()
        return [link.replica.call("leave", link.id) for link in reachable]

    def _announce_lifelines(self, links: list[ReplicaClient]) -> None:
        """Lets replicas in other processes notice the death of this one."""
        if not self._address_for:
            return
        calls = []
        for link in links:
            if (nodes := frozenset(worker.node for worker in link.handshake_reply.workers)) not in self._lifelines:
                self._lifelines[nodes] = Lifeline(self._address_for(set(nodes)))
            calls.append(link.call("watch_client", link.id, self._lifelines[nodes].address))
        futures.wait(calls, ANSWER_SECONDS)

    def _reconnect(self, lost: ReplicaClient) -> None:
        while not self._closed.wait(_RETRY_SECONDS):
            if (link := ReplicaClient(lost.replica, lost.index, self.id)).failure:
                lost.failure = link.failure  # it may say why a restart fails
                continue
            lost.replica.call("drop_requests", lost.id)  # if it was only silent, it still has them
            self._announce_lifelines([link])
            with self._lock:
                if self._closed.is_set():
                    lost.replica.call("leave", link.id)
                    return
                self.epoch = max(self.epoch, link.handshake_reply.latest_epoch)
                link.start(self)
                self.links[link.index] = link
            logger.info("replica %d answers again", link.index)
            return
