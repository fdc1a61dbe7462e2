"""The trainer's side of a weight update: check, claim, pause, stream, commit."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import distributed as dist

from ..errors import RolloutError, WeightSyncError
from .buckets import BUCKET_BYTES, pack
from .deadline import Deadline
from .manifest import BadWeightError, Manifest
from .ranks import together
from .sources import Source, as_source, implied_group
from .transfer import Channels, Claim, Target, Transfer


@dataclass(frozen=True)
class UpdateReport:
    """What an update did. `stall_seconds` is how long generation stood still for it."""

    version: int
    num_bytes: int
    seconds: float
    stall_seconds: float
    transport: str
    """`"nccl"`, `"gloo"` or `"direct"`; several are joined by `+`."""


@contextmanager
def _as_sync_error() -> Iterator[None]:
    try:
        yield
    except RolloutError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, BadWeightError | TimeoutError) else f"{type(error).__name__}: {error}"
        raise WeightSyncError(f"weight update failed: {cause}") from error


class Sender:
    """Sends updates to the replicas that are alive, and keeps its channels from one update to the next."""

    def __init__(self, manifest: Manifest, pool_id: str, local_device: torch.device | None) -> None:
        """`local_device` is that of a replica which lives in this process."""
        self._manifest, self._pool_id, self._local_device = manifest, pool_id, local_device
        self._channels = Channels()
        self._turn = threading.Lock()

    @_as_sync_error()
    def update(
        self,
        weights: Any,
        version: int | None,
        running: str,
        partial: bool,
        group: Any,
        deadline: Deadline,
        prepare: Callable[[], tuple[list[Target], str | None]],
    ) -> tuple[UpdateReport, int, list[int]]:
        """Returns the report, the commit's epoch, and the replicas that took part.

        `prepare` gives the replicas to try, and the address at which they reach this process, if need be.
        """
        start = time.perf_counter()
        group = group or implied_group(weights)
        source = Source(())
        transfer = Transfer(self._channels, running, deadline)
        device = torch.device("cpu")

        @_as_sync_error()
        def check() -> str:
            nonlocal source
            source = as_source(weights)
            if partial and group and group.size() > 1 and not isinstance(weights, torch.nn.Module):
                raise BadWeightError("with a group, only the lowest rank sends; make a partial update from one rank")
            source.check(self._manifest, partial)
            return self._pool_id

        # Of the ranks that hold handles on the same workers, the lowest sends.
        leader = together(group, check, deadline).index(self._pool_id)
        leads = leader == (group.rank() if isinstance(group, dist.ProcessGroup) else 0)

        @_as_sync_error()
        def begin() -> None:
            nonlocal device
            if leads:
                targets, host = prepare()
                transfer.claim(targets, partial)
                device = self._local_device or _packing_device(weights, transfer.claims)
                transfer.begin(host, device)

        @_as_sync_error()
        def send() -> tuple[Any, ...] | None:
            with closing(source.stream(BUCKET_BYTES["cpu"])) as items:
                try:
                    if not leads:
                        return None
                    sent = transfer.send(pack(items, self._manifest, partial, device))
                finally:
                    if source.collective:
                        deque(items, maxlen=0)
            label, epoch, stalls = transfer.commit(version)
            transport = "+".join(channel.invitation.transport for channel in self._channels.open) or "direct"
            report = UpdateReport(label, sent, time.perf_counter() - start, max(stalls.values()), transport)
            return astuple(report), epoch, [target.index for target in stalls]

        if not self._turn.acquire(timeout=deadline.left):
            raise TimeoutError("timed out waiting for this handle's previous update")
        try:
            together(group, begin, deadline)
            report, epoch, indices = together(group, send, deadline)[leader]
            return UpdateReport(*report), epoch, indices
        except BaseException:
            if leads:
                transfer.cancel()
            raise
        finally:
            self._turn.release()

    def close(self) -> None:
        self._channels.close()


def _packing_device(weights: Any, claims: dict[Target, Claim]) -> torch.device:
    """Where buckets are packed: on the trainer's GPU if it has one and any worker does."""
    if not (torch.cuda.is_initialized() and any(claim.receivers[0].endpoint.gpu for claim in claims.values())):
        return torch.device("cpu")
    first = next(weights.parameters(), None) if isinstance(weights, torch.nn.Module) else None
    return first.device if first is not None and first.is_cuda else torch.device("cuda", torch.cuda.current_device())
