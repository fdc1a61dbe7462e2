"""The step loop. It owns the scheduler and the model runner, and other threads reach it through ordered commands.

Every rank of a replica runs this loop on the same commands. Before each step, rank 0 says how many of them are due.
"""

import contextlib
import ctypes
import logging
import queue
import threading
import time
from collections.abc import Callable

from ...distributed.tensor_parallel import STEP_TIMEOUT, TPGroup
from ...errors import NotReadyError, RolloutError, WorkerDiedError, fresh_copy
from ...weight_sync.replica_state import ReplicaState
from ...weight_sync.transaction import Change, Sleep, Update
from ..protocol import (
    Abort,
    Add,
    ClearCache,
    Close,
    Command,
    Counts,
    Disconnect,
    Freeze,
    ModelInfo,
    Pause,
    Report,
    Resume,
    Unpark,
)
from .meter import Meter
from .model_runner import DecodeOutput, ModelRunner
from .request_tracker import RequestTracker, TrackedRequest
from .scheduler import Scheduler
from .scoring import PrefillOutput

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 10
"""Rank 0 speaks at least this often, so that the others' wait for it can have a deadline."""
_STEP_GRACE_SECONDS = 1
_OP_SECONDS = {"cuda": 30, "cpu": STEP_TIMEOUT}
"""How long closing waits for a single op. On a GPU, one that takes longer is stuck."""
_ASLEEP = "the engine is asleep; call wake_up"


class EngineCore:
    def __init__(
        self,
        runner: ModelRunner,
        model: ModelInfo,
        state: ReplicaState,
        tp_group: TPGroup,
        deliver: Callable[[list[Report]], None],
    ) -> None:
        self.runner, self.scheduler = runner, Scheduler(runner.limits, runner.decode_sizes)
        self._tracker = RequestTracker(self.scheduler, model)
        self._meter = Meter(self.scheduler, self._tracker, warns=tp_group.rank == 0)
        self._state, self._stream, self._tp_group, self._deliver = state, runner.stream, tp_group, deliver
        self.paused_for: str | None = None
        """The id of the transaction for which the loop stands still."""
        self.frozen_by: set[str] = set()
        """The ids of the clients for which it does."""
        self.unparked_for: str | None = None
        """The id of the last transaction for which the parked pages were given up."""
        self.paused_at, self._last_sleep = 0.0, Sleep("wait", keep_weights=True)
        self._commands: queue.SimpleQueue[list[Command]] = queue.SimpleQueue()
        self._in_flight: list[Callable[[], PrefillOutput | DecodeOutput]] = []
        self._pause: Pause | None = None
        self._busy_since: float | None = None
        self._ended: RolloutError | None = None
        self._thread = threading.Thread(target=self._run, name="rollout-core", daemon=True)
        self._thread.start()

    def post(self, commands: list[Command]) -> None:
        self.check_alive()
        self._commands.put(commands)

    def check_alive(self) -> None:
        if self._ended:
            raise fresh_copy(self._ended)
        if (since := self._busy_since) and time.monotonic() - since > STEP_TIMEOUT:
            raise WorkerDiedError(f"a step on {self._stream.device} has not ended within {STEP_TIMEOUT:g} s")

    def fail(self, error: RolloutError) -> None:
        self._ended = self._ended or error
        self._commands.put([Close()])
        self._deliver([])  # wakes those who wait, so that they learn of the end

    def close(self) -> bool:
        """After `Close`, wait for the loop and drop what it ran on. Says whether it has stopped."""
        if threading.current_thread() is not self._thread:
            self._thread.join(_STEP_GRACE_SECONDS)
            if self._busy_since:  # the process aborts if it exits while the thread is in torch
                _raise_in(self._thread, SystemExit)
            self._thread.join(_OP_SECONDS[self._stream.device.type])
        if self._thread.is_alive():
            return False
        if hasattr(self, "runner"):
            del self.runner
        self._in_flight = []
        return True

    def counts(self, client_id: str) -> dict[int, Counts]:
        return self._tracker.counts(client_id)

    def loads(self) -> dict[str, int]:
        return self._tracker.loads.copy()

    def stats(self) -> dict[str, float]:
        return self._meter.stats() | {"cuda_graphs": len(self.runner.graphs)}

    def _run(self) -> None:
        try:
            with self._stream.active():
                with contextlib.suppress(SystemExit):  # from `close`
                    while self._obey_commands():
                        self._step()
                self._stream.synchronize()
            self.fail(NotReadyError("the engine has been closed"))
        except BaseException as error:
            logger.exception("the engine's loop failed")
            failure = WorkerDiedError(f"the engine on {self._stream.device} failed: {type(error).__name__}: {error}")
            failure.__cause__ = error
            self.fail(failure)
            with contextlib.suppress(RuntimeError):  # the device itself may have failed
                self._stream.synchronize()  # what the step has launched must end before `close` frees its memory

    def _step(self) -> None:
        """Launch the next step before recording the last, so that the device never waits for the host.

        A step with a grammar has the last one recorded sooner: between its forward pass and its sampling.
        """
        self._busy_since = time.monotonic()
        step = None if self._holds_still() else self.scheduler.schedule()
        previous = bool(self._in_flight)
        launched = self.runner.launch(step, self._record_in_flight) if step else []
        self._record_in_flight()
        self._in_flight = launched
        self._meter.tick(time.monotonic() - self._busy_since if step or previous else 0.0)
        self._busy_since = None
        if previous and not self._has_work():
            self._stream.give_way()
        if reports := self._tracker.take_reports():
            self._deliver(reports)
        if self._pause and not self.paused_for and not self._has_work():
            self.paused_at = time.perf_counter()
            self.paused_for = self._pause.txn_id

    def _record_in_flight(self) -> None:
        waits, self._in_flight = self._in_flight, []
        for wait in waits:
            self._tracker.record(wait(), self._state.version)

    def _holds_still(self) -> bool:
        paused = self._pause is not None and self._pause.running != "wait"
        return paused or bool(self.frozen_by) or not self._state.serving

    def _has_work(self) -> bool:
        queued = bool(self.scheduler.running or self.scheduler.waiting)
        return bool(self._in_flight) or (queued and not self._holds_still())

    def _due_commands(self) -> list[Command]:
        batches = []
        if self._tp_group.rank == 0 and not self._has_work():
            with contextlib.suppress(queue.Empty):
                batches.append(self._commands.get(timeout=_IDLE_SECONDS))
        due = self._tp_group.announce(len(batches) + self._commands.qsize())
        batches += [self._commands.get_nowait() for _ in range(due - len(batches))]
        return [command for batch in batches for command in batch]

    def _obey_commands(self) -> bool:
        for command in self._due_commands():
            match command:
                case Add(request):
                    self._admit([self._tracker.add(request)])
                case Abort(request_id):
                    if self.scheduler.limits.needs.state_pages:  # so that its samples end where their states stand
                        self._record_in_flight()
                    self._tracker.end(request_id)
                case Disconnect(client_id):
                    self._tracker.end_all(lambda tracked: tracked.request.id[0] == client_id)
                    self.frozen_by.discard(client_id)
                case Freeze(client_id, frozen):
                    self._record_in_flight()
                    (self.frozen_by.add if frozen else self.frozen_by.discard)(client_id)
                case ClearCache(preempt):
                    self._record_in_flight()
                    self.scheduler.cache_lost() if preempt else self.scheduler.weights_changed()
                    self._trim_host_memory()
                case Unpark(txn_id):
                    for transfer in self.scheduler.cache.stop_parking():
                        self.runner.host_cache.copy(transfer)
                    self.runner.host_cache.unmap()
                    self.unparked_for = txn_id
                case Pause(running):
                    self._pause = command
                    if running == "abort":  # scoring is spared, since half a score is no result
                        # With the last step recorded, the samples end where their recurrent states stand.
                        self._record_in_flight()
                        self._tracker.end_all(lambda tracked: not tracked.request.scoring)
                case Resume(state, change):
                    self._resume(state, change)
                case Close():
                    return False
        return True

    def _resume(self, state: ReplicaState, change: Change | None) -> None:
        before, self._state, self._pause, self.paused_for = self._state, state, None, None
        self.scheduler.cache.host.reopen()
        if isinstance(change, Sleep):  # kept requests stay with the scheduler, until it is awake and has weights
            self._last_sleep = change
            self.scheduler.cache_lost()
            if change.running == "abort":  # only scoring is left
                self._tracker.end_all(lambda tracked: not tracked.held, _ASLEEP)
        elif state.not_ready_reason not in (None, before.not_ready_reason):
            self._tracker.end_all(lambda _: True, _ASLEEP if state.asleep else state.not_ready_reason)
        if isinstance(change, Update):
            self.scheduler.weights_changed(change.keep_cache)
            self._trim_host_memory()
        if before.asleep and not (state.asleep or state.has_weights) and self._tracker.open:
            logger.warning("the requests that were kept through the sleep wait for a weight update")
        self._admit([tracked for tracked in self._tracker.open.values() if tracked.held])
        self._deliver([])  # clients want to hear of the new state at once

    def _trim_host_memory(self) -> None:
        if not self.scheduler.cache.host.is_wanted:
            self.runner.host_cache.unmap()

    def _admit(self, requests: list[TrackedRequest]) -> None:
        """Give new requests to the scheduler, or refuse them. During a pause they are held back."""
        if self._pause and not self._state.asleep:
            return
        refusal = _ASLEEP if self._state.asleep else self._state.not_ready_reason
        for tracked in requests:
            # One that was under way before the sleep, on a replica that has been lost, is treated as it was there.
            earlier = self._state.asleep and tracked.request.moved
            if not refusal or (earlier and self._last_sleep.running != "abort"):
                self._tracker.schedule(tracked)
            else:
                aborted = earlier and not tracked.request.scoring
                self._tracker.end(tracked.request.id, None if aborted else NotReadyError(refusal))


def _raise_in(thread: threading.Thread, kind: type[BaseException]) -> None:
    """As soon as the thread runs Python code again, which is after its present op."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(kind))
