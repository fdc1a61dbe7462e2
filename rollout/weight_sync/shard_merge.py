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
from ..weights.regions import Box, Piece
from .buckets import Packer, checksum
from .control_socket import Address, Door, Line, LineClosedError, dial

_BLOCK_ELEMENTS = 2 << 20
_PATIENCE_SECONDS = 0.1
"""For how long a rank that has so far repeated lower ones waits to see whether it does so again."""


class Contribution:
    """One rank's end. If the sender hangs up, the rest is dropped: its own error will say why."""

    def __init__(self, address: Address, rank: int, dtype: torch.dtype, deadline: Deadline) -> None:
        self._line = Line(dial(address, rank, deadline), "the sending trainer rank", deadline, lambda: None)
        self._dtype = dtype

    def add(self, piece: Piece, tensor: torch.Tensor) -> None:
        with suppress(LineClosedError):
            self._line.send(piece=piece)
            for box in _blocks([Box(*map(tuple, box)) for box in self._line.receive()["boxes"]]):
                data = torch.empty(box.size, dtype=self._dtype, device="cpu")
                data.view(box.shape).copy_(tensor[box.within(piece.box)])
                self._line.send(checksum=checksum(data))
                self._line.send_bytes(data.view(torch.uint8).numpy().data)

    def __enter__(self) -> "Contribution":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with suppress(OSError):
            self._line.send(error=describe(error)) if error else self._line.send(end=True)

    def close(self) -> None:
        self._line.close()


class Union:
    """The sender's end, with a thread for each other rank. `promised` has the pieces of those that can list them."""

    def __init__(
        self, packer: Packer, device: torch.device, manifest: Manifest, promised: dict[int, list[Piece]]
    ) -> None:
        self.coverage = Coverage(manifest)
        self._packer, self._device, self._manifest = packer, device, manifest
        self._stream = _private_stream(device) if device.type == "cuda" else None
        self._offered: dict[str, set[tuple[int, Box]]] = {}
        self._news, self._packing = threading.Condition(), threading.Lock()
        self._failure: BaseException | None = None
        _await_stream(device)  # the buffers may be memory that the trainer's queued work still uses
        for rank, pieces in promised.items():
            for piece in pieces:
                self._offer(rank, piece)

    @contextmanager
    def serving(self, door: Door, ranks: list[int], deadline: Deadline) -> Iterator[None]:
        """Takes in the slices of `ranks` during the block, and at its end waits for the rest of them."""
        threads: list[Future] = []
        try:
            lines = door.admit({rank: f"trainer rank {rank}" for rank in ranks}, deadline, self._check)
            threads = [in_thread(self._serve, rank, line) for rank, line in lines.items()]
            yield
            deadline.poll(lambda: all(thread.done() for thread in threads), "the other trainer ranks", self._check)
            self._check()
        except BaseException as error:
            self._failure = self._failure or error
            with self._packing:  # from here on, no thread touches the buffers
                raise

    def add(self, rank: int, piece: Piece, tensor: torch.Tensor) -> None:
        self._offer(rank, piece)
        self._pack(rank, piece, tensor)

    def _serve(self, rank: int, line: Line) -> None:
        repeats = True
        # The caller's stream may be waiting in a gather for the very rank that this thread serves.
        with closing(line), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            try:
                while "piece" in (message := line.receive()):
                    self._check()
                    piece = Piece.from_json(message["piece"])
                    self._offer(rank, piece, _PATIENCE_SECONDS if repeats else 0)
                    boxes = self._wanted(rank, piece)
                    line.send(boxes=boxes)
                    for box in _blocks(boxes):
                        self._pack(rank, Piece(piece.name, box), self._receive(rank, line, box))
                    repeats = not boxes
                if "error" in message:
                    raise BadWeightError(f"{message['error']} (from trainer rank {rank})")
            except BaseException as error:
                self._failure = self._failure or error

    def _receive(self, rank: int, line: Line, box: Box) -> torch.Tensor:
        header, data = line.receive(), torch.empty(box.size, dtype=self._manifest.dtype, device="cpu")
        if "error" in header:
            raise BadWeightError(f"{header['error']} (from trainer rank {rank})")
        line.receive_bytes(data.view(torch.uint8).numpy().data)
        if checksum(data) != header["checksum"]:
            raise BadWeightError(f"a slice from trainer rank {rank} has arrived with a wrong checksum")
        return data.view(box.shape)

    def _offer(self, rank: int, piece: Piece, patience: float = 0) -> None:
        with self._news:
            offers = self._offered.setdefault(self._manifest.first_name(piece.name), set())
            offers.add((rank, piece.box))
            self._news.notify_all()
            self._news.wait_for(lambda: not rank or any(other < rank for other, _ in offers), patience)

    def _wanted(self, rank: int, piece: Piece) -> list[Box]:
        with self._news:
            offers = self._offered[self._manifest.first_name(piece.name)]
            return piece.box.without([box for other, box in offers if other < rank])

    def _pack(self, rank: int, piece: Piece, tensor: torch.Tensor) -> None:
        """What a lower rank offers later is packed later, and so is written over this."""
        _await_stream(tensor.device)  # a gather must not be waited for while others wait for the lock
        _await_stream(self._device)
        with self._packing:
            self._check()
            try:
                for box in self._wanted(rank, piece):
                    self._packer.add(Piece(piece.name, box), tensor[box.within(piece.box)])
                    self.coverage.add(Piece(piece.name, box))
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


def _blocks(boxes: list[Box]) -> Iterator[Box]:
    for box in boxes:
        height = box.shape[0]
        rows = max(_BLOCK_ELEMENTS // (box.size // height), 1)
        yield from (box.rows(first, min(rows, height - first)) for first in range(0, height, rows))
