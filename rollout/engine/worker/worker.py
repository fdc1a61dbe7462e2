"""One device's part of a replica. Rank 0 answers the calls of any number of clients, and leads the other ranks."""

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

from ...common.deadline import answer, in_thread
from ...device.stream import Stream
from ...distributed.lifeline import await_death, connect_lifeline
from ...distributed.tensor_parallel import STEP_TIMEOUT
from ...errors import RolloutError, WorkerDiedError
from ...weight_sync.transaction import Replica
from ...weight_sync.transports import gpu_uuid
from ..core.loop import EngineCore
from ..core.request_tracker import RequestTracker
from ..core.scheduler import Scheduler
from ..options import Options
from ..protocol import Close, Command, Handshake, Outcome, Status, WorkerInfo, front_end_of
from .build import WorkerContext, build_model
from .coordinator import Coordinator
from .offload import WeightOffloader
from .output_queues import OutputQueues
from .rank_transaction import RankTransaction

_EMPTY = "the engine has no weights yet (loader='empty'); call update_weights"
_SILENCE_SECONDS = 600
"""After which a client counts as dead, if there is no lifeline to tell."""


class Worker:
    def __init__(self, options: Options, worker_context: WorkerContext, followers: Sequence[Replica] = ()) -> None:
        """`followers` are the other ranks, if this is rank 0. They must be starting at the same time."""
        self.weights, staging, runner, self.model, self.stream = build_model(options, worker_context)
        self.stream.give_way()
        self.id, self._worker_context, self._followers = uuid.uuid4().hex, worker_context, followers
        node, gpu = worker_context.node or socket.gethostname(), worker_context.gpu or gpu_uuid(worker_context.device)
        self._info = WorkerInfo(0, worker_context.tp_group.rank, node, os.getpid(), str(worker_context.device), gpu)
        self._enrolled: Counter[int] = Counter()
        self._departed: deque[str] = deque(maxlen=4096)
        self._posting = threading.RLock()
        self._mail = OutputQueues()
        scheduler = Scheduler(runner.limits)
        tracker = RequestTracker(scheduler, self.model.tokenizer, self.model.eos_ids)
        not_ready_reason = _EMPTY if options.loader == "empty" else None
        self.core = EngineCore(
            scheduler, runner, tracker, self.stream, worker_context.tp_group, self._mail.deliver, not_ready_reason
        )
        aside = Stream(worker_context.device)
        self._offloader = WeightOffloader(self.weights, staging, [runner.kv_arena, runner.scratch_arena], aside)
        self._rank_transaction = RankTransaction(self.core, self._offloader, aside, worker_context.tp_group.size)
        self.transactions = Coordinator(
            [self, *followers], self._offloader, self._post_to_all, self.fail, not not_ready_reason
        )

    def call(self, method: str, *args: Any) -> Future:
        """Start a method of this class, of `Coordinator` or of `RankTransaction`."""
        owner = next(part for part in (self, self.transactions, self._rank_transaction) if hasattr(part, method))
        return in_thread(getattr(owner, method), *args)

    def leave_note(self, topic: str, value: Any) -> None:
        """A worker that is reached in its own process misses nothing, and never comes back."""

    def handshake(self, link_id: str) -> Handshake:
        self.check_alive()
        model, workers = self.model._replace(tokenizer=None), self.workers()
        self._mail.open(link_id)
        state, status = self.transactions, self._status(link_id)
        return Handshake(
            workers, model, state.version, state.latest_epoch, state.has_weights, self._worker_context.restarted, status
        )

    def register_client(self, trainer_rank: int) -> tuple[Any, int]:
        """The tokenizer, and how many handles of this trainer rank came before."""
        with self._posting:
            self._enrolled[trainer_rank] += 1
            return self.model.tokenizer, self._enrolled[trainer_rank] - 1

    def watch_client(self, link_id: str, address: tuple[str, int]) -> None:
        """From now on, the death of the process with this lifeline frees all that the link holds."""

        def watch() -> None:
            await_death(lifeline) if lifeline else self._mail.await_silence(link_id, _SILENCE_SECONDS)
            self.leave(link_id)

        lifeline = connect_lifeline(address)
        in_thread(watch)

    def post(self, link_id: str, commands: list[Command], epoch: int) -> None:
        self.transactions.hear_of(epoch)
        with self._posting:
            self._mail.expect(link_id, commands)
            self._post_to_all(commands)

    def collect(self, link_id: str, known: Status, epoch: int, patience: float) -> tuple[list[Outcome], Status]:
        """The link's answered requests, waiting a little for the first or for news of the weights."""

        def has_news() -> bool:
            self.check_alive()
            return (self.transactions.serving, self.transactions.epoch) != (known.serving, known.epoch)

        self.transactions.hear_of(epoch)
        return self._mail.take(link_id, known.roll_calls, patience, has_news), self._status(link_id)

    def call_roll(self, seconds: float) -> None:
        self._mail.call_roll(seconds)

    def leave(self, link_id: str) -> None:
        """The link's client has been closed, or has died."""
        self.transactions.cancel_claims(link_id)
        with self._posting:
            self._departed.append(front_end_of(link_id))
            self.drop_requests(link_id)

    def drop_requests(self, link_id: str) -> None:
        with self._posting:
            self._post_to_all(self._mail.close(link_id))

    def client_status(self, front_ends: list[str]) -> tuple[set[str], bool]:
        """Which of them have left, and whether any has a request open."""
        busy = any(load and front_end_of(link_id) in front_ends for link_id, load in self._mail.loads().items())
        return set(front_ends) & set(self._departed.copy()), busy

    def checksums(self) -> list[int]:
        """Of each rank's weights."""
        calls = [follower.call("checksums") for follower in self._followers]
        with self.stream.active():
            return [self.weights.checksum(), *(call.result(STEP_TIMEOUT)[0] for call in calls)]

    def workers(self) -> list[WorkerInfo]:
        return [self._info, *(answer(follower.call("workers"))[0] for follower in self._followers)]

    def weight_version(self) -> int:
        return self.transactions.version

    def stats(self) -> dict[str, float]:
        self.check_alive()
        state = self.transactions
        own = {"weight_version": state.version, "epoch": state.epoch}
        counts = {"serving_replicas": int(state.serving), "sleeping_replicas": int(state.asleep)}
        return self.core.stats() | state.stats | own | counts

    def sizes(self) -> dict[str, int]:
        """The options that would give another worker the same cache."""
        return {"kv_cache_bytes": len(self.core.runner.kv_arena.bytes)}

    def check_alive(self) -> None:
        self.core.check_alive()

    def fail(self, error: RolloutError) -> None:
        """End the replica, since one of its ranks is lost."""
        self.core.fail(error)
        self._worker_context.tp_group.close()

    def close(self) -> None:
        self.transactions.close()
        self._rank_transaction.close()
        with contextlib.suppress(RolloutError):  # it has ended already
            self._post_to_all([Close()])
        closing = [in_thread(follower.call, "close") for follower in self._followers]
        if self.core.close():
            self._offloader.close()
        futures.wait(closing, timeout=5)

    def queue_commands(self, commands: list[Command]) -> None:
        self.core.post(commands)

    def _post_to_all(self, commands: list[Command]) -> None:
        """The others get them first, so that they have them when this rank's core says that they are due."""
        with self._posting:
            self.check_alive()
            for rank, call in enumerate([other.call("queue_commands", commands) for other in self._followers], 1):
                try:
                    answer(call)
                except RolloutError as error:
                    self.fail(WorkerDiedError(f"rank {rank} of the replica is lost: {error}"))
            self.queue_commands(commands)

    def _status(self, link_id: str) -> Status:
        load = sum(load for other, load in self._mail.loads().items() if other != link_id)
        return Status(self.transactions.serving, self.transactions.epoch, load, self._mail.roll_calls)
