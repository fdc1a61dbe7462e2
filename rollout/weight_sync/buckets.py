"""Packs a stream of weights into flat buckets, so that there is one message per bucket and not per tensor.

A bucket has the model's dtype. A weight that is held in fp32 keeps its bits, and takes two elements for each value.
"""

import math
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

    def tensors(self, manifest: Manifest) -> Iterator[tuple[WeightSlice, torch.Tensor]]:
        used = 0
        for piece in self.pieces:
            tensor, used = _place(self.data, used, piece.region, manifest.dtype_of(piece.name))
            yield piece, tensor


def _place(data: torch.Tensor, used: int, region: Region, dtype: torch.dtype) -> tuple[torch.Tensor, int]:
    """Where a piece lies that follows `used` elements, and how many are used with it."""
    span = dtype.itemsize // data.itemsize
    stop = (start := cdiv(used, span) * span) + region.size * span
    return data[start:stop].view(dtype).view(region.shape), stop


def checksum(data: torch.Tensor) -> int:
    """A CRC of sums of words, which a GPU takes at the speed of its memory. It waits for the work on this stream."""
    raw = data.view(torch.uint8)
    body = len(raw) - len(raw) % _CHECKSUM_ROW_BYTES
    sums = raw[:body].view(torch.int64).view(-1, _CHECKSUM_ROW_BYTES // 8).sum(1)
    return zlib.crc32(raw[body:].cpu().numpy().data, zlib.crc32(sums.cpu().numpy().data))


def capacity(manifest: Manifest, wanted_bytes: int) -> int:
    """How many elements a bucket holds: no more than the model, at least its widest row, and a round number."""
    rows = [
        (shape[0], math.prod(shape[1:]) * manifest.dtype_of(name).itemsize) for name, shape in manifest.shapes.items()
    ]
    most = min(wanted_bytes, sum(count * size for count, size in rows))
    return cdiv(max(most, *(size for _, size in rows)) // manifest.dtype.itemsize, 64) * 64


class Packer:
    """Fills two `buffers` in turn. `send` takes each full one, and returns when the other is free again."""

    def __init__(
        self, buffers: torch.Tensor, manifest: Manifest, send: Callable[[Bucket], None], known_finite: bool
    ) -> None:
        self._buffers, self._manifest, self._send, self._known_finite = buffers.unbind(), manifest, send, known_finite
        self._pieces: list[WeightSlice] = []
        self._number = self._used = self.sent_bytes = 0

    def add(self, piece: WeightSlice, tensor: torch.Tensor) -> None:
        height, row, dtype = piece.region.shape[0], 0, self._manifest.dtype_of(piece.name)
        width = piece.region.size // height
        while row < height:
            buffer = self._buffers[self._number % 2]
            if rows := min(buffer[self._used :].nbytes // (width * dtype.itemsize), height - row):
                region, part = (
                    (piece.region, tensor) if rows == height else (piece.region.rows(row, rows), tensor[row:][:rows])
                )
                target, self._used = _place(buffer, self._used, region, dtype)
                target.copy_(part)
                self._pieces.append(WeightSlice(piece.name, region))
                row += rows
            else:
                self.flush()

    def flush(self) -> None:
        if not self._pieces:
            return
        data = self._buffers[self._number % 2][: self._used]
        finite = self._known_finite or torch.stack(data.aminmax()).isfinite().all()
        bucket = Bucket(self._number, self._pieces, data, checksum(data))
        if not finite:  # or half of an fp32 value only looks so
            named = ((piece.name, tensor) for piece, tensor in bucket.tensors(self._manifest))
            require_finite(named, self._manifest.dtype_of)
        self._number, self._pieces, self._used = self._number + 1, [], 0
        self.sent_bytes += data.nbytes
        self._send(bucket)
