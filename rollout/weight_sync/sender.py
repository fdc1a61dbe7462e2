"""The trainer's side of a weight update: check, claim, pause, stream, commit."""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from functools import partial as bind
from typing import Any, NamedTuple

import torch
from torch import distributed as dist

from ..errors import RolloutError, WeightSyncError
from .buckets import BUCKET_BYTES, Bucket, pack
from .deadline import Deadline, Replica, raise_failed
from .manifest import BadWeightError, Manifest
from .ranks import together
from .sources import Source, as_source, implied_group
from .transports import Channel, Endpoint, Invitation, choose_transports, open_store

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class UpdateReport:
    """What an update did. `stall_seconds` is how long generation stood still for it."""

    version: int
    num_bytes: int
    seconds: float
    stall_seconds: float
    transport: str
    """`"nccl"`, `"gloo"` or `"direct"`; several are joined by `+`."""


class Receiver(NamedTuple):
    replica: Replica
    id: str
    endpoint: Endpoint
    local_device: torch.device | None
    """Its device, if it lives in this process."""


class Claim(NamedTuple):
    """A worker's answer when it is an update's turn."""

    version: int
    channels: list[str]


@contextmanager
def _as_sync_error() -> Iterator[None]:
    try:
        yield
    except RolloutError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, BadWeightError | TimeoutError) else f"{type(error).__name__}: {error}"
        raise WeightSyncError(f"weight update failed: {cause}") from error


class Sender:
    """Sends updates to a fixed set of workers, and keeps its channels from one update to the next."""

    def __init__(self, manifest: Manifest, receivers: list[Receiver], host: str) -> None:
        self._manifest, self._receivers, self._host = manifest, receivers, host
        self._channels: list[tuple[Channel, list[int]]] = []
        self._turn = threading.Lock()

    @_as_sync_error()
    def update(
        self, weights: Any, version: int | None, running: str, partial: bool, group: Any, deadline: Deadline
    ) -> UpdateReport:
        start = time.perf_counter()
        group = group or implied_group(weights)
        ticket = uuid.uuid4().hex
        source = Source(())

        @_as_sync_error()
        def check() -> str:
            nonlocal source
            source = as_source(weights)
            if partial and group and group.size() > 1 and not isinstance(weights, torch.nn.Module):
                raise BadWeightError("with a group, only the lowest rank sends; make a partial update from one rank")
            source.check(self._manifest, partial)
            return self._receivers[0].id

        # Of the ranks that hold handles on the same workers, the lowest sends.
        leader = together(group, check, deadline).index(self._receivers[0].id)
        leads = leader == (group.rank() if isinstance(group, dist.ProcessGroup) else 0)
        device = self._device(weights)

        @_as_sync_error()
        def begin() -> int | None:
            return self._begin(ticket, running, partial, device, deadline) if leads else None

        @_as_sync_error()
        def transfer() -> tuple[Any, ...] | None:
            with closing(source.stream(BUCKET_BYTES["cpu"])) as items:
                try:
                    if not leads:
                        return None
                    sent = self._send(ticket, pack(items, self._manifest, partial, device), deadline)
                finally:
                    if source.collective:
                        deque(items, maxlen=0)
            label = current + 1 if version is None else version
            stalls = deadline.results(self._call_all("commit_update", ticket, label), "the workers to commit")
            transport = "+".join(sorted(channel.invitation.transport for channel, _ in self._channels)) or "direct"
            return astuple(UpdateReport(label, sent, time.perf_counter() - start, max(stalls), transport))

        if not self._turn.acquire(timeout=deadline.left):
            raise TimeoutError("timed out waiting for this handle's previous update")
        try:
            current = together(group, begin, deadline)[leader]
            return UpdateReport(*together(group, transfer, deadline)[leader])
        except BaseException:
            if leads:
                cancelling = self._call_all("cancel_update", ticket)
                self.close()
                futures.wait(cancelling, timeout=5)
            raise
        finally:
            self._turn.release()

    def close(self) -> None:
        while self._channels:
            self._channels.pop()[0].close()

    def _device(self, weights: Any) -> torch.device:
        """Where buckets are packed: on the trainer's GPU if it has one and any worker does."""
        if local := self._receivers[0].local_device:
            return local
        if not (torch.cuda.is_initialized() and any(receiver.endpoint.gpu for receiver in self._receivers)):
            return torch.device("cpu")
        first = next(weights.parameters(), None) if isinstance(weights, torch.nn.Module) else None
        return (
            first.device if first is not None and first.is_cuda else torch.device("cuda", torch.cuda.current_device())
        )

    def _call_all(self, method: str, *args: Any) -> list[Future]:
        return [receiver.replica.call(method, *args) for receiver in self._receivers]

    def _begin(self, ticket: str, running: str, partial: bool, device: torch.device, deadline: Deadline) -> int:
        """Bring all workers to a halt for this update, and return their version."""
        claims: list[Claim] = []
        # Whoever holds the first worker gets the others, so two trainers cannot each hold some.
        for receivers in (self._receivers[:1], self._receivers[1:]):
            calls = [receiver.replica.call("claim_update", ticket, partial, deadline.left) for receiver in receivers]
            claims += deadline.results(calls, "another update to end")
        if partial and len(versions := {claim.version for claim in claims}) > 1:
            raise BadWeightError(f"the replicas are on versions {sorted(versions)}, so only a full update will do")
        if not self._receivers[0].local_device:
            self._connect(ticket, claims, device, deadline)
        deadline.results(self._call_all("pause_for_update", ticket, running), f"requests to end ({running=})")
        return max(claim.version for claim in claims)

    def _connect(self, ticket: str, claims: list[Claim], device: torch.device, deadline: Deadline) -> None:
        chosen = choose_transports(Endpoint.of(device), [receiver.endpoint for receiver in self._receivers])
        kept = {
            i: channel.invitation.transport
            for channel, members in self._channels
            for i in members
            if channel.invitation.id in claims[i].channels and channel.device in (device, torch.device("cpu"))
        }
        if kept == dict(enumerate(chosen)):
            return
        self.close()
        for transport in sorted(set(chosen)):
            members = [i for i, own in enumerate(chosen) if own == transport]
            store = open_store(self._host)
            invitation = Invitation(uuid.uuid4().hex, transport, self._host, store.port, 0, len(members) + 1)
            channel = Channel(invitation, device, store)
            self._channels.append((channel, members))
            calls = [
                self._receivers[i].replica.call("join_channel", ticket, invitation._replace(rank=rank))
                for rank, i in enumerate(members, 1)
            ]
            channel.connect(deadline, bind(raise_failed, calls))
            deadline.results(calls, f"the workers to join the {transport} group")
            logger.info("weights go over %s to replicas %s", transport, members)

    def _send(self, ticket: str, buckets: Iterator[Bucket], deadline: Deadline) -> int:
        """Each bucket travels and is written while the next is gathered and packed."""
        sent = 0
        calls: list[Future] = []
        for bucket in buckets:
            self._finish_bucket(calls, deadline)
            sent += bucket.data.nbytes
            calls = [] if self._channels else self._call_all("write_bucket", ticket, bucket)
            for channel, members in self._channels:
                header = (ticket, channel.invitation.id, bucket.pieces)
                calls += [self._receivers[i].replica.call("receive_bucket", *header) for i in members]
                channel.start(bucket.data.to(channel.device), deadline)
        self._finish_bucket(calls, deadline)
        return sent

    def _finish_bucket(self, calls: list[Future], deadline: Deadline) -> None:
        # The workers answer once they hold the bucket, and at once if they fail.
        deadline.results(calls, "the workers to receive a bucket")
        for channel, _ in self._channels if calls else ():
            channel.finish(deadline, lambda: None)
