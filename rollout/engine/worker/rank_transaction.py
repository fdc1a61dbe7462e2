"""One rank's part in a transaction. Its steps run one at a time, and can be halted from outside."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from ...common.deadline import Deadline
from ...common.failures import StepError, describe
from ...device.ipc import IpcDeniedError
from ...device.stream import Stream
from ...errors import RolloutError
from ...weight_sync.control_socket import Address, ControlSocket, SocketClosedError, connect_to
from ...weight_sync.transfer import ReceiveSpec
from ...weight_sync.transports import Endpoint, Receiver
from ..core.loop import EngineCore
from .offload import WeightOffloader
from .weight_receiver import ReceiveProgress, WeightReceiver

CANCELLED = "it was cancelled, or ran past its timeout"


@dataclass
class _Part:
    txn_id: str
    deadline: Deadline
    busy: threading.Lock = field(default_factory=threading.Lock)
    halted: threading.Event = field(default_factory=threading.Event)
    """Ends the steps that have begun. Unless the transaction is over, later ones get a new event."""
    arrival: ReceiveProgress | None = None
    committing: bool = False
    """If the commit then fails, other ranks may be left with the old weights."""


class RankTransaction:
    """`Coordinator`, on rank 0, calls these methods on every rank."""

    def __init__(self, core: EngineCore, offloader: WeightOffloader, stream: Stream, ranks: int) -> None:
        """`stream` is not the core's, so that a staged update does not queue behind generation."""
        self._core, self._offloader, self._stream, self._ranks = core, offloader, stream, ranks
        self._endpoint, self._weight_receiver = Endpoint.of(stream.device), WeightReceiver(stream)
        self._current: _Part | None = None

    def enter(self, txn_id: str, seconds: float) -> Receiver:
        self._current = _Part(txn_id, Deadline(seconds))
        return Receiver(
            self._endpoint, self._weight_receiver.channels, nccl_busy=self._ranks > 1 and self._offloader.stages
        )

    def await_pause(self, txn_id: str, running: str) -> None:
        with self._step(txn_id) as (part, check):
            self._await_pause(part, running, check)

    def receive(self, txn_id: str, spec: ReceiveSpec) -> bool:
        """Says whether it ended because the sender hung up."""
        with self._step(txn_id) as (part, check):
            listener, halted = spec.listener, part.halted
            connected = connect_to(listener, spec.number, part.deadline) if isinstance(listener, Address) else listener
            control = ControlSocket(connected, "the trainer", part.deadline, check)
            with suppress(OSError):  # the trainer is gone
                try:
                    self._receive(part, spec, control, check)
                except IpcDeniedError as error:
                    control.send(denied=str(error))
                except SocketClosedError:
                    pass
                except Exception as error:
                    control.send(error=f"in the worker on {self._stream.device}: {describe(error)}")
        with closing(control), suppress(SocketClosedError):
            while True:
                control.receive()
        return not halted.is_set()

    def adopt(self, txn_id: str) -> float:
        """Make the update's weights the live ones. Returns since when the core has stood still."""
        with self._step(txn_id) as (part, _):
            if not (part.arrival and part.arrival.complete and self._core.paused_for == txn_id):
                raise StepError("a rank was asked to commit an update that it lacks")
            part.committing = True
            self._offloader.adopt()
            return self._core.paused_at

    def find_host_memory(self, txn_id: str) -> None:
        with self._step(txn_id) as (part, _):
            self._offloader.find_host_memory(part.deadline.left)

    def fall_asleep(self, txn_id: str, keep_weights: bool) -> None:
        with self._step(txn_id):
            self._offloader.fall_asleep(keep_weights)

    def find_device_memory(self, txn_id: str) -> None:
        with self._step(txn_id):
            self._offloader.find_device_memory()

    def wake(self, txn_id: str) -> None:
        with self._step(txn_id):
            self._offloader.wake()

    def halt(self, txn_id: str) -> None:
        """End a step that is under way, and let later ones run."""
        if part := self._part(txn_id):
            with self._halted(part):
                part.halted = threading.Event()

    def abandon(self, txn_id: str) -> bool:
        """End the transaction without a commit. Says whether the weights are torn."""
        if not (part := self._part(txn_id)):
            return False
        with self._halted(part):
            self._current = None
            return self._offloader.revert(written=bool(part.arrival and part.arrival.touched)) or part.committing

    def close(self) -> None:
        self._weight_receiver.close()

    def _receive(self, part: _Part, spec: ReceiveSpec, control: ControlSocket, check: Callable[[], None]) -> None:
        def watch() -> None:
            check()
            control.pending()

        if not self._offloader.stages:
            self._await_pause(part, spec.running, watch)
        part.arrival = part.arrival or ReceiveProgress(self._offloader.open(spec.partial).writer())
        self._weight_receiver.take(part.arrival, spec, control, part.deadline, watch)

    def _await_pause(self, part: _Part, running: str, watch: Callable[[], None]) -> None:
        part.deadline.poll(lambda: self._core.paused_for == part.txn_id, f"requests to end ({running=})", watch)

    def _check(self, halted: threading.Event) -> None:
        self._core.check_alive()
        if halted.is_set():
            raise StepError(CANCELLED)

    def _part(self, txn_id: str) -> _Part | None:
        return part if (part := self._current) and part.txn_id == txn_id else None

    @contextmanager
    def _halted(self, part: _Part) -> Iterator[None]:
        """Entered once no step runs and the update's channel is dropped."""
        part.halted.set()
        if part.arrival:  # the step may be waiting in CUDA, behind a broadcast that cannot end
            self._weight_receiver.abort_channel(part.arrival)
        with part.busy, self._stream.active():
            if part.arrival:
                self._weight_receiver.drop_channel(part.arrival)
            yield

    @contextmanager
    def _step(self, txn_id: str) -> Iterator[tuple[_Part, Callable[[], None]]]:
        if not (part := self._part(txn_id)):
            raise StepError(CANCELLED)
        try:
            with part.busy, self._stream.active():
                check = partial(self._check, part.halted)
                check()
                yield part, check
        except RolloutError:
            raise
        except Exception as error:
            raise StepError(f"in the worker on {self._stream.device}: {describe(error)}") from error
