"""What one handle holds of its replicas."""

import dataclasses
import os
import secrets
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch
from torch import distributed as dist

from ...common.deadline import Deadline, answer
from ...errors import ConfigError, NotReadyError, WeightSyncError
from ...weight_sync.sender import Sender, UpdateArgs, UpdateReport
from ...weight_sync.transaction import Replica
from ...weights.settings import first_difference
from .. import stats
from ..protocol import WorkerInfo
from .dispatcher import Dispatcher
from .input_processor import InputProcessor
from .replica_set import ReplicaSet
from .sleep import change_state


class ClientSession:
    def __init__(self, replicas: list[Replica], address_for: Callable[[set[str]], str] | None = None) -> None:
        """`address_for` says at which address some nodes reach this process. Without it, the one replica is in it."""
        self._pid = os.getpid()
        self.replica_set = ReplicaSet(replicas, address_for)
        links = self.replica_set.reachable()
        self._pool_id = pool_id = min(replica.id for replica in replicas)  # the same in any order of them
        first = min(links, key=lambda link: link.replica.id)
        for link in links:
            if link.handshake_reply.model.manifest != first.handshake_reply.model.manifest:
                raise ConfigError(f"replica {link.index} has another model or dtype than replica {first.index}")
            if difference := first_difference(
                link.handshake_reply.model.settings, first.handshake_reply.model.settings
            ):
                field, own, other = difference
                raise ConfigError(f"replica {link.index} has {field}={own!r}, but replica {first.index} has {other!r}")
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        tokenizer, earlier = answer(first.call("register_client", rank))
        length = min(link.handshake_reply.model.max_model_len for link in links)
        context = min(link.handshake_reply.model.context_limit for link in links)
        self.model = first.handshake_reply.model._replace(
            tokenizer=tokenizer, max_model_len=length, context_limit=context
        )
        versions = {link: link.handshake_reply.version for link in links if link.handshake_reply.has_weights}
        self._at_odds = list(versions) if len(set(versions.values())) > 1 else []
        # Only the first life of that replica has counted all earlier handles, whose seeds this one must not repeat.
        counted = first.replica.id == pool_id and not first.handshake_reply.restarted
        self.jobs = InputProcessor(
            self.model, (rank, earlier if counted else secrets.randbits(64)), self.replica_set.weight_version
        )

        self._address_for = address_for
        local_device = None if address_for else torch.device(first.handshake_reply.workers[0].device)
        self._sender = Sender(self.model.manifest, self.model.settings, pool_id, local_device)
        self.dispatcher = Dispatcher(self.replica_set, rank + earlier)

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def workers(self) -> list[WorkerInfo]:
        links = self.replica_set.reachable()
        return [
            dataclasses.replace(info, replica=link.index) for link in links for info in link.handshake_reply.workers
        ]

    def stats(self) -> dict[str, float]:
        return stats.combine(list(self.replica_set.ask("stats").values()), len(self.replica_set.links))

    def require_one_version(self) -> None:
        """Replicas that were found on different versions serve nothing until they agree."""
        if versions := self._versions_at_odds():
            raise NotReadyError(f"the replicas are on versions {versions}; make a full update")

    def _versions_at_odds(self) -> list[int]:
        if self._at_odds:
            answers = self.replica_set.ask("stats")
            versions = {int(answers[link]["weight_version"]) for link in self._at_odds if link in answers}
            if len(versions) > 1:
                return sorted(versions)
            self._at_odds = []
        return []

    def update(self, source: Any, update_args: UpdateArgs, group: Any) -> UpdateReport:
        def prepare() -> tuple[list[Any], str | None]:
            if update_args.partial and (versions := self._versions_at_odds()):
                raise WeightSyncError(f"the replicas are on versions {versions}, so only a full update will do")
            nodes = {info.node for info in self.workers()}
            return self.replica_set.reachable(), self._address_for(nodes) if self._address_for else None

        self.replica_set.flush(update_args.deadline)
        report, epoch, serving = self._sender.update(source, update_args, group, prepare)
        self.replica_set.committed(dict(serving), ("commit", (report.version, epoch)), epoch)
        return report

    def change_state(self, name: str, args: tuple[Any, ...], group: Any, deadline: Deadline) -> None:
        serving = change_state(name, args, self._pool_id, self.replica_set, group, deadline)
        self.replica_set.committed(dict(serving), ("missed", (name, args)))

    def close(self) -> None:
        if not self.forked:
            self._sender.close()
            futures.wait(self.replica_set.close(NotReadyError("the engine has been closed")), timeout=2)
