"""The sending rank's conversation with the replicas in one update. It goes on without those that die."""

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future
from functools import partial as bind
from typing import Any, NamedTuple, Protocol

import torch

from ..errors import WorkerDiedError
from .buckets import Bucket
from .deadline import Deadline, Replica, raise_failed
from .manifest import BadWeightError
from .transports import Channel, Endpoint, Invitation, choose_transports, open_store

logger = logging.getLogger(__name__)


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


class Channels:
    """The sender's ends, kept from one update to the next."""

    def __init__(self) -> None:
        self.open: list[Channel] = []
        self.invitations: list[Invitation] = []
        """One for each receiver that they were made for."""

    def renew(self, receivers: list[Receiver], host: str, device: torch.device) -> list[Channel]:
        """Returns the new channels, which have yet to connect; none if the old ones will do."""
        chosen = choose_transports(Endpoint.of(device), [receiver.endpoint for receiver in receivers])
        if (
            [invitation.transport for invitation in self.invitations] == chosen
            and all(own.id in receiver.channels for own, receiver in zip(self.invitations, receivers, strict=True))
            and all(channel.device in (device, torch.device("cpu")) for channel in self.open)
        ):
            return []
        self.close()
        own = {}
        for transport in sorted(set(chosen)):
            store, size = open_store(host), chosen.count(transport) + 1
            own[transport] = Invitation(uuid.uuid4().hex, transport, host, store.port, 0, size)
            self.open.append(Channel(own[transport], device, store))
        self.invitations = [own[name]._replace(rank=chosen[: i + 1].count(name)) for i, name in enumerate(chosen)]
        logger.info("weights go to the workers over %s", chosen)
        return self.open

    def close(self) -> None:
        self.invitations = []
        while self.open:
            self.open.pop().close()


class Transfer:
    def __init__(self, channels: Channels, running: str, deadline: Deadline) -> None:
        self.claims: dict[Target, Claim] = {}
        self._channels, self._running, self._deadline = channels, running, deadline
        self._ticket = uuid.uuid4().hex
        self._tried: list[Target] = []
        self._calls: list[Future] = []
        self._under_way: tuple[int, Bucket] | None = None

    def claim(self, targets: list[Target], partial: bool) -> None:
        """Take the turn of all replicas that are alive, and for a partial update, have the rest of the weights."""
        waiting = self._tried = sorted(targets, key=lambda target: target.replica.id)
        while waiting:
            # Whoever holds the first replica gets the others, so two trainers cannot each hold some.
            batch, waiting = (waiting, []) if self.claims else (waiting[:1], waiting[1:])
            try:
                args = ("claim_update", partial, self._deadline.left)
                self.claims |= self._ask_the_living(batch, "another update to end", *args)
            except WorkerDiedError:
                if not self.claims and not waiting:
                    raise
        if partial:
            latest = max(claim.latest_epoch for claim in self.claims.values())
            unfit = [target for target, claim in self.claims.items() if not claim.whole or claim.epoch < latest]
            if len(unfit) == len(self.claims):
                raise BadWeightError("the engine has no whole set of weights to change in part")
            self._dismiss(unfit)

    def begin(self, host: str | None, device: torch.device) -> None:
        """Halt the replicas, and connect to them at `host` unless they live in this process."""
        self._host, self._device = host, device
        self._attempt(self._catch_up)

    def send(self, buckets: Iterator[Bucket]) -> int:
        """Each bucket travels and is written while the next is gathered and packed."""
        sent = 0
        for number, bucket in enumerate(buckets):
            self._attempt(self._finish_bucket)
            self._under_way, sent = (number, bucket), sent + bucket.data.nbytes
            self._attempt(self._start_bucket)
        self._attempt(self._finish_bucket)
        return sent

    def commit(self, version: int | None) -> tuple[int, int, dict[Target, float]]:
        """Returns the version, the epoch, and for how long each replica that has committed stood still."""
        newest = max(self.claims.values(), key=lambda claim: (claim.latest_epoch, claim.epoch))
        version, epoch = newest.version + 1 if version is None else version, newest.latest_epoch + 1
        return version, epoch, self._ask_the_living(self.claims, "the commit", "commit_update", version, epoch)

    def cancel(self) -> None:
        cancelling = self._dismiss(self._tried)
        self._channels.close()
        futures.wait(cancelling, timeout=5)

    def _call(self, method: str, *args: Any) -> list[Future]:
        self._calls = [target.call(method, self._ticket, *args) for target in self.claims]
        return self._calls

    def _ask_the_living(self, targets: Iterable[Target], what: str, method: str, *args: Any) -> dict[Target, Any]:
        """Raises if there are none."""
        calls, answers = {target: target.call(method, self._ticket, *args) for target in targets}, {}
        for left, (target, call) in zip(reversed(range(len(calls))), calls.items(), strict=True):
            try:
                (answers[target],) = self._deadline.results([call], what)
            except WorkerDiedError:
                self._dismiss([target])
                if not answers and not left:
                    raise
        return answers

    def _dismiss(self, targets: list[Target]) -> list[Future]:
        """Even one that is taken for lost is told, since it may wake up and find the claim."""
        self.claims = {target: claim for target, claim in self.claims.items() if target not in targets}
        return [target.replica.call("cancel_update", self._ticket) for target in targets]

    def _attempt(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception:
            if not self._deadline.left or not self._drop_the_dead():
                raise
            self._attempt(self._catch_up)

    def _drop_the_dead(self) -> bool:
        """Says whether there were any. A death breaks the channels, and often shows first as another's error."""
        before = len(self.claims)
        self._channels.close()
        while True:  # an earlier call may reach its worker late, and must be halted too
            self._ask_the_living(self.claims, "the workers to leave a broken group", "drop_channels")
            if not futures.wait(self._calls, timeout=1).not_done:
                break
            self._deadline.check("the workers to leave a broken group")
        return len(self.claims) < before

    def _catch_up(self) -> None:
        # The pause comes first, since two NCCL groups at work on the same GPUs can deadlock.
        running = self._running
        self._deadline.results(self._call("pause_for_update", running), f"requests to end ({running=})")
        if self._host is not None:
            receivers = [receiver for claim in self.claims.values() for receiver in claim.receivers]
            new, each = self._channels.renew(receivers, self._host, self._device), iter(self._channels.invitations)
            self._calls = [
                target.call("join_channels", self._ticket, [next(each) for _ in claim.receivers])
                for target, claim in self.claims.items()
            ]
            for channel in new:
                channel.connect(self._deadline, bind(raise_failed, self._calls))
            self._deadline.results(self._calls, "the workers to join the group")
        self._start_bucket()
        self._finish_bucket()

    def _start_bucket(self) -> None:
        if self._under_way:
            number, bucket = self._under_way
            if self._host is None:
                self._call("write_bucket", number, bucket)
            else:
                self._call("receive_bucket", number, bucket.pieces)
            for channel in self._channels.open:
                channel.start(bucket.data.to(channel.device), self._deadline)

    def _finish_bucket(self) -> None:
        if self._under_way:
            # The workers answer once they hold the bucket, and at once if they fail.
            self._deadline.results(self._calls, "the workers to receive a bucket")
            for channel in self._channels.open:
                channel.finish(self._deadline, lambda: None)
            self._under_way = None
