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
from ...weight_sync.control_socket import Address, Line, LineClosedError, dial
from ...weight_sync.transfer import Summons
from ...weight_sync.transports import Endpoint, Receiver
from ..core.loop import Core
from .offload import Residence
from .weight_receiver import Arrival, Intake

CANCELLED = "it was cancelled, or ran past its timeout"


@dataclass
class _Part:
    ticket: str
    deadline: Deadline
    busy: threading.Lock = field(default_factory=threading.Lock)
    halted: threading.Event = field(default_factory=threading.Event)
    """Ends the steps that have begun. Unless the transaction is over, later ones get a new event."""
    arrival: Arrival | None = None
    committing: bool = False
    """If the commit then fails, other ranks may be left with the old weights."""


class Participant:
    """`Transactions`, on rank 0, calls these methods on every rank."""

    def __init__(self, core: Core, residence: Residence, stream: Stream, ranks: int) -> None:
        """`stream` is not the core's, so that a staged update does not queue behind generation."""
        self._core, self._residence, self._stream, self._ranks = core, residence, stream, ranks
        self._endpoint, self._intake = Endpoint.of(stream.device), Intake(stream)
        self._current: _Part | None = None

    def enter(self, ticket: str, seconds: float) -> Receiver:
        self._current = _Part(ticket, Deadline(seconds))
        return Receiver(self._endpoint, self._intake.channels, nccl_busy=self._ranks > 1 and self._residence.stages)

    def await_pause(self, ticket: str, running: str) -> None:
        with self._step(ticket) as (part, check):
            self._await_pause(part, running, check)

    def receive(self, ticket: str, summons: Summons) -> bool:
        """Says whether it ended because the sender hung up."""
        with self._step(ticket) as (part, check):
            door, halted = summons.door, part.halted
            connected = dial(door, summons.number, part.deadline) if isinstance(door, Address) else door
            line = Line(connected, "the trainer", part.deadline, check)
            with suppress(OSError):  # the trainer is gone
                try:
                    self._receive(part, summons, line, check)
                except IpcDeniedError as error:
                    line.send(denied=str(error))
                except LineClosedError:
                    pass
                except Exception as error:
                    line.send(error=f"in the worker on {self._stream.device}: {describe(error)}")
        with closing(line), suppress(LineClosedError):
            while True:
                line.receive()
        return not halted.is_set()

    def adopt(self, ticket: str) -> float:
        """Make the update's weights the live ones. Returns since when the core has stood still."""
        with self._step(ticket) as (part, _):
            if not (part.arrival and part.arrival.complete and self._core.paused_for == ticket):
                raise StepError("a rank was asked to commit an update that it lacks")
            part.committing = True
            self._residence.adopt()
            return self._core.paused_at

    def find_host_memory(self, ticket: str) -> None:
        with self._step(ticket) as (part, _):
            self._residence.find_host_memory(part.deadline.left)

    def fall_asleep(self, ticket: str, keep_weights: bool) -> None:
        with self._step(ticket):
            self._residence.fall_asleep(keep_weights)

    def find_device_memory(self, ticket: str) -> None:
        with self._step(ticket):
            self._residence.find_device_memory()

    def wake(self, ticket: str) -> None:
        with self._step(ticket):
            self._residence.wake()

    def halt(self, ticket: str) -> None:
        """End a step that is under way, and let later ones run."""
        if part := self._part(ticket):
            with self._halted(part):
                part.halted = threading.Event()

    def abandon(self, ticket: str) -> bool:
        """End the transaction without a commit. Says whether the weights are torn."""
        if not (part := self._part(ticket)):
            return False
        with self._halted(part):
            self._current = None
            return self._residence.revert(written=bool(part.arrival and part.arrival.touched)) or part.committing

    def close(self) -> None:
        self._intake.close()

    def _receive(self, part: _Part, summons: Summons, line: Line, check: Callable[[], None]) -> None:
        def watch() -> None:
            check()
            line.pending()

        if not self._residence.stages:
            self._await_pause(part, summons.running, watch)
        part.arrival = part.arrival or Arrival(self._residence.open(summons.partial).mapper())
        self._intake.take(part.arrival, summons, line, part.deadline, watch)

    def _await_pause(self, part: _Part, running: str, watch: Callable[[], None]) -> None:
        part.deadline.poll(lambda: self._core.paused_for == part.ticket, f"requests to end ({running=})", watch)

    def _check(self, halted: threading.Event) -> None:
        self._core.check_alive()
        if halted.is_set():
            raise StepError(CANCELLED)

    def _part(self, ticket: str) -> _Part | None:
        return part if (part := self._current) and part.ticket == ticket else None

    @contextmanager
    def _halted(self, part: _Part) -> Iterator[None]:
        """Entered once no step runs and the update's channel is dropped."""
        part.halted.set()
        if part.arrival:  # the step may be waiting in CUDA, behind a broadcast that cannot end
            self._intake.abort_channel(part.arrival)
        with part.busy, self._stream.active():
            if part.arrival:
                self._intake.drop_channel(part.arrival)
            yield

    @contextmanager
    def _step(self, ticket: str) -> Iterator[tuple[_Part, Callable[[], None]]]:
        if not (part := self._part(ticket)):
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
