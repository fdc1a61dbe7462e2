"""What one handle holds of its replicas."""

import dataclasses
import os
import uuid
from concurrent import futures

import torch
from torch import distributed as dist

from ..errors import ConfigError, NotReadyError
from ..weight_sync.deadline import Replica
from ..weight_sync.sender import Receiver, Sender
from .dispatch import Dispatcher
from .jobs import Jobs
from .link import answer
from .worker import Greeting

_LOOPBACK = "127.0.0.1"


class Connection:
    def __init__(self, replicas: list[Replica], node: str | None = None, address: str = _LOOPBACK) -> None:
        """`node` and `address` are this process's in Ray. With no node, the one replica lives in this process."""
        self._replicas, self._pid = replicas, os.getpid()
        handle = uuid.uuid4().hex
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        calls = [replica.call("greet", handle, rank, i == 0) for i, replica in enumerate(replicas)]
        greetings: list[Greeting] = [answer(call) for call in calls]
        first = greetings[0]
        for i, other in enumerate(greetings):
            if other.model.manifest != first.model.manifest:
                raise ConfigError(f"replica {i} has another model or dtype than replica 0")
        self.model = first.model._replace(max_model_len=min(greeting.model.max_model_len for greeting in greetings))
        self.workers = [dataclasses.replace(greeting.info, replica=i) for i, greeting in enumerate(greetings)]
        self.known_version = first.version
        self._versions = {greeting.version for greeting in greetings}
        self.jobs = Jobs(self.model, (rank, first.earlier_handles))

        local_device = None if node else torch.device(first.info.device)
        receivers = [
            Receiver(replica, greeting.id, greeting.endpoint, local_device)
            for replica, greeting in zip(replicas, greetings, strict=True)
        ]
        host = _LOOPBACK if all(worker.node == node for worker in self.workers) else address
        self.sender = Sender(self.model.manifest, receivers, host)
        self.dispatcher = Dispatcher(replicas, handle)

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def stats(self) -> list[dict[str, float]]:
        return [answer(call) for call in [replica.call("stats") for replica in self._replicas]]

    def require_one_version(self) -> None:
        """Replicas that were found on different versions serve nothing until they agree."""
        if len(self._versions) > 1:
            self._versions = {int(own["weight_version"]) for own in self.stats()}
        if len(self._versions) > 1:
            raise NotReadyError(f"the replicas are on versions {sorted(self._versions)}; make a full update")

    def close(self) -> None:
        if not self.forked:
            self.sender.close()
            futures.wait(self.dispatcher.close(NotReadyError("the engine has been closed")), timeout=2)
