"""Joins what several ranks of a trainer yield into one stream. Where they overlap, the lowest rank wins.

A rank offers each slice to the one that sends, and passes on through host memory only the parts that are wanted.
The ranks are never held in step, since their iterables may gather from each other in any order.
"""

import functools
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any

import torch

from ..common.deadline import Deadline, in_thread
from ..common.failures import BadWeightError, describe
from ..device.driver import cuda_driver
from ..weights.coverage import Coverage
from ..weights.manifest import Manifest
from ..weights.regions import Region, WeightSlice
from .buckets import Packer, checksum
from .control_socket import Address, ControlListener, ControlSocket, SocketClosedError, connect_to
from .messages import BlockHeader, End, Failure, Offer, Wanted

_BLOCK_ELEMENTS = 2 << 20
_PATIENCE_SECONDS = 0.1
"""For how long a rank that has so far repeated lower ones waits to see whether it does so again."""


class ShardSender:
    """One rank's end. If the sender hangs up, the rest is dropped: its own error will say why."""

    def __init__(self, address: Address, rank: int, manifest: Manifest, deadline: Deadline) -> None:
        self._rank, self._manifest, connected = rank, manifest, connect_to(address, rank, deadline)
        self._control = ControlSocket(connected, "the sending trainer rank", deadline, lambda: None)

    def add(self, piece: WeightSlice, tensor: torch.Tensor) -> None:
        with suppress(SocketClosedError):
            self._control.send(Offer(piece))
            for region in _blocks([Region(*map(tuple, region)) for region in self._control.receive(Wanted).regions]):
                data = torch.empty(region.size, dtype=self._manifest.dtype_of(piece.name), device="cpu")
                data.view(region.shape).copy_(tensor[region.within(piece.region)])
                self._control.send(BlockHeader(checksum(data)))
                self._control.send_bytes(data.view(torch.uint8).numpy().data)

    def __enter__(self) -> "ShardSender":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with suppress(OSError):
            self._control.send(Failure(f"{describe(error)} (from trainer rank {self._rank})") if error else End())

    def close(self) -> None:
        self._control.close()


class ShardMerger:
    """The sender's end, with a thread for each other rank. `promised` has the pieces of those that can list them."""

    def __init__(
        self, packer: Packer, device: torch.device, manifest: Manifest, promised: dict[int, list[WeightSlice]]
    ) -> None:
        self.coverage = Coverage(manifest)
        self._packer, self._device, self._manifest = packer, device, manifest
        self._stream = _private_stream(device) if device.type == "cuda" else None
        self._offered: dict[str, set[tuple[int, Region]]] = {}
        self._news, self._packing = threading.Condition(), threading.Lock()
        self._failure: BaseException | None = None
        _await_stream(device)  # the buffers may be memory that the trainer's queued work still uses
        for rank, pieces in promised.items():
            for piece in pieces:
                self._offer(rank, piece)

    @contextmanager
    def serving(self, listener: ControlListener, ranks: list[int], deadline: Deadline) -> Iterator[None]:
        """Takes in the slices of `ranks` during the block, and at its end waits for the rest of them."""
        threads: list[Future] = []
        try:
            controls = listener.admit({rank: f"trainer rank {rank}" for rank in ranks}, deadline, self._check)
            threads = [in_thread(self._serve, rank, control) for rank, control in controls.items()]
            yield
            deadline.poll(lambda: all(thread.done() for thread in threads), "the other trainer ranks", self._check)
            self._check()
        except BaseException as error:
            self._failure = self._failure or error
            with self._packing:  # from here on, no thread touches the buffers
                raise

    def add(self, rank: int, piece: WeightSlice, tensor: torch.Tensor) -> None:
        self._offer(rank, piece)
        self._pack(rank, piece, tensor)

    def _serve(self, rank: int, control: ControlSocket) -> None:
        repeats = True
        # The caller's stream may be waiting in a gather for the very rank that this thread serves.
        with closing(control), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            try:
                while isinstance(message := control.receive(Offer, End), Offer):
                    self._check()
                    piece = WeightSlice.from_json(message.piece)
                    self._offer(rank, piece, _PATIENCE_SECONDS if repeats else 0)
                    regions = self._wanted(rank, piece)
                    control.send(Wanted(regions))
                    for region in _blocks(regions):
                        block = WeightSlice(piece.name, region)
                        self._pack(rank, block, self._receive(rank, control, block))
                    repeats = not regions
            except BaseException as error:
                self._failure = self._failure or error

    def _receive(self, rank: int, control: ControlSocket, block: WeightSlice) -> torch.Tensor:
        header, dtype = control.receive(BlockHeader), self._manifest.dtype_of(block.name)
        data = torch.empty(block.region.size, dtype=dtype, device="cpu")
        control.receive_bytes(data.view(torch.uint8).numpy().data)
        if checksum(data) != header.checksum:
            raise BadWeightError(f"a slice from trainer rank {rank} has arrived with a wrong checksum")
        return data.view(block.region.shape)

    def _offer(self, rank: int, piece: WeightSlice, patience: float = 0) -> None:
        with self._news:
            offers = self._offered.setdefault(self._manifest.first_name(piece.name), set())
            offers.add((rank, piece.region))
            self._news.notify_all()
            self._news.wait_for(lambda: not rank or any(other < rank for other, _ in offers), patience)

    def _wanted(self, rank: int, piece: WeightSlice) -> list[Region]:
        with self._news:
            offers = self._offered[self._manifest.first_name(piece.name)]
            return piece.region.without([region for other, region in offers if other < rank])

    def _pack(self, rank: int, piece: WeightSlice, tensor: torch.Tensor) -> None:
        """What a lower rank offers later is packed later, and so is written over this."""
        _await_stream(tensor.device)  # a gather must not be waited for while others wait for the lock
        _await_stream(self._device)
        with self._packing:
            self._check()
            try:
                for region in self._wanted(rank, piece):
                    self._packer.add(WeightSlice(piece.name, region), tensor[region.within(piece.region)])
                    self.coverage.add(WeightSlice(piece.name, region))
            except BaseException as error:
                self._failure = self._failure or error
                raise
            finally:
                _await_stream(self._device)

    def _check(self) -> None:
        if self._failure:
            raise self._failure


@functools.cache
def _private_stream(device: torch.device) -> Any:
    """torch deals its streams from a small pool, so one of those could be the trainer's NCCL stream."""
    with torch.cuda.device(device):
        driver = cuda_driver()
        status, stream = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
    if status != 0:
        raise RuntimeError(f"cannot create a CUDA stream: {status.name}")
    return torch.cuda.ExternalStream(int(stream), device)


def _await_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _blocks(regions: list[Region]) -> Iterator[Region]:
    for region in regions:
        height = region.shape[0]
        rows = max(_BLOCK_ELEMENTS // (region.size // height), 1)
        yield from (region.rows(first, min(rows, height - first)) for first in range(0, height, rows))
