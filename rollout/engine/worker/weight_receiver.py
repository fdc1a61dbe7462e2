"""Receives an update's buckets on one rank, and writes its own slices of them."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ...common.deadline import Deadline
from ...common.failures import BadWeightError
from ...device.ipc import SharedMemory
from ...device.stream import Stream
from ...distributed.process_group import Channel, GroupInitInfo
from ...weight_sync.buckets import Bucket, checksum
from ...weight_sync.control_socket import ControlSocket
from ...weight_sync.transfer import ReceiveSpec
from ...weights.store import WeightWriter

_KEPT_CHANNELS = 4


@dataclass
class ReceiveProgress:
    """How far an update has come. It outlasts the line, which is made anew if another replica dies."""

    writer: WeightWriter
    channel: str = ""
    buckets: int = 0
    """How many have been written and found sound."""
    touched: bool = False
    complete: bool = False


class WeightReceiver:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._channels: OrderedDict[str, Channel] = OrderedDict()

    @property
    def channels(self) -> list[str]:
        return list(self._channels)

    def take(
        self,
        arrival: ReceiveProgress,
        spec: ReceiveSpec,
        control: ControlSocket,
        deadline: Deadline,
        watch: Callable[[], None],
    ) -> None:
        """Answer every message of the sender, up to the one that ends the update."""
        channel = self._channel_for(arrival, spec.carrier) if isinstance(spec.carrier, GroupInitInfo) else None
        with self._buffers(spec, channel, arrival.writer.manifest.dtype) as buffers:
            due: deque[Bucket | dict[str, Any]] = deque()

            def listen() -> None:
                message = control.receive()
                due.append(bucket := Bucket.announced(message, buffers) if "pieces" in message else message)
                if channel and isinstance(bucket, Bucket):
                    channel.start(bucket.data, deadline)

            def watch_and_listen() -> None:
                watch()
                if control.pending():  # so that the next bucket travels while this one is written
                    listen()

            while True:
                control.send()
                if not due:
                    listen()
                if isinstance(item := due.popleft(), Bucket):
                    if channel:
                        channel.finish(deadline, watch_and_listen)
                        watch_and_listen()
                    self._write(arrival, item)
                elif channel and "join" in item:
                    channel.connect(deadline, watch)
                else:
                    break
        if not spec.partial:
            arrival.writer.coverage.require_all()
        arrival.complete = True
        control.send()

    def abort_channel(self, arrival: ReceiveProgress) -> None:
        if channel := self._channels.get(arrival.channel):
            channel.abort()

    def drop_channel(self, arrival: ReceiveProgress) -> None:
        if channel := self._channels.pop(arrival.channel, None):
            channel.close()

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()

    def _channel_for(self, arrival: ReceiveProgress, init_info: GroupInitInfo) -> Channel:
        if init_info.id not in self._channels:
            while len(self._channels) >= _KEPT_CHANNELS:  # trainers that are gone never say so
                self._channels.popitem(last=False)[1].close()
            self._channels[init_info.id] = Channel(init_info, self._stream.device)
        arrival.channel = init_info.id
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

    def _write(self, arrival: ReceiveProgress, bucket: Bucket) -> None:
        if bucket.number < arrival.buckets:  # it comes again after a peer's death
            return
        arrival.touched = True
        try:
            for piece, tensor in bucket.tensors():
                arrival.writer.place(piece, tensor)
            # After the copies, it also shows a buffer that was reused too early.
            if checksum(bucket.data) != bucket.checksum:
                raise BadWeightError(f"the bucket that starts with {bucket.pieces[0].name} has a wrong checksum")
        finally:
            self._stream.synchronize()
        for piece in bucket.pieces:
            arrival.writer.coverage.add(piece)
        arrival.buckets += 1
