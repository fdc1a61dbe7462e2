"""The trainer's side of a weight update: check, claim, pause, stream, commit."""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from functools import partial as bind
from typing import Any, NamedTuple, Protocol

import torch
from torch import distributed as dist

from ..errors import RolloutError, WeightSyncError, WorkerDiedError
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
    """One rank of a replica, and the channels that it still has."""

    endpoint: Endpoint
    channels: list[str]


class Claim(NamedTuple):
    """A replica's answer when it is an update's turn."""

    version: int
    epoch: int
    latest_epoch: int
    """The latest that it has heard of."""
    whole: bool
    receivers: list[Receiver]


class Target(Protocol):
    """A line to a replica, whose calls fail once it is taken for lost."""

    index: int
    replica: Replica

    def call(self, method: str, *args: Any) -> Future: ...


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
    """Sends updates to the replicas that are alive, and keeps its channels from one update to the next."""

    def __init__(self, manifest: Manifest, pool_id: str, local_device: torch.device | None) -> None:
        """`local_device` is that of a replica which lives in this process."""
        self._manifest, self._pool_id, self._local_device = manifest, pool_id, local_device
        self._channels: list[Channel] = []
        self._invitations: list[Invitation] = []
        """One for each receiver that the channels were made for."""
        self._turn = threading.Lock()

    @_as_sync_error()
    def update(
        self,
        weights: Any,
        version: int | None,
        running: str,
        partial: bool,
        group: Any,
        deadline: Deadline,
        prepare: Callable[[], tuple[list[Target], str]],
    ) -> tuple[UpdateReport, int, list[int]]:
        """Returns the report, the commit's epoch, and the replicas that took part.

        `prepare` gives the replicas to try, and the address at which they reach this process.
        """
        start = time.perf_counter()
        group = group or implied_group(weights)
        ticket = uuid.uuid4().hex
        source = Source(())
        tried: list[Target] = []
        claims: dict[Target, Claim] = {}
        device = torch.device("cpu")

        @_as_sync_error()
        def check() -> str:
            nonlocal source
            source = as_source(weights)
            if partial and group and group.size() > 1 and not isinstance(weights, torch.nn.Module):
                raise BadWeightError("with a group, only the lowest rank sends; make a partial update from one rank")
            source.check(self._manifest, partial)
            return self._pool_id

        # Of the ranks that hold handles on the same workers, the lowest sends.
        leader = together(group, check, deadline).index(self._pool_id)
        leads = leader == (group.rank() if isinstance(group, dist.ProcessGroup) else 0)

        @_as_sync_error()
        def begin() -> None:
            nonlocal tried, claims, device
            if leads:
                tried, host = prepare()
                claims = _claim(tried, ticket, partial, deadline)
                device = self._local_device or _packing_device(weights, claims)
                if not self._local_device:
                    self._connect(ticket, claims, host, device, deadline)
                deadline.results(_call(claims, "pause_for_update", ticket, running), f"requests to end ({running=})")

        @_as_sync_error()
        def transfer() -> tuple[Any, ...] | None:
            with closing(source.stream(BUCKET_BYTES["cpu"])) as items:
                try:
                    if not leads:
                        return None
                    sent = self._send(ticket, claims, pack(items, self._manifest, partial, device), deadline)
                finally:
                    if source.collective:
                        deque(items, maxlen=0)
            newest = max(claims.values(), key=lambda claim: (claim.epoch, claim.latest_epoch))
            label = newest.version + 1 if version is None else version
            epoch = max(claim.latest_epoch for claim in claims.values()) + 1
            stalls = deadline.results(_call(claims, "commit_update", ticket, label, epoch), "the workers to commit")
            transport = "+".join(channel.invitation.transport for channel in self._channels) or "direct"
            report = UpdateReport(label, sent, time.perf_counter() - start, max(stalls), transport)
            return astuple(report), epoch, [target.index for target in claims]

        if not self._turn.acquire(timeout=deadline.left):
            raise TimeoutError("timed out waiting for this handle's previous update")
        try:
            together(group, begin, deadline)
            report, epoch, indices = together(group, transfer, deadline)[leader]
            return UpdateReport(*report), epoch, indices
        except BaseException:
            if leads:
                cancelling = [target.replica.call("cancel_update", ticket) for target in tried]
                self.close()
                futures.wait(cancelling, timeout=5)
            raise
        finally:
            self._turn.release()

    def close(self) -> None:
        self._invitations = []
        while self._channels:
            self._channels.pop().close()

    def _connect(
        self, ticket: str, claims: dict[Target, Claim], host: str, device: torch.device, deadline: Deadline
    ) -> None:
        receivers = [receiver for claim in claims.values() for receiver in claim.receivers]
        chosen = choose_transports(Endpoint.of(device), [receiver.endpoint for receiver in receivers])
        kept = (
            [invitation.transport for invitation in self._invitations] == chosen
            and all(own.id in receiver.channels for own, receiver in zip(self._invitations, receivers, strict=True))
            and all(channel.device in (device, torch.device("cpu")) for channel in self._channels)
        )
        if not kept:
            self._open_channels(chosen, host, device)
        each = iter(self._invitations)
        calls = [
            target.call("join_channels", ticket, [next(each) for _ in claim.receivers])
            for target, claim in claims.items()
        ]
        for channel in () if kept else self._channels:
            channel.connect(deadline, bind(raise_failed, calls))
        deadline.results(calls, "the workers to join the group")

    def _open_channels(self, transports: list[str], host: str, device: torch.device) -> None:
        self.close()
        own = {}
        for transport in sorted(set(transports)):
            store, size = open_store(host), transports.count(transport) + 1
            own[transport] = Invitation(uuid.uuid4().hex, transport, host, store.port, 0, size)
            self._channels.append(Channel(own[transport], device, store))
        self._invitations = [
            own[transport]._replace(rank=transports[: i + 1].count(transport)) for i, transport in enumerate(transports)
        ]
        logger.info("weights go to the workers over %s", transports)

    def _send(self, ticket: str, targets: Iterable[Target], buckets: Iterator[Bucket], deadline: Deadline) -> int:
        """Each bucket travels and is written while the next is gathered and packed."""
        sent = 0
        calls: list[Future] = []
        for bucket in buckets:
            self._finish_bucket(calls, deadline)
            sent += bucket.data.nbytes
            message = ("receive_bucket", ticket, bucket.pieces) if self._channels else ("write_bucket", ticket, bucket)
            calls = _call(targets, *message)
            for channel in self._channels:
                channel.start(bucket.data.to(channel.device), deadline)
        self._finish_bucket(calls, deadline)
        return sent

    def _finish_bucket(self, calls: list[Future], deadline: Deadline) -> None:
        # The workers answer once they hold the bucket, and at once if they fail.
        deadline.results(calls, "the workers to receive a bucket")
        for channel in self._channels if calls else ():
            channel.finish(deadline, lambda: None)


def _call(targets: Iterable[Target], method: str, *args: Any) -> list[Future]:
    return [target.call(method, *args) for target in targets]


def _claim(targets: list[Target], ticket: str, partial: bool, deadline: Deadline) -> dict[Target, Claim]:
    """The replicas that take part: all that are alive, and for a partial update, have the rest of the weights."""
    claims: dict[Target, Claim] = {}
    waiting = list(targets)
    while waiting:
        # Whoever holds the first replica gets the others, so two trainers cannot each hold some.
        batch, waiting = (waiting, []) if claims else (waiting[:1], waiting[1:])
        for target, call in zip(batch, _call(batch, "claim_update", ticket, partial, deadline.left), strict=True):
            try:
                (claims[target],) = deadline.results([call], "another update to end")
            except WorkerDiedError:
                target.replica.call("cancel_update", ticket)  # in case it wakes up, and finds the claim
                if not claims and not waiting:
                    raise
    if partial:
        latest = max(claim.epoch for claim in claims.values())
        unfit = [target for target, claim in claims.items() if not claim.whole or claim.epoch < latest]
        deadline.results(_call(unfit, "cancel_update", ticket), "replicas to stand down")
        if len(unfit) == len(claims):
            raise BadWeightError("the engine has no whole set of weights to change in part")
        return {target: claim for target, claim in claims.items() if target not in unfit}
    return claims


def _packing_device(weights: Any, claims: dict[Target, Claim]) -> torch.device:
    """Where buckets are packed: on the trainer's GPU if it has one and any worker does."""
    if not (torch.cuda.is_initialized() and any(claim.receivers[0].endpoint.gpu for claim in claims.values())):
        return torch.device("cpu")
    first = next(weights.parameters(), None) if isinstance(weights, torch.nn.Module) else None
    return first.device if first is not None and first.is_cuda else torch.device("cuda", torch.cuda.current_device())
