"""Packs a stream of weights into flat buckets, so that there is one message per bucket and not per tensor."""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ..kernels.backend import cdiv
from ..weights.manifest import Manifest, require_finite
from ..weights.regions import Region, WeightSlice
from .messages import BucketHeader

BUCKET_BYTES = {"cuda": 128 << 20, "cpu": 64 << 20}
_CHECKSUM_ROW_BYTES = 1 << 16


class Bucket(NamedTuple):
    number: int
    pieces: list[WeightSlice]
    data: torch.Tensor
    checksum: int

    @classmethod
    def announced(cls, header: BucketHeader, buffers: torch.Tensor) -> "Bucket":
        """Buckets use the two `buffers` alternately."""
        pieces = list(map(WeightSlice.from_json, header.pieces))
        return cls(header.number, pieces, buffers[header.number % 2, : header.size], header.checksum)

    def header(self) -> BucketHeader:
        return BucketHeader(self.number, self.pieces, len(self.data), self.checksum)

    def tensors(self) -> Iterator[tuple[WeightSlice, torch.Tensor]]:
        parts = self.data.split([piece.region.size for piece in self.pieces])
        return ((piece, part.view(piece.region.shape)) for piece, part in zip(self.pieces, parts, strict=True))


def checksum(data: torch.Tensor) -> int:
    """A CRC of sums of words, which a GPU takes at the speed of its memory. It waits for the work on this stream."""
    raw = data.view(torch.uint8)
    body = len(raw) - len(raw) % _CHECKSUM_ROW_BYTES
    sums = raw[:body].view(torch.int64).view(-1, _CHECKSUM_ROW_BYTES // 8).sum(1)
    return zlib.crc32(raw[body:].cpu().numpy().data, zlib.crc32(sums.cpu().numpy().data))


def capacity(manifest: Manifest, wanted_bytes: int) -> int:
    """How many elements a bucket holds: no more than the model, at least its widest row, and a round number."""
    regions = [Region.whole(shape) for shape in set(manifest.shapes.values())]
    most = min(wanted_bytes // manifest.dtype.itemsize, manifest.size)
    return cdiv(max(most, *(region.size // region.shape[0] for region in regions)), 64) * 64


class Packer:
    """Fills two `buffers` in turn. `send` takes each full one, and returns when the other is free again."""

    def __init__(self, buffers: torch.Tensor, send: Callable[[Bucket], None], known_finite: bool) -> None:
        self._buffers, self._send, self._known_finite = buffers.unbind(), send, known_finite
        self._pieces: list[WeightSlice] = []
        self._number = self._used = self.sent_bytes = 0

    def add(self, piece: WeightSlice, tensor: torch.Tensor) -> None:
        height, row = piece.region.shape[0], 0
        width = piece.region.size // height
        while row < height:
            buffer = self._buffers[self._number % 2]
            if rows := min((len(buffer) - self._used) // width, height - row):
                region, part = (
                    (piece.region, tensor) if rows == height else (piece.region.rows(row, rows), tensor[row:][:rows])
                )
                buffer[self._used : self._used + rows * width].view(region.shape).copy_(part)
                self._pieces.append(WeightSlice(piece.name, region))
                row, self._used = row + rows, self._used + rows * width
            else:
                self.flush()

    def flush(self) -> None:
        if not self._pieces:
            return
        data = self._buffers[self._number % 2][: self._used]
        finite = self._known_finite or torch.stack(data.aminmax()).isfinite().all()
        bucket = Bucket(self._number, self._pieces, data, checksum(data))
        if not finite:
            require_finite(((piece.name, tensor) for piece, tensor in bucket.tensors()), data.dtype)
        self._number, self._pieces, self._used = self._number + 1, [], 0
        self.sent_bytes += data.nbytes
        self._send(bucket)
