"""The device's queue of work, and transfers that do not wait for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from .openmp import dismiss_helpers


class Stream:
    """A CUDA stream of the engine's own; on the CPU, work simply runs as it is issued."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._second = torch.cuda.Stream(device) if self._stream else None
        if self._stream:  # a loader may hand over tensors that the caller is still computing
            self._stream.wait_stream(torch.cuda.current_stream(device))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Issue work here, whatever modes the calling thread is in."""
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            if self._stream:
                with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                    yield
            else:
                yield

    def synchronize(self) -> None:
        for stream in filter(None, (self._stream, self._second)):
            stream.synchronize()

    def beside(self, work: Callable[[], None]) -> Callable[[], None]:
        """Let `work` run beside what is issued later. The result holds up later work until it is done.

        The caller must keep the tensors that `work` uses until it has called the result.
        """
        if not (self._stream and self._second):
            work()
            return lambda: None
        self._second.wait_stream(self._stream)
        with torch.cuda.stream(self._second):
            work()
        return partial(self._stream.wait_event, self._second.record_event())

    def give_way(self) -> None:
        """The calling thread has no more work for now. On the CPU, it leaves the cores to the thread that has."""
        if not self._stream:
            dismiss_helpers()

    def upload(self, values: Any, dtype: Any = np.int32) -> torch.Tensor:
        return self._staged(np.asarray(values, dtype=dtype)).to(self.device, non_blocking=True)

    def upload_into(self, target: torch.Tensor, values: np.ndarray) -> None:
        target[: len(values)].copy_(self._staged(values), non_blocking=True)

    def host_buffer(self, *shape: int) -> torch.Tensor:
        """Unset int32 memory to fill in place, which `to(device, non_blocking=True)` uploads with no further copy."""
        return torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=self._stream is not None)

    def _staged(self, values: np.ndarray) -> torch.Tensor:
        host = torch.from_numpy(values)
        return host.pin_memory() if self._stream else host

    def download(self, *tensors: torch.Tensor) -> Callable[[], list[np.ndarray]]:
        """Copy the tensors as they will be when the work issued so far is done. The result waits for that."""
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        done = self._stream.record_event() if self._stream else None

        def wait() -> list[np.ndarray]:
            if done:
                done.synchronize()
            return [copy.numpy() for copy in copies]

        return wait
