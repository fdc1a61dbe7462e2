"""One device's part of a replica. Rank 0 answers any number of clients, and leads the other ranks, its followers."""

import contextlib
import os
import socket
import threading
import uuid
from collections import Counter, deque
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from ...common.deadline import Deadline, answer, in_thread
from ...common.failures import failing_as
from ...common.rpc import WorkerHandle
from ...device.stream import Stream
from ...distributed.lifeline import await_death, connect_lifeline
from ...distributed.tensor_parallel import STEP_TIMEOUT
from ...errors import RolloutError, WorkerDiedError
from ...weight_sync.replica_state import EMPTY, ReplicaState
from ...weight_sync.transports import gpu_uuid
from ..core.loop import EngineCore
from ..options import Options
from ..protocol import (
    Close,
    Command,
    Counts,
    Disconnect,
    Freeze,
    Handshake,
    ReplicaApi,
    Report,
    Status,
    WorkerInfo,
    session_of,
)
from .build import WorkerContext, build_model
from .coordinator import Coordinator
from .offload import WeightOffloader
from .output_queues import OutputQueues
from .rank_transaction import RankTransaction

_SILENCE_SECONDS = 600
"""After which a client counts as dead, if there is no lifeline to tell."""


class Worker(ReplicaApi, WorkerHandle):
    def __init__(self, options: Options, context: WorkerContext, followers: Sequence[WorkerHandle] = ()) -> None:
        """The followers must be starting at the same time."""
        weights, runner, self.model = build_model(options, context)
        self.weights, self.stream = weights.live, runner.stream
        self.stream.give_way()
        self.id, self._context, self._followers = uuid.uuid4().hex, context, followers
        node, gpu = context.node or socket.gethostname(), context.gpu or gpu_uuid(context.device)
        self._info = WorkerInfo(0, context.tp_group.rank, node, os.getpid(), str(context.device), gpu)
        self._sessions_by_rank: Counter[int] = Counter()
        self._closed_sessions: deque[str] = deque(maxlen=4096)
        self._posting, self._outputs = threading.RLock(), OutputQueues()

        state = ReplicaState(
            not_ready_reason=EMPTY if options.loader == "empty" else None, random=options.loader == "dummy"
        )
        self.core = EngineCore(runner, self.model, state, context.tp_group, self._outputs.deliver)
        side_stream = Stream(context.device)
        self._offloader = WeightOffloader(weights, runner.working_memory, side_stream)
        self._rank_transaction = RankTransaction(self.core, self._offloader, side_stream, context.tp_group.size)
        self.coordinator = Coordinator([self, *followers], state, options.stage_updates, self._post_to_all, self.fail)

    def send(self, method: str, args: tuple[Any, ...]) -> Future:
        api, name = method.split(".")
        servers = {"TransactionApi": self.coordinator, "RankTransaction": self._rank_transaction}
        return in_thread(getattr(self if api in ("ReplicaApi", "Worker") else servers[api], name), *args)

    # What clients call. `ReplicaApi` says what each method does.

    def handshake(self, client_id: str) -> Handshake:
        self.check_alive()
        self.coordinator.catch_up()
        model, workers = self.model._replace(tokenizer=None), self.workers()
        self._outputs.open(client_id)
        return Handshake(workers, model, self._context.restart is not None, self._status(client_id))

    def register_session(self, trainer_rank: int) -> tuple[Any, int]:
        with self._posting:
            self._sessions_by_rank[trainer_rank] += 1
            return self.model.tokenizer, self._sessions_by_rank[trainer_rank] - 1

    def watch_client(self, client_id: str, address: tuple[str, int]) -> None:
        def watch() -> None:
            await_death(lifeline) if lifeline else self._outputs.await_silence(client_id, _SILENCE_SECONDS)
            self.disconnect(client_id, True)

        lifeline = connect_lifeline(address)
        in_thread(watch)

    def post(self, client_id: str, commands: list[Command], epoch: int) -> None:
        self.coordinator.hear_of(epoch)
        with self._posting:
            self._outputs.queue_of(client_id)  # raises if the client is unknown
            self._post_to_all(commands)

    def collect(self, client_id: str, known: Status, epoch: int, seconds: float) -> tuple[list[Report], Status]:
        def has_news() -> bool:
            self.check_alive()
            return (self.coordinator.state, self._outputs.roll_calls) != (known.state, known.roll_calls)

        self.coordinator.hear_of(epoch)
        return self._outputs.take(client_id, known.roll_calls, seconds, has_news), self._status(client_id)

    def counts(self, client_id: str) -> dict[int, Counts]:
        return self.core.counts(client_id)

    def freeze(self, client_id: str, frozen: bool) -> None:
        self.post(client_id, [Freeze(client_id, frozen)], 0)
        with failing_as(RolloutError, "pausing" if frozen else "resuming"):
            Deadline(STEP_TIMEOUT).poll(
                lambda: (client_id in self.core.frozen_by) == frozen, "a step", self.check_alive
            )

    def call_roll(self, seconds: float) -> None:
        self._outputs.call_roll(seconds)

    def disconnect(self, client_id: str, for_good: bool) -> None:
        self.coordinator.cancel(client_id)
        with self._posting:
            if for_good:
                self._closed_sessions.append(session_of(client_id))
            self._outputs.close(client_id)
            self._post_to_all([Disconnect(client_id)])

    def session_status(self, sessions: list[str]) -> tuple[set[str], bool]:
        busy = any(session_of(client_id) in sessions for client_id in self.core.loads())
        return set(sessions) & set(self._closed_sessions.copy()), busy

    def state(self) -> ReplicaState:
        return self.coordinator.state

    def stats(self) -> dict[str, float]:
        self.check_alive()
        state = self.coordinator.state
        counts = {"serving_replicas": int(state.serving), "sleeping_replicas": int(state.asleep)}
        counts |= {"weight_version": state.version, "epoch": state.epoch}
        return self.core.stats() | self.coordinator.stats | counts

    # What rank 0 calls on its followers, and the actor on rank 0.

    def workers(self) -> list[WorkerInfo]:
        return [self._info, *(answer(follower.call(Worker.workers))[0] for follower in self._followers)]

    def checksums(self) -> list[int]:
        """Of each rank's weights."""
        calls = [follower.call(Worker.checksums) for follower in self._followers]
        with self.stream.active():
            return [self.weights.checksum(), *(call.result(STEP_TIMEOUT)[0] for call in calls)]

    def queue_commands(self, commands: list[Command]) -> None:
        self.core.post(commands)

    def check_alive(self) -> None:
        self.core.check_alive()

    def fail(self, error: RolloutError) -> None:
        """End the replica, since one of its ranks is lost."""
        self.core.fail(error)
        self._context.tp_group.close()

    def close(self) -> None:
        self.coordinator.close()
        self._rank_transaction.close()
        with contextlib.suppress(RolloutError):  # it has ended already
            self._post_to_all([Close()])
        closing = [in_thread(follower.call, Worker.close) for follower in self._followers]
        if self.core.close():
            self._offloader.close()
        futures.wait(closing, timeout=5)

    def _post_to_all(self, commands: list[Command]) -> None:
        """The followers get them first, so that they have them when this rank's loop says that they are due."""
        with self._posting:
            self.check_alive()
            for rank, call in enumerate([each.call(Worker.queue_commands, commands) for each in self._followers], 1):
                try:
                    answer(call)
                except RolloutError as error:
                    self.fail(WorkerDiedError(f"rank {rank} of the replica is lost: {error}"))
            self.queue_commands(commands)

    def _status(self, client_id: str) -> Status:
        load = sum(load for other, load in self.core.loads().items() if other != client_id)
        return Status(self.coordinator.state, load, self._outputs.roll_calls)
