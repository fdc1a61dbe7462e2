"""Brings mapped files to a GPU. One thread cannot fault their pages in at the speed of the bus, so several do."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from queue import SimpleQueue

import numpy as np
import torch

from ....weights.regions import WeightSlice

THREADS = 8
BUFFER_BYTES = 8 << 20
AHEAD_BYTES = 256 << 20
_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def upload(
    pieces: Iterable[tuple[WeightSlice, torch.Tensor]], device: torch.device
) -> Iterator[tuple[WeightSlice, torch.Tensor]]:
    """The same pieces in the same order, on the device. It reads ahead, so their memory must not be reused."""
    on_gpu = device.type == "cuda"
    stream = torch.cuda.current_stream(device) if on_gpu else None
    buffers: SimpleQueue[torch.Tensor] = SimpleQueue()
    for _ in range(THREADS):
        buffers.put(torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=on_gpu))

    def send(target: torch.Tensor, source: torch.Tensor) -> None:
        buffer = buffers.get()
        try:
            staged = buffer[: source.nbytes].view(source.dtype).view(source.shape)
            np.copyto(staged.numpy(), source.numpy())  # torch would start a thread pool for each of ours
            with torch.cuda.stream(stream) if stream else nullcontext():
                target.copy_(staged)
        finally:
            buffers.put(buffer)

    def oldest() -> tuple[WeightSlice, torch.Tensor]:
        piece, target, copies = pending.popleft()
        for copy in copies:
            copy.result()
        return piece, target

    pending: deque[tuple[WeightSlice, torch.Tensor, list[Future[None]]]] = deque()
    ahead = 0
    # A new thread starts on GPU 0, and would open a context there.
    start_thread = partial(torch.cuda.set_device, stream.device) if stream else None
    with ThreadPoolExecutor(THREADS, "rollout-upload", start_thread) as threads:
        for piece, tensor in pieces:
            target, copies = tensor, []
            if not tensor.is_cuda:  # quantised weights are widened on the GPU
                target, word = torch.empty(tensor.shape, dtype=tensor.dtype, device=device), _WORDS[tensor.itemsize]
                blocks = zip(_blocks(target.view(word)), _blocks(tensor.view(word)), strict=True)
                copies = [threads.submit(send, *block) for block in blocks]
            pending.append((piece, target, copies))
            ahead += target.nbytes
            while len(pending) > 1 and ahead > AHEAD_BYTES:
                ahead -= pending[0][1].nbytes
                yield oldest()
        while pending:
            yield oldest()


def _blocks(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Runs of rows that fit in a buffer."""
    if tensor.nbytes <= BUFFER_BYTES:
        return [tensor]
    if rows := BUFFER_BYTES // tensor[0].nbytes:
        return list(tensor.split(rows))
    return [block for row in tensor for block in _blocks(row)]
