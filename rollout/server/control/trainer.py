"""One trainer's connection, from `/init_weight_transfer_engine` until it dies, fails or is replaced."""

import logging
import socket
import threading
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from ...common.deadline import Deadline, in_thread
from ...common.failures import BadWeightError, describe
from ...distributed.lifeline import await_death
from ...distributed.network import ONE_NODE
from ...distributed.process_group import GroupInitInfo
from ...engine.client.session import ClientSession
from ...errors import InvalidRequestError
from ...weight_sync.broadcast_update import BroadcastGroup, BroadcastUpdate
from ...weight_sync.broadcasts import Broadcasts, PackedLayout, TensorSpec
from ..errors import ApiError
from .options import ControlOptions
from .releases import packed_layout
from .rendezvous import fetch_unique_id, reach_store
from .schemas import InitInfo, UpdateInfo

logger = logging.getLogger(__name__)

_DISCARD_SECONDS = 10
"""By its next call a trainer has sent what was refused, or never will. This is for what is still on its way."""


class TrainerConnection:
    """Its methods block, and run one at a time. `close` ends the one that is running.

    No error is a 5xx, because TRL's client would repeat the request without repeating its broadcasts.
    """

    def __init__(self, session: ClientSession, info: InitInfo, options: ControlOptions) -> None:
        self._session, self._info, self._options = session, info, options
        self._layout = packed_layout(options.trainer_vllm_version, at_init=True) if info.packed else None
        self._workers = _count_workers(session, info)
        self._lock, self._ended = threading.Lock(), ""
        self._lifeline: socket.socket | None = None
        self._group: BroadcastGroup | None = None
        self._update: BroadcastUpdate | None = None
        self._failure = ""
        """Why the last update has failed, if it has."""
        self._discarding: Future | None = None
        self._announced: dict[int, list[TensorSpec]] = {}
        """What each of the trainer's ranks has sent last."""

    @property
    def is_updating(self) -> bool:
        return bool((update := self._update) and update.deadline.left)

    def meet(self) -> None:
        """Find the trainer. The engine is not yet involved."""
        info, self._join_deadline = self._info, self._new_deadline()
        host, port, unique_id = info.master_address or ONE_NODE, info.master_port or 0, info.unique_id
        with self._step("connecting"):
            if not unique_id:
                self._lifeline = reach_store(host, port, self._join_deadline, self._check)
                in_thread(self._close_on_death, self._lifeline)
                unique_id = fetch_unique_id(host, port, self._workers, self._join_deadline, self._check)
            first = GroupInitInfo(unique_id.hex(), info.backend, host, port, info.rank_offset, info.world_size)
            self._group = BroadcastGroup(first, self._workers, self._check)

    def join(self) -> None:
        with self._step("connecting"):
            assert self._group
            self._group.join(self._session.replicas.clients, self._join_deadline)

    def start_update(self) -> None:
        """One that is still open is given up."""
        with self._step("weight update"):
            assert self._group
            self._end_update()
            self._await_discarding()
            self._update = update = BroadcastUpdate(self._group, self._session.model.manifest, self._new_deadline())
            self._session.replicas.flush(update.deadline)
            update.begin(self._session.replicas.clients)

    def receive(self, info: UpdateInfo) -> None:
        if info.src >= self._info.rank_offset:
            raise InvalidRequestError(f"src must be one of the trainer's ranks, below {self._info.rank_offset}")
        with self._step("weight update"):
            self._await_discarding()
            broadcasts = self._broadcasts(info)
            try:
                if info.packed:
                    packed_layout(self._options.trainer_vllm_version, at_init=False)
                (update := self._open_update()).admit(broadcasts)
            except (ApiError, BadWeightError, InvalidRequestError):
                self._discarding = in_thread(self._discard, self._group, broadcasts)  # once the update has ended
                raise
            update.receive(broadcasts)

    def finish_update(self, version: int | None) -> int:
        with self._step("weight update"):
            version, states = self._open_update().commit(version)
            self._session.replicas.committed(states)
            self._end_update()
            return version

    def close(self, reason: str) -> None:
        self._ended = self._ended or reason
        with self._lock:
            self._leave()

    def _broadcasts(self, info: UpdateInfo) -> Broadcasts:
        """With no names, vLLM's trainer means the same as last time."""
        tensors = self._announced[info.src] = info.tensors or self._announced.get(info.src, [])
        layout: PackedLayout | None = "concatenated" if info.packed else self._layout  # the only one before 0.28
        packing = info if info.packed else self._info
        return Broadcasts(tensors, layout or "separate", packing.packed_buffer_size_bytes, info.src)

    def _open_update(self) -> BroadcastUpdate:
        if self._update and not self.is_updating:
            self._end_update(f"it took longer than control_timeout={self._options.control_timeout:g} s")
        if not self._update:
            cause = f"the weight update has failed: {self._failure}" if self._failure else "no weight update is open"
            raise ApiError(409, f"{cause}; begin one with /start_weight_update")
        return self._update

    def _end_update(self, failure: str = "") -> None:
        update, self._update, self._failure = self._update, None, failure
        if update:
            update.cancel()

    def _discard(self, group: BroadcastGroup, broadcasts: Broadcasts) -> None:
        try:
            group.discard(broadcasts, self._session.replicas.clients, self._new_deadline())
        except Exception as error:
            self.close(describe(error))

    def _await_discarding(self) -> None:
        if self._discarding and futures.wait([self._discarding], _DISCARD_SECONDS).not_done:
            raise ConnectionError("the trainer has not broadcast the tensors that it announced in a refused request")

    def _close_on_death(self, lifeline: socket.socket) -> None:
        await_death(lifeline)
        self.close("the trainer has died, or has closed its store")

    def _leave(self) -> None:
        self._end_update()
        if group := self._group:
            logger.info("leaving the trainer's group: %r", self._ended)
            self._group = None
            group.leave()
        if self._lifeline:
            with suppress(OSError):  # the thread that watches it closes it
                self._lifeline.shutdown(socket.SHUT_RDWR)

    def _check(self) -> None:
        if self._ended:
            raise ConnectionError(self._ended)

    def _new_deadline(self) -> Deadline:
        return Deadline(self._options.control_timeout)

    @contextmanager
    def _step(self, what: str) -> Iterator[None]:
        """Bad weights end the update. After any other failure, nobody knows how far a collective has come."""
        with self._lock:
            try:
                self._check()
                yield
            except ApiError:
                raise
            except (BadWeightError, InvalidRequestError) as error:
                self._end_update(str(error))
                raise ApiError(400, f"{what} failed: {error}") from error
            except Exception as error:
                self._ended = self._ended or describe(error)
                self._leave()
                message = f"{what} failed: {self._ended}; connect again with /init_weight_transfer_engine"
                raise ApiError(409, message) from error


def _count_workers(session: ClientSession, info: InitInfo) -> int:
    """Also checks that they can take the ranks that the trainer has for them."""
    workers = session.workers()
    if info.backend == "nccl" and any(worker.device == "cpu" for worker in workers):
        raise InvalidRequestError("NCCL needs GPUs, and this engine is on the CPU")
    if info.rank_offset + len(workers) > info.world_size:
        raise InvalidRequestError(
            f"world_size={info.world_size} has no room for {len(workers)} workers from rank_offset={info.rank_offset} "
            "on; /get_world_size gives their number"
        )
    return len(workers)
