"""One rank's end of the group of a trainer that speaks vLLM's protocol. It writes its own slices of what arrives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ...common.deadline import Deadline
from ...common.failures import BadWeightError, StepError, describe
from ...device.stream import Stream
from ...distributed.nccl_channel import NcclChannel
from ...distributed.process_group import Channel, GroupInitInfo, advice
from ...weight_sync.broadcasts import Broadcasts
from ...weights.manifest import require_finite
from .weight_receiver import ReceiveProgress


class BroadcastReceiver:
    """It is in one group at most, and leaves it after any failure of the group."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._channel: Channel | NcclChannel | None = None

    @property
    def channels(self) -> list[str]:
        return [channel.init_info.id] if (channel := self._channel) else []

    def join(self, init_info: GroupInitInfo, deadline: Deadline, watch: Callable[[], None]) -> None:
        self.close()
        self._channel = (NcclChannel if init_info.transport == "nccl" else Channel)(init_info, self._stream.device)
        try:
            with self._open_channel() as channel:
                channel.connect(deadline, watch)
        except (OSError, RuntimeError) as error:
            raise StepError(f"rank {init_info.rank}: {describe(error)}. {advice(init_info.transport)}") from error

    def receive(
        self, progress: ReceiveProgress | None, broadcasts: Broadcasts, deadline: Deadline, watch: Callable[[], None]
    ) -> str | None:
        """Returns what is wrong with the weights, if anything. Without `progress`, they are thrown away.

        So is all that follows a bad weight. It is still received, since the trainer would otherwise wait for ever.
        """
        fault = None
        with self._open_channel() as channel:
            buffer = torch.empty(0, dtype=torch.uint8, device=channel.device)

            def next_broadcast(size: int) -> torch.Tensor:
                nonlocal buffer
                watch()
                deadline.check("the trainer's broadcasts")
                buffer = buffer if size <= len(buffer) else buffer.new_empty(size)
                channel.receive_from(broadcasts.root, buffer[:size], deadline, watch)
                return buffer[:size]

            for tensors in broadcasts.unpack(next_broadcast):
                try:
                    if progress and not fault:
                        _write(progress, tensors)
                except BadWeightError as error:
                    fault = str(error)
        self._stream.synchronize()
        return fault

    def leave(self, group_id: str) -> None:
        if group_id in self.channels:
            self.close()

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    @contextmanager
    def _open_channel(self) -> Iterator[Channel | NcclChannel]:
        if not (channel := self._channel):
            raise StepError("a worker has left the trainer's group")
        try:
            yield channel
        except BaseException:
            self.close()
            raise


def _write(progress: ReceiveProgress, tensors: list[tuple[str, torch.Tensor]]) -> None:
    manifest = progress.writer.manifest
    weights = list(filter(None, map(manifest.identify, tensors)))
    require_finite(((piece.name, tensor) for piece, tensor in weights), manifest.dtype_of)
    for piece, tensor in weights:
        progress.touched = True
        progress.writer.write(piece, tensor)
