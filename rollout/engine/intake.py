"""One rank's part in a weight update: receives buckets, and writes its own slices of them."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ..errors import RolloutError, WeightSyncError
from ..weight_sync.buckets import Bucket
from ..weight_sync.deadline import Deadline
from ..weight_sync.manifest import Piece
from ..weight_sync.transfer import Receiver
from ..weight_sync.transports import Channel, Endpoint, Invitation
from .core import Core
from .mapper import Mapper, Weights
from .stream import Stream

_KEPT_CHANNELS = 4
CANCELLED = "weight update failed: it was cancelled, or ran past its timeout"


@dataclass
class _Update:
    ticket: str
    deadline: Deadline
    mapper: Mapper
    busy: threading.Lock = field(default_factory=threading.Lock)
    channel: str = ""
    buckets: int = 0
    """How many it has begun to write."""
    spoilt: bool = False
    halted: bool = False


class Intake:
    """`Updates`, on rank 0, calls these methods on every rank."""

    def __init__(self, core: Core, weights: Weights, stream: Stream) -> None:
        self._core, self._weights, self._stream = core, weights, stream
        self._endpoint = Endpoint.of(stream.device)
        self._current: _Update | None = None
        self._channels: OrderedDict[str, Channel] = OrderedDict()
        self._staging: torch.Tensor | None = None

    def open_intake(self, ticket: str, seconds: float) -> Receiver:
        self._current = _Update(ticket, Deadline(seconds), self._weights.mapper())
        return Receiver(self._endpoint, list(self._channels))

    def tune_in(self, ticket: str, invitation: Invitation) -> None:
        with self._step(ticket) as update:
            update.channel = invitation.id
            if invitation.id not in self._channels:
                while len(self._channels) >= _KEPT_CHANNELS:  # trainers that are gone never say so
                    self._channels.popitem(last=False)[1].close()
                channel = self._channels[invitation.id] = Channel(invitation, self._stream.device)
                channel.connect(update.deadline, lambda: self._check(update))
            self._channels.move_to_end(invitation.id)

    def await_pause(self, ticket: str, running: str) -> None:
        with self._step(ticket) as update:
            what = f"requests to end ({running=})"
            update.deadline.poll(lambda: self._core.paused_for == ticket, what, lambda: self._check(update))

    def take_broadcast(self, ticket: str, number: int, pieces: list[Piece]) -> None:
        with self._step(ticket) as update:
            channel, size = self._channels[update.channel], sum(piece.box.size for piece in pieces)
            if self._staging is None or len(self._staging) < size or self._staging.device != channel.device:
                self._staging = None  # freed before its successor is allocated
                self._staging = torch.empty(size, dtype=self._weights.manifest.dtype, device=channel.device)
            channel.broadcast(self._staging[:size], update.deadline, lambda: self._check(update))
            self._write(update, number, Bucket(pieces, self._staging[:size]))

    def take_bucket(self, ticket: str, number: int, bucket: Bucket) -> None:
        with self._step(ticket) as update:
            self._write(update, number, bucket)

    def require_coverage(self, ticket: str) -> None:
        with self._step(ticket) as update:
            update.mapper.coverage.require_all()

    def halt(self, ticket: str, for_good: bool) -> bool:
        """End a step that is under way, and drop its channel. Says whether anything has been written."""
        if (update := self._current) is None or update.ticket != ticket:
            return False
        update.halted = True
        with update.busy:
            if channel := self._channels.pop(update.channel, None):
                channel.close()
                self._staging = None  # an abandoned broadcast may yet write to it
            update.halted, update.spoilt = False, update.spoilt or for_good
            return update.buckets > 0

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()
        self._staging = None

    def _write(self, update: _Update, number: int, bucket: Bucket) -> None:
        assert self._core.paused_for == update.ticket
        self._check(update)
        # A bucket comes again after a peer's death. The first copy is in doubt: an aborted NCCL may pass on garbage.
        again, update.buckets = number < update.buckets, number + 1
        try:
            for piece, tensor in bucket.tensors():
                update.mapper.write(piece, tensor, again)
        except BaseException:
            update.spoilt = True
            raise
        finally:
            self._stream.synchronize()  # the bucket's memory is about to be reused

    def _check(self, update: _Update) -> None:
        self._core.check_alive()
        if update.halted or update.spoilt:
            raise WeightSyncError(CANCELLED)

    @contextmanager
    def _step(self, ticket: str) -> Iterator[_Update]:
        if (update := self._current) is None or update.ticket != ticket:
            raise WeightSyncError(CANCELLED)
        try:
            with update.busy, self._stream.active():
                self._check(update)
                yield update
        except RolloutError:
            raise
        except Exception as error:
            raise WeightSyncError(f"weight update failed in the worker on {self._stream.device}: {error}") from error
