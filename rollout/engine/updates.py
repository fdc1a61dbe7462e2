"""The worker's side of a weight update: one transaction at a time, ended by its deadline whatever the trainer does."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ..errors import RolloutError, WeightSyncError
from ..weight_sync.buckets import Bucket
from ..weight_sync.deadline import Deadline
from ..weight_sync.manifest import Piece
from ..weight_sync.sender import Claim
from ..weight_sync.transports import Channel, Invitation
from .core import Core
from .mapper import Mapper, Weights
from .messages import Pause, Resume
from .stream import Stream

_KEPT_CHANNELS = 4
_CANCELLED = "weight update failed: it was cancelled, or ran past its timeout"
_TORN = "a weight update failed after it had begun to write; a full update_weights makes the engine usable again"


@dataclass
class _Transaction:
    ticket: str
    partial: bool
    deadline: Deadline
    mapper: Mapper
    expiry: threading.Timer
    busy: threading.Lock = field(default_factory=threading.Lock)
    paused_at: float | None = None
    channel: str | None = None
    wrote: bool = False
    started: float = field(default_factory=time.perf_counter)


class Updates:
    def __init__(self, core: Core, weights: Weights, stream: Stream) -> None:
        self._core, self._weights, self._stream = core, weights, stream
        self._turn = threading.Condition()
        self._current: _Transaction | None = None
        self._cancelled: deque[str] = deque(maxlen=256)
        self._channels: OrderedDict[str, Channel] = OrderedDict()
        self._staging: torch.Tensor | None = None
        # The core learns of these a moment later, with the command that resumes it.
        self.version, self._whole = core.version, core.doubt is None
        self.stats = {"weight_updates": 0, "last_update_seconds": 0.0, "last_update_stall_seconds": 0.0}

    def claim_update(self, ticket: str, partial: bool, seconds: float) -> Claim:
        deadline = Deadline(seconds)
        with self._turn:
            free = self._turn.wait_for(lambda: self._current is None or ticket in self._cancelled, seconds)
            if not free or ticket in self._cancelled:
                raise WeightSyncError("weight update failed: timed out waiting for another update to end")
            self._core.check_alive()
            if partial and not self._whole:
                raise WeightSyncError("weight update failed: the engine has no whole set of weights to change in part")
            expiry = threading.Timer(deadline.left + 1, self.cancel_update, [ticket])
            expiry.daemon = True
            self._current = _Transaction(ticket, partial, deadline, self._weights.mapper(), expiry)
            expiry.start()
            return Claim(self.version, list(self._channels))

    def join_channel(self, ticket: str, invitation: Invitation) -> None:
        with self._step(ticket) as update:
            while len(self._channels) >= _KEPT_CHANNELS:  # trainers that are gone never say so
                self._channels.popitem(last=False)[1].close()
            update.channel = invitation.id
            channel = self._channels[invitation.id] = Channel(invitation, self._stream.device)
            channel.connect(update.deadline, lambda: self._check(ticket))

    def pause_for_update(self, ticket: str, running: str) -> None:
        with self._step(ticket) as update:
            paused: Future = Future()
            self._core.post([Pause(running, paused)])
            update.deadline.poll(paused.done, f"requests to end ({running=})", lambda: self._check(ticket))
            update.paused_at = time.perf_counter()

    def receive_bucket(self, ticket: str, channel_id: str, pieces: list[Piece]) -> None:
        with self._step(ticket) as update:
            update.channel, channel = channel_id, self._channels[channel_id]
            self._channels.move_to_end(channel_id)
            size = sum(piece.box.size for piece in pieces)
            if self._staging is None or len(self._staging) < size or self._staging.device != channel.device:
                self._staging = None  # freed before its successor is allocated
                self._staging = torch.empty(size, dtype=self._weights.manifest.dtype, device=channel.device)
            channel.broadcast(self._staging[:size], update.deadline, lambda: self._check(ticket))
            self._write(update, Bucket(pieces, self._staging[:size]))

    def write_bucket(self, ticket: str, bucket: Bucket) -> None:
        with self._step(ticket) as update:
            self._write(update, bucket)

    def commit_update(self, ticket: str, version: int) -> float:
        """Returns for how long generation stood still."""
        with self._step(ticket) as update:
            if not update.partial:
                update.mapper.coverage.require_all()
            assert update.paused_at is not None
            now = time.perf_counter()
            self.version, self._whole = version, True
            self.stats["weight_updates"] += 1
            self.stats["last_update_seconds"] = now - update.started
            self.stats["last_update_stall_seconds"] = now - update.paused_at
            self._end(update, Resume(version))
            return now - update.paused_at

    def cancel_update(self, ticket: str) -> None:
        with self._turn:
            self._cancelled.append(ticket)
            self._turn.notify_all()
            update = self._current
        if update is None or update.ticket != ticket:
            return
        with update.busy:  # a step under way sees the cancellation and ends
            if update is not self._current:
                return
            if channel := self._channels.pop(update.channel or "", None):
                channel.close()
                self._staging = None  # an abandoned broadcast may yet write to it
            self._whole = self._whole and not update.wrote
            self._end(update, Resume(doubt=_TORN if update.wrote else None))

    def close(self) -> None:
        if update := self._current:
            self.cancel_update(update.ticket)
        while self._channels:
            self._channels.popitem()[1].close()
        self._staging = None

    def _write(self, update: _Transaction, bucket: Bucket) -> None:
        assert update.paused_at is not None
        update.wrote = True
        try:
            for piece, tensor in bucket.tensors():
                update.mapper.write(piece, tensor)
        finally:
            self._stream.synchronize()  # the bucket's memory is about to be reused

    def _end(self, update: _Transaction, resume: Resume) -> None:
        update.expiry.cancel()
        with self._turn:
            self._current = None
            self._turn.notify_all()
            self._core.post([resume])

    def _check(self, ticket: str) -> None:
        self._core.check_alive()
        if ticket in self._cancelled:
            raise WeightSyncError(_CANCELLED)

    @contextmanager
    def _step(self, ticket: str) -> Iterator[_Transaction]:
        update = self._current
        if update is None or update.ticket != ticket:
            raise WeightSyncError(_CANCELLED)
        try:
            with update.busy, self._stream.active():
                self._check(ticket)
                yield update
        except RolloutError:
            raise
        except Exception as error:
            raise WeightSyncError(f"weight update failed in the worker on {self._stream.device}: {error}") from error
