"""Receives an update's buckets on one rank, and writes its own slices of them."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import torch

from ...common.failures import BadWeightError
from ...device.ipc import SharedMemory
from ...device.stream import Stream
from ...distributed.process_group import Channel, GroupInitInfo
from ...weight_sync.buckets import Bucket, checksum
from ...weight_sync.control_socket import ControlSocket
from ...weight_sync.messages import Ack, BucketHeader, End, JoinGroup, Message
from ...weight_sync.transaction import ReceiveSpec
from ...weights.store import WeightWriter

_KEPT_CHANNELS = 4


@dataclass
class ReceiveProgress:
    """How far an update has come. It outlasts the socket, which is made anew if another replica dies."""

    writer: WeightWriter
    channel: str = ""
    buckets: int = 0
    """How many have been written and found sound."""
    touched: bool = False
    complete: bool = False

    def conclude(self, partial: bool) -> None:
        self.writer.finish(partial)
        self.complete = True


class WeightReceiver:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._channels: OrderedDict[str, Channel] = OrderedDict()

    @property
    def channels(self) -> list[str]:
        return list(self._channels)

    def receive(self, progress: ReceiveProgress, spec: ReceiveSpec, control: ControlSocket, partial: bool) -> None:
        """Acknowledge every message of the sender, up to the one that ends the update."""
        channel = self._channel_for(progress, spec.carrier) if isinstance(spec.carrier, GroupInitInfo) else None
        with self._buffers(spec, channel, progress.writer.manifest.dtype) as buffers:
            due: deque[Bucket | Message] = deque()

            def read() -> None:
                message = control.receive(BucketHeader, JoinGroup, End)
                due.append(item := Bucket.announced(message, buffers) if isinstance(message, BucketHeader) else message)
                if channel and isinstance(item, Bucket):
                    channel.start(item.data, control.deadline)

            def read_ahead() -> None:
                control.watch()
                if control.has_message():  # so that the next bucket travels while this one is written
                    read()

            while True:
                control.send(Ack())
                if not due:
                    read()
                if isinstance(item := due.popleft(), Bucket):
                    if channel:
                        channel.finish(control.deadline, read_ahead)
                        read_ahead()
                    self._write(progress, item)
                elif channel and isinstance(item, JoinGroup):
                    channel.connect(control.deadline, read_ahead)
                else:
                    break
        progress.conclude(partial)
        control.send(Ack())

    def abort_channel(self, progress: ReceiveProgress) -> None:
        if channel := self._channels.get(progress.channel):
            channel.abort()

    def drop_channel(self, progress: ReceiveProgress) -> None:
        if channel := self._channels.pop(progress.channel, None):
            channel.close()

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()

    def _channel_for(self, progress: ReceiveProgress, init_info: GroupInitInfo) -> Channel:
        if init_info.id not in self._channels:
            while len(self._channels) >= _KEPT_CHANNELS:  # trainers that are gone never say so
                self._channels.popitem(last=False)[1].close()
            self._channels[init_info.id] = Channel(init_info, self._stream.device)
        progress.channel = init_info.id
        self._channels.move_to_end(init_info.id)
        return self._channels[init_info.id]

    @contextmanager
    def _buffers(self, spec: ReceiveSpec, channel: Channel | None, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        if channel:
            yield torch.empty(2, spec.capacity, dtype=dtype, device=channel.device)
        elif isinstance(spec.carrier, bytes):
            size = 2 * spec.capacity * dtype.itemsize
            with closing(SharedMemory.open(spec.carrier, size, self._stream.device)) as shared:
                yield shared.bytes.view(dtype).view(2, -1)
        else:
            assert isinstance(spec.carrier, torch.Tensor)
            yield spec.carrier

    def _write(self, progress: ReceiveProgress, bucket: Bucket) -> None:
        if bucket.number < progress.buckets:  # it comes again after a peer's death
            return
        progress.touched = True
        try:
            for piece, tensor in bucket.tensors(manifest := progress.writer.manifest):
                # An update may bring an MTP head that only other replicas hold.
                if piece.name in manifest.shapes or manifest.locate(piece.name):
                    progress.writer.place(piece, tensor)
            # After the copies, it also shows a buffer that was reused too early.
            if checksum(bucket.data) != bucket.checksum:
                raise BadWeightError(f"the bucket that starts with {bucket.pieces[0].name} has a wrong checksum")
        finally:
            self._stream.synchronize()
        for piece in bucket.pieces:
            progress.writer.coverage.add(piece)
        progress.buckets += 1
