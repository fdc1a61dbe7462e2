"""All that one `Engine` or `RolloutPool` object holds of its replicas."""

import dataclasses
import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import distributed as dist

from ...common.deadline import ANSWER_SECONDS, Deadline, answer
from ...common.failures import failing_as
from ...common.rpc import WorkerHandle
from ...distributed.rank_sync import RankSync
from ...errors import ConfigError, NotReadyError, RolloutError, WeightSyncError
from ...weight_sync.replica_state import ReplicaState
from ...weight_sync.sender import EngineTraits, Sender, UpdateArgs, UpdateReport
from ...weight_sync.transaction import Sleep, Target, Transaction, Wake
from ...weights.settings import first_difference
from .. import stats
from ..protocol import ClearCache, ModelInfo, ReplicaApi, WorkerInfo
from .dispatcher import Dispatcher
from .input_processor import InputProcessor
from .replica_client import ReplicaClient
from .replica_set import ReplicaSet


class ClientSession:
    def __init__(self, workers: list[WorkerHandle], address_for: Callable[[set[str]], str] | None = None) -> None:
        """`address_for` says at which address some nodes reach this process. Without it, the one replica is in it."""
        self._pid, self._address_for = os.getpid(), address_for
        self._pool_id = min(worker.id for worker in workers)  # the same in any order of them
        self.replicas = ReplicaSet(workers, address_for)
        clients = self.replicas.reachable()
        first = min(clients, key=lambda client: client.worker.id)
        model = _common_model(first, clients)
        rank = dist.get_rank() if dist.is_initialized() else 0
        tokenizer, earlier = answer(first.call(ReplicaApi.register_session, rank))
        self.model = model._replace(tokenizer=tokenizer)
        versions = {client: client.status.state.version for client in clients if client.status.state.has_weights}
        self._disagreeing = list(versions) if len(set(versions.values())) > 1 else []

        # Only the first life of that replica has counted all earlier sessions, whose seeds this one must not repeat.
        counted = first.worker.id == self._pool_id and not first.handshake.restarted
        identity = (rank, earlier if counted else secrets.randbits(64))
        self.inputs = InputProcessor(self.model, identity, self.replicas.weight_version)
        device = torch.device(first.handshake.workers[0].device)
        traits = EngineTraits(model.manifest, model.settings, model.arithmetic, on_gpu=device.type == "cuda")
        self._sender = Sender(traits, self._pool_id, None if address_for else device)
        self.dispatcher = Dispatcher(self.replicas, rank + earlier)

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def workers(self) -> list[WorkerInfo]:
        clients = self.replicas.reachable()
        return [dataclasses.replace(info, replica=each.index) for each in clients for info in each.handshake.workers]

    def stats(self) -> dict[str, float]:
        return stats.combine(list(self._counters().values()), len(self.replicas.clients))

    def replica_stats(self) -> dict[int, dict[str, float]]:
        return {replica: stats.combine([own]) for replica, own in sorted(self._counters().items())}

    def _counters(self) -> dict[int, dict[str, float]]:
        answers = self.replicas.ask(lambda client: client.call(ReplicaApi.stats))
        return {client.index: answer for client, answer in answers.items()}

    def require_one_version(self) -> None:
        """Replicas that were found on different versions serve nothing until they agree."""
        if versions := self._different_versions():
            raise NotReadyError(f"the replicas are on versions {versions}; make a full update")

    def update(self, source: Any, args: UpdateArgs, group: Any) -> UpdateReport:
        def find_targets() -> tuple[Sequence[Target], str | None]:
            if args.partial and (versions := self._different_versions()):
                raise WeightSyncError(f"the replicas are on versions {versions}, so only a full update will do")
            nodes = {info.node for info in self.workers()}
            return self.replicas.clients, self._address_for(nodes) if self._address_for else None

        self.replicas.flush(args.deadline)
        report, states = self._sender.update(source, args, group, find_targets)
        self.replicas.committed(states)
        return report

    def sleep_or_wake(self, change: Sleep | Wake, group: dist.ProcessGroup | None, deadline: Deadline) -> None:
        """Of the trainer's ranks that share these replicas, the lowest runs the transaction."""
        name = "sleep" if isinstance(change, Sleep) else "wake_up"
        failing, ranks = failing_as(RolloutError, name), RankSync(group, f"{name}: {change}", deadline)
        self.replicas.flush(deadline)
        with failing_as(RolloutError, name):
            leader = ranks.hold(lambda: self._pool_id).index(self._pool_id)
            leads = leader == (group.rank() if group else 0)
            states = ranks.hold(failing(lambda: self._run_transaction(change, deadline) if leads else {}))[leader]
        self.replicas.committed(states)

    def freeze(self, frozen: bool) -> None:
        """Stop the replicas between two steps, or let them go on. They also do so when this session ends."""
        self.replicas.flush(Deadline(ANSWER_SECONDS))
        self.replicas.ask(lambda client: client.call(ReplicaApi.freeze, client.id, frozen))

    def clear_cache(self, preempt: bool) -> None:
        for client in self.replicas.reachable():
            client.enqueue([ClearCache(preempt)])
        self.replicas.flush(Deadline(ANSWER_SECONDS))

    def close(self) -> None:
        if not self.forked:
            self._sender.close()
            self.replicas.close(NotReadyError("the engine has been closed"))

    def _run_transaction(self, change: Sleep | Wake, deadline: Deadline) -> dict[str, ReplicaState]:
        """It starts over if a replica comes back meanwhile, or if one is lost whose requests are to finish first."""
        lost: set[ReplicaClient] = set()
        while True:
            transaction = Transaction(deadline)
            try:
                transaction.lock(self.replicas.clients)
                transaction.prepare(change)
                absent = set(self.replicas.clients) - transaction.grants.keys() - lost
                if not any(change.running == "wait" or not client.failure for client in absent):
                    return transaction.commit(change)[0]
            finally:
                transaction.cancel()
            self.replicas.call_roll(deadline)
            lost |= {client for client in absent if client.failure}

    def _different_versions(self) -> list[int]:
        if self._disagreeing:
            states = self.replicas.ask(lambda client: client.call(ReplicaApi.state))
            if len(versions := {states[client].version for client in self._disagreeing if client in states}) > 1:
                return sorted(versions)
            self._disagreeing = []
        return []


def _common_model(first: ReplicaClient, clients: list[ReplicaClient]) -> ModelInfo:
    """Checks that all run the same model, and takes the tightest of their limits.

    A replica may have had no room for an MTP head. It then passes over the head's weights in an update.
    """
    model, models = first.handshake.model, {client.index: client.handshake.model for client in clients}
    for index, other in models.items():
        if other.manifest.without_optional() != model.manifest.without_optional():
            raise ConfigError(f"replica {index} has another model or dtype than replica {first.index}")
        if difference := first_difference(other.settings, model.settings):
            field, theirs, ours = difference
            raise ConfigError(f"replica {index} has {field}={theirs!r}, but replica {first.index} has {ours!r}")
    return model._replace(
        manifest=max((each.manifest for each in models.values()), key=lambda manifest: len(manifest.optional)),
        max_model_len=min(each.max_model_len for each in models.values()),
        context_limit=min(each.context_limit for each in models.values()),
    )
