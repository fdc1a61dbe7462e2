"""A session's connections to all replicas. It connects again to those that it has lost."""

import logging
import socket
import threading
import uuid
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress

from ...common.deadline import ANSWER_SECONDS, Deadline, answer, in_thread
from ...common.rpc import Result, WorkerHandle
from ...distributed.lifeline import open_lifeline
from ...errors import RolloutError, WorkerDiedError, fresh_copy
from ...weight_sync.replica_state import ReplicaState
from ..protocol import ReplicaApi
from .replica_client import Listener, ReplicaClient

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class ReplicaSet:
    def __init__(self, workers: list[WorkerHandle], address_for: Callable[[set[str]], str] | None) -> None:
        self.id, self._address_for = uuid.uuid4().hex, address_for
        self._lock, self.closed, self._epoch = threading.Lock(), threading.Event(), 0
        connecting = [in_thread(ReplicaClient, worker, i, self.id, self.epoch) for i, worker in enumerate(workers)]
        self.clients: list[ReplicaClient] = [client.result() for client in connecting]
        """The latest one for each replica."""
        self._lifelines: dict[frozenset[str], socket.socket] = {}
        """By the nodes of a replica."""
        self._announce_lifelines(self.reachable())

    def start(self, listener: Listener) -> None:
        for client in list(self.clients):
            if not client.failure:
                client.start(listener)
            in_thread(self._keep_connected, client, listener)

    def epoch(self) -> int:
        """The latest update that any replica has told of."""
        with self._lock:
            known = (client.status.state.latest_epoch for client in self.clients)
            self._epoch = max(self._epoch, *known)
            return self._epoch

    def reachable(self) -> list[ReplicaClient]:
        """Raises if there are none."""
        clients = list(self.clients)
        if found := [client for client in clients if not client.failure]:
            return found
        raise fresh_copy(clients[0].failure)

    def ask(self, call: Callable[[ReplicaClient], Future[Result]]) -> dict[ReplicaClient, Result]:
        """The answers of the replicas that give one. Raises if none does."""
        answers, failure = {}, None
        for client, pending in [(client, call(client)) for client in self.reachable()]:
            try:
                answers[client] = answer(pending)
            except WorkerDiedError as error:
                failure = error
        if not answers:
            raise fresh_copy(failure)
        return answers

    def weight_version(self) -> int:
        """Asks the replica with the latest update, since another session may just have made one."""
        for client in sorted(self.reachable(), key=lambda client: -client.status.state.epoch):
            with suppress(WorkerDiedError, TimeoutError):  # one that is silent must not hold the caller up
                return client.call(ReplicaApi.state).result(_RETRY_SECONDS).version
        return max(self.ask(lambda each: each.call(ReplicaApi.state)).values(), key=lambda state: state.epoch).version

    def call_roll(self, deadline: Deadline) -> None:
        """Returns once all sessions have moved their requests off lost replicas, or have had the time to."""
        seconds = min(deadline.left, ANSWER_SECONDS)
        futures.wait([client.call(ReplicaApi.call_roll, seconds) for client in self.reachable()], seconds)

    def flush(self, deadline: Deadline) -> None:
        """So that the requests made so far come before an update or a sleep."""
        for client in self.clients:
            client.flush(deadline.left)

    def committed(self, states: Mapping[str, ReplicaState]) -> None:
        """Note at once what the replicas with these ids will say with their next answers."""
        for client in self.clients:
            if client.worker.id in states:
                client.set_status(client.status._replace(state=ReplicaState(*states[client.worker.id])))

    def close(self, error: RolloutError) -> None:
        with self._lock:
            self.closed.set()
        reachable = [client for client in self.clients if not client.failure]
        for client in reachable:
            client.fail(error)
        for lifeline in list(self._lifelines.values()):
            lifeline.close()
        futures.wait([client.worker.call(ReplicaApi.disconnect, client.id, True) for client in reachable], timeout=2)

    def _announce_lifelines(self, clients: list[ReplicaClient]) -> None:
        """Lets replicas in other processes notice the death of this one."""
        if not self._address_for:
            return
        calls = []
        for client in clients:
            if (nodes := frozenset(worker.node for worker in client.handshake.workers)) not in self._lifelines:
                self._lifelines[nodes] = open_lifeline(self._address_for(set(nodes)))
            calls.append(client.call(ReplicaApi.watch_client, client.id, self._lifelines[nodes].getsockname()[:2]))
        futures.wait(calls, ANSWER_SECONDS)

    def _keep_connected(self, client: ReplicaClient | None, listener: Listener) -> None:
        while client:
            if client.collector:  # it runs until the client fails
                client.collector.join()
            if isinstance(client.failure, WorkerDiedError) and not self.closed.is_set():
                logger.warning("lost replica %d: %s", client.index, client.failure)
            client = self._reconnect(client, listener)

    def _reconnect(self, lost: ReplicaClient, listener: Listener) -> ReplicaClient | None:
        """Gives None once the set is closed."""
        while not self.closed.wait(_RETRY_SECONDS):
            if (client := ReplicaClient(lost.worker, lost.index, self.id, self.epoch)).failure:
                lost.failure = client.failure  # it may say why a restart fails
                continue
            lost.worker.call(ReplicaApi.disconnect, lost.id, False)  # if it was only silent, it still has the requests
            self._announce_lifelines([client])
            with self._lock:
                if not self.closed.is_set():
                    client.start(listener)
                    self.clients[client.index] = client
                    logger.info("replica %d answers again", client.index)
                    return client
            lost.worker.call(ReplicaApi.disconnect, client.id, True)
        return None
