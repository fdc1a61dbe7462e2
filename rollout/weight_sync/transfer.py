"""Streams one update's buckets to every rank of the claimed replicas.

Each rank has a line, on which it hears what the next bucket holds and says when it has written it. The bytes travel
beside that: in a broadcast, or not at all if the rank can read the sender's two buffers.
"""

import logging
import socket
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial as bind
from typing import Any, NamedTuple

import torch

from ..common.deadline import in_thread, raise_failed
from ..common.failures import StepError
from ..device.ipc import IpcDeniedError, SharedMemory
from ..distributed.process_group import Channel, GroupInitInfo
from ..weights.manifest import Manifest
from .buckets import BUCKET_BYTES, Bucket, capacity
from .control_socket import Address, ControlListener, ControlSocket
from .transaction import Transaction
from .transport_cache import TransportCache

logger = logging.getLogger(__name__)

_IPC_FACTORS = (8, 4, 2)
"""For larger buckets where memory allows. Two processes take turns on one GPU, and on an H100 a turn costs 1 ms."""


class ReceiveSpec(NamedTuple):
    """What a rank needs to receive an update."""

    running: str
    partial: bool
    listener: Address | socket.socket
    number: int
    capacity: int
    carrier: GroupInitInfo | bytes | torch.Tensor
    """A channel to join, the IPC handle of the sender's buffers, or those buffers."""


class Transfer:
    def __init__(self, turn: Transaction, cache: TransportCache, running: str, partial: bool) -> None:
        self._turn, self._deadline, self._cache = turn, turn.deadline, cache
        self._running, self._partial = running, partial
        self._shared: SharedMemory | None = None
        self._calls: list[Future] = []
        self._controls: list[ControlSocket] = []
        self._sockets = ExitStack()
        self._unwritten: deque[Bucket] = deque()
        self._started = 0
        """How many of those are on their way."""
        self.transports: list[str] = []

    def begin(self, manifest: Manifest, host: str | None, device: torch.device) -> None:
        """Get every rank ready. They reach this process at `host`, unless they live in it."""
        self._host, self._device = host, device
        with torch.inference_mode(False):  # other threads may pack too
            self.buffers = self._allocate(manifest)
        self._persist(lambda: None)

    def send(self, bucket: Bucket) -> None:
        """Returns once the bucket before has been written, so that this one travels while the next is packed."""
        self._unwritten.append(bucket)
        self._persist(bind(self._advance, 1))

    def finish(self) -> None:
        """Returns once every rank has all that it needs for a commit."""

        def conclude() -> None:
            self._advance(0)
            _tell(self._controls, end=True)
            _hear(self._controls)

        self._persist(conclude)

    def close(self) -> None:
        """A replica that has not committed by now takes the update for abandoned."""
        self._hang_up()
        self._unwritten.clear()
        if self._shared:
            self._shared.close()

    def _allocate(self, manifest: Manifest) -> torch.Tensor:
        size, dtype = BUCKET_BYTES[self._device.type], manifest.dtype
        chosen = set() if self._host is None else set(self._cache.choose(self._turn.claims, self._device))
        if "ipc" not in chosen:
            return torch.empty(2, capacity(manifest, size), dtype=dtype, device=self._device)
        if chosen == {"ipc"}:
            spare = torch.cuda.mem_get_info(self._device)[0] // 2
            size *= next((factor for factor in _IPC_FACTORS if 2 * factor * size <= spare), 1)
        self._shared = SharedMemory.allocate(2 * capacity(manifest, size) * dtype.itemsize, self._device)
        return self._shared.bytes.view(dtype).view(2, -1)

    def _persist(self, step: Callable[[], None]) -> None:
        """Take a step. If a replica dies or IPC is denied, connect anew, and send again what is unwritten."""
        self._deadline.check("the source of the weights")
        while True:
            try:
                if not self._controls:
                    self._connect()
                return step()
            except IpcDeniedError as error:
                logger.warning(
                    "CUDA IPC is denied (%s), so workers on the trainer's GPU get gloo, which is slow", error
                )
                self._cache.ipc_allowed = False
                self._drop_the_dead()
            except Exception:
                if not self._deadline.left or not self._drop_the_dead():
                    raise

    def _connect(self) -> None:
        claims = self._turn.claims
        peers = [
            f"rank {rank} of replica {target.index}"
            for target in claims
            for rank in range(len(claims[target].receivers))
        ]
        if self._host is None:
            ours, theirs = socket.socketpair()
            self._sockets.enter_context(theirs)
            self.transports, self._controls = (
                ["direct"],
                [ControlSocket(ours, "the engine", self._deadline, self._watch)],
            )
            self._summon(theirs, [self.buffers])
        else:
            self.transports = self._cache.choose(claims, self._device)
            init_infos = self._cache.invite(claims, self._host, self._device)
            handle = self._shared.handle() if self._shared and "ipc" in self.transports else None
            listener = self._sockets.enter_context(closing(ControlListener(self._host)))
            self._summon(listener.address, [init_info or handle for init_info in init_infos])
            self._controls = list(listener.admit(dict(enumerate(peers)), self._deadline, self._watch).values())
        try:
            _hear(self._controls)
        except TimeoutError as error:
            raise TimeoutError(f"{error} to get ready (running={self._running!r})") from None
        # Groups form only now that all have paused, since two NCCL groups at work on one GPU can deadlock.
        if new := [channel for channel in self._cache.channels if channel.group is None]:
            members = [control for control, name in zip(self._controls, self.transports, strict=True) if name != "ipc"]
            _tell(members, join=True)
            for channel in new:
                channel.connect(self._deadline, self._watch)
            _hear(members)
        if "nccl" in self.transports:
            in_thread(self._guard, self._calls, self._controls, list(self._cache.channels))

    def _guard(self, calls: list[Future], controls: list[ControlSocket], channels: list[Channel]) -> None:
        """A source that waits for its whole GPU would wait for ever behind a broadcast to a worker that is lost."""
        futures.wait(calls, self._deadline.left, futures.FIRST_EXCEPTION)
        for channel in channels if controls else ():
            channel.abort()

    def _summon(self, listener: Address | socket.socket, cache: list[Any]) -> None:
        size = self.buffers.shape[1]
        each = (
            ReceiveSpec(self._running, self._partial, listener, number, size, own) for number, own in enumerate(cache)
        )
        self._calls = [
            target.call("receive_update", self._turn.txn_id, [next(each) for _ in claim.receivers])
            for target, claim in self._turn.claims.items()
        ]

    def _advance(self, may_remain: int) -> None:
        for bucket in list(self._unwritten)[self._started :]:
            _tell(self._controls, **bucket.header())
            for channel in self._cache.channels:
                channel.start(bucket.data.to(channel.device), self._deadline)
            self._started += 1
        while len(self._unwritten) > may_remain:
            _hear(self._controls)
            for channel in self._cache.channels:
                channel.finish(self._deadline, self._watch)
            self._unwritten.popleft()
            self._started -= 1

    def _watch(self) -> None:
        """One rank's failure can keep another waiting in a broadcast."""
        raise_failed(self._calls)
        for control in self._controls:
            for message in control.pending():
                _raise_complaint(message)

    def _drop_the_dead(self) -> bool:
        """Says whether there were any. A death breaks the channels, and often shows first as another's error."""
        before, what = len(self._turn.claims), "the workers to leave a broken group"
        self._cache.close()
        while True:  # an earlier call may reach its worker late, and must be halted too
            self._turn.ask(what, "halt_update")
            if not futures.wait(self._calls, timeout=1).not_done:
                break
            self._deadline.check(what)
        self._hang_up()
        return len(self._turn.claims) < before

    def _hang_up(self) -> None:
        while self._controls:
            self._controls.pop().close()
        self._sockets.close()
        self._started = 0


def _tell(controls: list[ControlSocket], **message: Any) -> None:
    for control in controls:
        control.send(**message)


def _hear(controls: list[ControlSocket]) -> None:
    for control in controls:
        _raise_complaint(control.receive())


def _raise_complaint(message: dict[str, Any]) -> None:
    if "denied" in message:
        raise IpcDeniedError(message["denied"])
    if "error" in message:
        raise StepError(message["error"])
