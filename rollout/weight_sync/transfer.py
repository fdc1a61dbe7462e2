"""Streams one update's buckets to every rank of the locked replicas.

Each rank has a control socket, on which it hears what the next bucket holds and says when it has written it. The bytes
travel beside that: in a broadcast, or not at all if the rank can read the sender's two buffers.
"""

import logging
import socket
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial as bind
from typing import Any

import torch

from ..common.deadline import in_thread, raise_failed
from ..device.ipc import IpcDeniedError, SharedMemory
from ..distributed.process_group import Channel
from ..weights.manifest import Manifest
from .buckets import BUCKET_BYTES, Bucket, capacity
from .control_socket import Address, ControlListener, ControlSocket
from .messages import Ack, End, JoinGroup, Message
from .transaction import ReceiveSpec, Transaction, Update
from .transports import TransportCache

logger = logging.getLogger(__name__)

_IPC_FACTORS = (8, 4, 2)
"""For larger buckets where memory allows. Two processes take turns on one GPU, and on an H100 a turn costs 1 ms."""


class Transfer:
    def __init__(self, transaction: Transaction, cache: TransportCache) -> None:
        self._transaction, self._deadline, self._cache = transaction, transaction.deadline, cache
        self._shared: SharedMemory | None = None
        self._calls: list[Future] = []
        self._controls: list[ControlSocket] = []
        self._sockets = ExitStack()
        self._unwritten: deque[Bucket] = deque()
        self._started = 0
        """How many of those are on their way."""
        self.transports: list[str] = []

    def begin(self, update: Update, manifest: Manifest, host: str | None, device: torch.device) -> None:
        """Get every rank ready. They reach this process at `host`, unless they live in it."""
        self._update, self._host, self._device = update, host, device
        with torch.inference_mode(False):  # other threads may pack too
            self.buffers = self._allocate(manifest)
        self._transaction.prepare(update, lambda grant: not grant.stages)
        self._with_retries(lambda: None)  # only connects

    def send(self, bucket: Bucket) -> None:
        """Returns once the bucket before has been written, so that this one travels while the next is packed."""
        self._unwritten.append(bucket)
        self._with_retries(bind(self._advance, 1))

    def finish(self) -> None:
        """Returns once every rank has all that it needs for a commit."""

        def conclude() -> None:
            self._advance(0)
            _send_all(self._controls, End())
            _await_acks(self._controls)

        self._with_retries(conclude)

    def close(self) -> None:
        """A replica that has not committed by now takes the update for abandoned."""
        self._hang_up()
        self._unwritten.clear()
        if self._shared:
            self._shared.close()

    def _allocate(self, manifest: Manifest) -> torch.Tensor:
        size, dtype = BUCKET_BYTES[self._device.type], manifest.dtype
        chosen = set() if self._host is None else set(self._cache.choose(self._transaction.receivers, self._device))
        if "ipc" not in chosen:
            return torch.empty(2, capacity(manifest, size), dtype=dtype, device=self._device)
        if chosen == {"ipc"}:
            spare = torch.cuda.mem_get_info(self._device)[0] // 2
            size *= next((factor for factor in _IPC_FACTORS if 2 * factor * size <= spare), 1)
        self._shared = SharedMemory.allocate(2 * capacity(manifest, size) * dtype.itemsize, self._device)
        return self._shared.bytes.view(dtype).view(2, -1)

    def _with_retries(self, step: Callable[[], None]) -> None:
        """Take a step. If a replica dies or IPC is denied, connect anew, and send again what is unwritten."""
        self._deadline.check("the source of the weights")
        while True:
            try:
                if not self._controls:
                    self._connect()
                return step()
            except IpcDeniedError as error:
                logger.warning("CUDA IPC is denied (%s), so workers on the trainer's GPU get the slower gloo", error)
                self._cache.ipc_allowed = False
                self._drop_the_dead()
            except Exception:
                if not self._deadline.left or not self._drop_the_dead():
                    raise

    def _connect(self) -> None:
        grants = self._transaction.grants
        peers = [f"rank {i} of replica {each.index}" for each in grants for i in range(len(grants[each].receivers))]
        if self._host is None:
            ours, theirs = socket.socketpair()
            self._sockets.enter_context(theirs)
            self.transports = ["direct"]
            self._controls = [ControlSocket(ours, "the engine", self._deadline, self._watch)]
            self._start_receiving(theirs, [self.buffers])
        else:
            self.transports = self._cache.choose(self._transaction.receivers, self._device)
            init_infos = self._cache.invite(self._transaction.receivers, self._host, self._device)
            handle = self._shared.handle() if self._shared and "ipc" in self.transports else None
            listener = self._sockets.enter_context(closing(ControlListener(self._host)))
            self._start_receiving(listener.address, [init_info or handle for init_info in init_infos])
            self._controls = list(listener.admit(dict(enumerate(peers)), self._deadline, self._watch).values())
        _await_acks(self._controls)
        # Two NCCL groups at work on one GPU can deadlock. By now each rank's own has paused, or the rank gets gloo.
        if new := [channel for channel in self._cache.channels if channel.group is None]:
            members = [control for control, name in zip(self._controls, self.transports, strict=True) if name != "ipc"]
            _send_all(members, JoinGroup())
            for channel in new:
                channel.connect(self._deadline, self._watch)
            _await_acks(members)
        if "nccl" in self.transports:
            in_thread(self._guard, self._calls, self._controls, list(self._cache.channels))

    def _guard(self, calls: list[Future], controls: list[ControlSocket], channels: list[Channel]) -> None:
        """A source that waits for its whole GPU would wait for ever behind a broadcast to a worker that is lost."""
        futures.wait(calls, self._deadline.left, futures.FIRST_EXCEPTION)
        for channel in channels if controls else ():  # `_hang_up` empties that list
            channel.abort()

    def _start_receiving(self, sender: Address | socket.socket, carriers: list[Any]) -> None:
        specs = (ReceiveSpec(sender, number, self.buffers.shape[1], each) for number, each in enumerate(carriers))
        self._calls = self._transaction.receive(self._update, specs)

    def _advance(self, may_remain: int) -> None:
        for bucket in list(self._unwritten)[self._started :]:
            _send_all(self._controls, bucket.header())
            for channel in self._cache.channels:
                channel.start(bucket.data.to(channel.device), self._deadline)
            self._started += 1
        while len(self._unwritten) > may_remain:
            _await_acks(self._controls)
            for channel in self._cache.channels:
                channel.finish(self._deadline, self._watch)
            self._unwritten.popleft()
            self._started -= 1

    def _watch(self) -> None:
        """One rank's failure can keep another waiting in a broadcast."""
        raise_failed(self._calls)
        for control in self._controls:
            control.has_message()

    def _drop_the_dead(self) -> bool:
        """Says whether there were any. A death breaks the channels, and often shows first as another's error."""
        before, what = len(self._transaction.grants), "the workers to leave a broken group"
        self._cache.close()
        while True:  # an earlier call may reach its worker late, and must be halted too
            self._transaction.halt()
            if not futures.wait(self._calls, timeout=1).not_done:
                break
            self._deadline.check(what)
        self._hang_up()
        return len(self._transaction.grants) < before

    def _hang_up(self) -> None:
        while self._controls:
            self._controls.pop().close()
        self._sockets.close()
        self._started = 0


def _send_all(controls: list[ControlSocket], message: Message) -> None:
    for control in controls:
        control.send(message)


def _await_acks(controls: list[ControlSocket]) -> None:
    for control in controls:
        control.receive(Ack)
