"""Where one rank's weights are, and which of its memory is mapped: awake, asleep, and while an update arrives."""

import torch

from ...device.arena import Arena
from ...device.host_memory import taking_host_memory
from ...device.stream import Stream
from ...weights.store import Weights


class WeightOffloader:
    """Its methods run on the thread that has made `stream` active. Those that change a state need the core paused."""

    def __init__(self, live: Weights, staging: Weights | None, working: list[Arena], stream: Stream) -> None:
        """`working` is all that generating needs beside the weights, and that nothing needs kept."""
        self._live, self._staging, self._stream = live, staging, stream
        self._working = [*working, *([staging.arena] if staging else [])]
        self._host: Arena | None = None
        self._keeps_host = False
        """Pinning takes about a second for every 2 GB, so memory that a sleep has used is kept for the next."""
        self._asleep = False
        self._resident = True
        """Whether the weights are those on the device. If not, its memory for them is mapped only for a purpose."""
        self._saved = False
        """Whether the weights are those on the host."""

    @property
    def stages(self) -> bool:
        return self._staging is not None and not self._asleep

    def open(self, partial: bool) -> Weights:
        """Where an update is to be written."""
        if self._staging and self.stages:
            if partial:
                self._copy(self._staging.arena, self._live.arena)
            return self._staging
        self._live.arena.map()
        if partial and self._host and self._saved:
            self._copy(self._live.arena, self._host)
        return self._live

    def adopt(self) -> None:
        if self._staging and self.stages:
            self._copy(self._live.arena, self._staging.arena)
        self._resident, self._saved = True, False
        self._settle()

    def revert(self, written: bool) -> bool:
        """Undo what can be undone of a transaction. Says whether the weights are torn."""
        self._settle()
        return written and self._resident and not self.stages

    def find_host_memory(self, seconds: float) -> None:
        if self._resident and not self._host:
            with taking_host_memory(size := len(self._live.arena.bytes), seconds):
                self._host = Arena(size, torch.device("cpu"), pinned_for=self._stream.device)
                if self._stream.device.type == "cpu":  # pages that are not pinned count only once they are touched
                    self._host.bytes.zero_()

    def fall_asleep(self, keep_weights: bool) -> None:
        if keep_weights and self._resident and self._host:
            self._copy(self._host, self._live.arena)
            self._keeps_host = self._stream.device.type == "cuda"
        for arena in self._working:  # while that copy runs
            arena.unmap()
        self._saved = keep_weights and (self._resident or self._saved)
        self._asleep, self._resident = True, False
        self._settle()

    def find_device_memory(self) -> None:
        self._live.arena.map()
        if self._host and self._saved:
            self._copy(self._live.arena, self._host)
        for arena in self._working:  # while that copy runs
            arena.map()
        self._stream.synchronize()

    def wake(self) -> None:
        self._asleep, self._resident, self._saved = False, True, False
        self._settle()

    def close(self) -> None:
        for arena in (self._live.arena, *self._working):
            arena.unmap()
        self._host = None

    def _copy(self, target: Arena, source: Arena) -> None:
        target.bytes.copy_(source.bytes, non_blocking=True)

    def _settle(self) -> None:
        """Give back all that the state does not call for."""
        self._stream.synchronize()
        if not (self._saved or self._keeps_host):
            self._host = None
        if self._asleep:
            for arena in self._working + ([] if self._resident else [self._live.arena]):
                arena.unmap()
            if self._stream.device.type == "cuda":
                torch.cuda.empty_cache()
