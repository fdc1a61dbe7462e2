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
from ...distributed.process_group import GroupInitInfo
from ...errors import RolloutError
from ...weight_sync.broadcasts import Broadcasts
from ...weight_sync.control_socket import Address, ControlSocket, SocketClosedError, connect_to
from ...weight_sync.messages import Failure
from ...weight_sync.replica_state import ReplicaState
from ...weight_sync.transaction import Change, ReceiveSpec, Sleep, Update, Wake
from ...weight_sync.transports import Endpoint, Receiver
from ..core.loop import EngineCore
from .broadcast_receiver import BroadcastReceiver
from .offload import WeightOffloader
from .weight_receiver import ReceiveProgress, WeightReceiver

CANCELLED = "it was cancelled, or ran past its timeout"


@dataclass
class _Transaction:
    id: str
    deadline: Deadline
    state: ReplicaState
    """The replica's, when the transaction began."""
    stages: bool
    busy: threading.Lock = field(default_factory=threading.Lock)
    halted: threading.Event = field(default_factory=threading.Event)
    """Ends the steps that have begun. Unless the transaction is over, later ones get a new event."""
    progress: ReceiveProgress | None = None
    committing: bool = False
    """If the commit then fails, other ranks may be left with the old weights."""
    memory_is_short: bool = False
    """Whether the parked pages had to make way for the sleeping weights."""


class RankTransaction:
    """The coordinator, on rank 0, calls these methods on every rank."""

    def __init__(self, core: EngineCore, offloader: WeightOffloader, stream: Stream, ranks: int) -> None:
        """`stream` is not the step loop's, so that a staged update does not queue behind generation."""
        self._core, self._offloader, self._stream, self._ranks = core, offloader, stream, ranks
        self._endpoint, self._receiver = Endpoint.of(stream.device), WeightReceiver(stream)
        self._broadcast_receiver = BroadcastReceiver(stream)
        self._current: _Transaction | None = None

    def begin(self, txn_id: str, seconds: float, state: ReplicaState, stages: bool) -> Receiver:
        self._current = _Transaction(txn_id, Deadline(seconds), state, stages)
        channels = self._receiver.channels + self._broadcast_receiver.channels
        return Receiver(self._endpoint, channels, nccl_busy=self._ranks > 1 and stages)

    def reserve_memory(self, txn_id: str, change: Sleep | Wake) -> None:
        with self._step(txn_id) as (txn, _):
            if isinstance(change, Wake):
                self._offloader.restore()
            elif change.keep_weights and txn.state.has_weights:
                self._offloader.reserve_host_memory(txn.deadline.left)

    def await_unpark(self, txn_id: str) -> None:
        with self._step(txn_id) as (txn, check):
            txn.memory_is_short = True
            txn.deadline.poll(lambda: self._core.unparked_for == txn_id, "a step to end", check)

    def await_pause(self, txn_id: str, change: Change) -> None:
        with self._step(txn_id) as (txn, check):
            what = f"requests to end (running={change.running!r})"
            txn.deadline.poll(lambda: self._core.paused_for == txn_id, what, check)

    def receive(self, txn_id: str, update: Update, spec: ReceiveSpec) -> bool:
        """Says whether it ended because the sender hung up."""
        with self._step(txn_id) as (txn, check):
            assert txn.stages or self._core.paused_for == txn_id
            sender, halted = spec.sender, txn.halted
            connected = connect_to(sender, spec.number, txn.deadline) if isinstance(sender, Address) else sender
            control = ControlSocket(connected, "the trainer", txn.deadline, check)
            with suppress(OSError):  # the trainer is gone
                try:
                    self._receiver.receive(self._progress(txn, update), spec, control, update.partial)
                except IpcDeniedError as error:
                    control.send(Failure(str(error), ipc_denied=True))
                except SocketClosedError:
                    pass
                except Exception as error:
                    control.send(Failure(f"in the worker on {self._stream.device}: {describe(error)}"))
        with closing(control):
            control.await_close()
        return not halted.is_set()

    def join_group(self, txn_id: str, init_info: GroupInitInfo) -> None:
        with self._step(txn_id) as (txn, check):
            self._broadcast_receiver.join(init_info, txn.deadline, check)

    def receive_broadcasts(self, txn_id: str, update: Update | None, broadcasts: Broadcasts, last: bool) -> str | None:
        with self._step(txn_id) as (txn, check):
            assert not update or txn.stages or self._core.paused_for == txn_id
            progress = self._progress(txn, update) if update else None
            fault = self._broadcast_receiver.receive(progress, broadcasts, txn.deadline, check)
            if update and progress and last and not fault:
                progress.conclude(update.partial)
            return fault

    def leave_group(self, group_id: str) -> None:
        self._broadcast_receiver.leave(group_id)

    def halt(self, txn_id: str) -> None:
        """End a step that is under way, and let later ones run."""
        self._core.check_alive()
        if txn := self._find(txn_id):
            with self._halted(txn):
                txn.halted = threading.Event()

    def commit(self, txn_id: str, change: Change) -> float:
        """Returns since when the step loop has stood still."""
        with self._step(txn_id) as (txn, _):
            match change:
                case Update():
                    if not (txn.progress and txn.progress.complete and self._core.paused_for == txn_id):
                        raise StepError("a rank was asked to commit an update that it lacks")
                    txn.committing = True
                    self._offloader.commit(txn.stages, txn.state.asleep)
                case Sleep(keep_weights=keep_weights):
                    self._offloader.offload(keep_weights and txn.state.has_weights, txn.memory_is_short)
                case Wake():
                    self._offloader.commit(staged=False, asleep=False)
            return self._core.paused_at

    def cancel(self, txn_id: str) -> bool:
        """Says whether the weights are torn: partly old and partly new."""
        if not (txn := self._find(txn_id)):
            return False
        with self._halted(txn):
            self._current = None
            self._offloader.release_unused(txn.state.asleep)
            written = bool(txn.progress and txn.progress.touched) and not txn.stages
            return txn.committing or (written and self._offloader.location == "device")

    def close(self) -> None:
        self._receiver.close()
        self._broadcast_receiver.close()

    def _progress(self, txn: _Transaction, update: Update) -> ReceiveProgress:
        if not txn.progress:
            txn.progress = ReceiveProgress(self._offloader.target(update.partial, txn.stages).writer())
        return txn.progress

    def _check(self, halted: threading.Event) -> None:
        self._core.check_alive()
        if halted.is_set():
            raise StepError(CANCELLED)

    def _find(self, txn_id: str) -> _Transaction | None:
        return txn if (txn := self._current) and txn.id == txn_id else None

    @contextmanager
    def _halted(self, txn: _Transaction) -> Iterator[None]:
        """Entered once no step runs and the update's channel is dropped."""
        txn.halted.set()
        if txn.progress:  # the step may be waiting in CUDA, behind a broadcast that cannot end
            self._receiver.abort_channel(txn.progress)
        with txn.busy, self._stream.active():
            if txn.progress:
                self._receiver.drop_channel(txn.progress)
            yield

    @contextmanager
    def _step(self, txn_id: str) -> Iterator[tuple[_Transaction, Callable[[], None]]]:
        if not (txn := self._find(txn_id)):
            raise StepError(CANCELLED)
        try:
            with txn.busy, self._stream.active():
                check = partial(self._check, txn.halted)
                check()
                yield txn, check
        except RolloutError:
            raise
        except Exception as error:
            raise StepError(f"in the worker on {self._stream.device}: {describe(error)}") from error
