"""The trainer's side of a weight update: check the source, lock, stream, commit. Its ranks take each step together."""

import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial as bind
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import distributed as dist

from ..common.deadline import Deadline
from ..common.failures import BadWeightError, failing_as
from ..distributed.rank_sync import RankSync, host_for, whereabouts
from ..errors import WeightSyncError
from ..weights.arithmetic import Arithmetic
from ..weights.coverage import require_covered
from ..weights.manifest import Manifest
from ..weights.regions import WeightSlice
from ..weights.settings import Settings
from .buckets import Packer
from .control_socket import Address, ControlListener
from .modules import implied_group
from .replica_state import ReplicaState
from .shard_merge import ShardMerger, ShardSender
from .sources import Source, as_source
from .transaction import Target, Transaction, Update
from .transfer import Transfer
from .transports import TransportCache

_failing = bind(failing_as, WeightSyncError, "weight update")


@dataclass(frozen=True)
class UpdateReport:
    """What an update did. `stall_seconds` is how long generation stood still for it."""

    version: int
    num_bytes: int
    seconds: float
    stall_seconds: float
    transport: str
    """`"nccl"`, `"ipc"`, `"gloo"` or `"direct"`; several are joined by `+`."""


class UpdateArgs(NamedTuple):
    """The arguments of `update_weights`, once checked."""

    version: int | None
    running: str
    partial: bool
    keep_cache: bool
    allow_inexact: bool
    deadline: Deadline


class EngineTraits(NamedTuple):
    """What a source must fit."""

    manifest: Manifest
    settings: Settings
    arithmetic: Arithmetic | None
    on_gpu: bool


class _Offer(NamedTuple):
    """What a rank tells the others of itself and its source."""

    pool_id: str
    module_names: int | None
    complete: bool
    pieces: list[Any] | None
    whereabouts: tuple[str, str] | None


FindTargets = Callable[[], tuple[Sequence[Target], str | None]]
"""Gives the replicas, and the address at which they reach this process, if need be."""


class Sender:
    """Sends updates to the replicas that are alive, and keeps its channels from one update to the next."""

    def __init__(self, engine: EngineTraits, pool_id: str, local_device: torch.device | None) -> None:
        """`local_device` is that of a replica which lives in this process."""
        self.engine, self.pool_id, self.local_device = engine, pool_id, local_device
        self.cache, self.busy = TransportCache(), threading.Lock()

    @_failing()
    def update(
        self, weights: Any, args: UpdateArgs, group: Any, find_targets: FindTargets
    ) -> tuple[UpdateReport, dict[str, ReplicaState]]:
        """Returns the report, and the new states by the replicas' ids."""
        group = group or (implied_group(weights) if isinstance(weights, torch.nn.Module) else None)
        call = "update_weights(version={}, running={!r}, partial={}, keep_cache={})".format(*args)
        rank_sync, update = RankSync(group, call, args.deadline), _Update(self, args, group)

        def on_all_ranks(step: Callable[..., Any], *step_args: Any) -> list[Any]:
            return rank_sync.hold(_failing()(bind(step, *step_args)), update.give_up)

        try:
            offers = [_Offer(*offer) for offer in on_all_ranks(update.check, weights)]
            if any(listeners := on_all_ranks(update.begin, offers, find_targets)):
                on_all_ranks(update.connect_to_leaders, listeners)
            on_all_ranks(update.stream)
            report, states = on_all_ranks(update.commit)[update.leader]
        except BaseException as error:
            _clear_frames(error)
            raise
        finally:
            update.close()
        return UpdateReport(*report), states

    def close(self) -> None:
        self.cache.close()


class _Update:
    """One rank's part. Of the ranks that hold handles on the same workers, the lowest leads: it alone talks to them."""

    # Known from `begin` on, the last four on a leader only.
    leader: int
    _contributors: dict[int, list[int]]
    _promised: dict[int, list[WeightSlice]]
    _listener: ControlListener
    _update: Update
    _packer: Packer

    def __init__(self, sender: Sender, args: UpdateArgs, group: dist.ProcessGroup | None) -> None:
        self._sender, self._manifest, self._args, self._deadline = sender, sender.engine.manifest, args, args.deadline
        self._group = group if group and group.size() > 1 else None
        self._rank, self._start = group.rank() if group else 0, time.perf_counter()
        self._transaction = Transaction(args.deadline)
        self._transfer = Transfer(self._transaction, sender.cache)
        self._source = Source((), self._manifest)
        self._shard_senders: list[ShardSender] = []
        self._held, self._streaming, self._committed = ExitStack(), False, False

    def check(self, weights: Any) -> _Offer:
        engine, partial = self._sender.engine, self._args.partial
        self._source = source = as_source(weights, self._manifest, engine.settings, partial, alone=not self._group)
        if source.aligned and engine.on_gpu:
            alignment, stored = source.aligned
            if self._args.allow_inexact:
                alignment.waive()
            else:
                alignment.check_update(weights, stored, engine.arithmetic)
        where = whereabouts(self._group) if self._group else None
        return _Offer(self._sender.pool_id, source.module_names, source.complete, source.pieces, where)

    def begin(self, offers: list[_Offer], find_targets: FindTargets) -> Address | None:
        """Returns where the other ranks bring their slices, if this one leads and needs any."""
        if len({offer.module_names for offer in offers} - {None}) > 1:
            raise BadWeightError("the ranks' modules hold different weights; to join them, pass named_parameters()")
        pools = [offer.pool_id for offer in offers]
        self.leader = pools.index(self._sender.pool_id)
        self._contributors = {leader: _choose_contributors(offers, leader) for leader in map(pools.index, set(pools))}
        if self._rank != self.leader:
            return None
        contributors = self._contributors[self._rank]
        self._promised = {rank: list(map(WeightSlice.from_json, offers[rank].pieces or ())) for rank in contributors}
        if not self._args.partial and all(offers[rank].pieces is not None for rank in contributors):
            require_covered(self._manifest, chain(*self._promised.values()))
        self._open_transfer(find_targets)
        if not (others := [offers[rank].whereabouts for rank in contributors if rank != self._rank]):
            return None
        self._listener = self._held.enter_context(closing(ControlListener(host_for(others))))
        return self._listener.address

    def connect_to_leaders(self, listeners: list[Any]) -> None:
        for leader, contributors in self._contributors.items():
            if self._rank in contributors and self._rank != leader:
                sender = ShardSender(Address(*listeners[leader]), self._rank, self._manifest, self._deadline)
                self._shard_senders.append(self._held.enter_context(closing(sender)))

    def stream(self) -> None:
        self._streaming = True
        self._send_source()
        self._drain()

    def commit(self) -> tuple[Any, ...] | None:
        if self._rank != self.leader:
            return None
        if self._update.running == "wait":  # it may take long, and no replica must commit until all can
            self._transaction.prepare(self._update, lambda grant: grant.stages)
        states, stall = self._transaction.commit(self._update)
        self._committed = True
        self.close()
        seconds, transport = time.perf_counter() - self._start, "+".join(sorted(set(self._transfer.transports)))
        return (self._update.version, self._packer.sent_bytes, seconds, stall, transport), states

    def give_up(self) -> None:
        self._held.close()  # first, since the engine must not wait for the trainer's gathers
        with suppress(Exception):  # the first error stands
            self._drain()

    def close(self) -> None:
        with closing(self._source):
            self._held.close()

    def _drain(self) -> None:
        if self._streaming and self._group and self._source.must_drain:
            self._source.drain()

    def _open_transfer(self, find_targets: FindTargets) -> None:
        if not self._sender.busy.acquire(timeout=self._deadline.left):
            raise TimeoutError("timed out waiting for this handle's previous update")
        self._held.callback(self._sender.busy.release)
        self._held.callback(self._transfer.close)
        self._held.callback(self._cancel_unless_committed)
        targets, host = find_targets()
        self._transaction.lock(targets)
        states = {target: grant.state for target, grant in self._transaction.grants.items()}
        newest = self._transaction.newest_state
        version, running, partial, keep_cache, *_ = self._args
        if partial:
            unfit = [target for target, state in states.items() if not state.heard_of(newest.latest_epoch).has_weights]
            if len(unfit) == len(states):
                raise BadWeightError("the engine has no whole set of weights to change in part")
            self._transaction.dismiss(unfit)
        version = newest.version + 1 if version is None else version
        self._update = Update(running, partial, version, newest.latest_epoch + 1, keep_cache)
        self._transfer.begin(self._update, self._manifest, host, self._sender.local_device or self._packing_device())

    def _cancel_unless_committed(self) -> None:
        if not self._committed:
            self._transaction.cancel()
            self._sender.cache.close()

    def _packing_device(self) -> torch.device:
        """The trainer's GPU, if it has one and any worker does."""
        on_gpus = any(receiver.endpoint.gpu for receiver in self._transaction.receivers)
        if not (on_gpus and torch.cuda.is_initialized()):
            return torch.device("cpu")
        device = self._source.device
        return device if device and device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())

    def _send_source(self) -> None:
        rank, source, leads = self._rank, self._source, self._rank == self.leader
        coverage = source.coverage
        with ExitStack() as stack:
            sinks: list[Callable[..., None]] = [stack.enter_context(sender).add for sender in self._shard_senders]
            if leads:
                others, buffers = [other for other in self._contributors[rank] if other != rank], self._transfer.buffers
                self._packer = Packer(buffers, self._manifest, self._transfer.send, source.known_finite and not others)
                if others:
                    merger = ShardMerger(self._packer, buffers.device, self._manifest, self._promised)
                    coverage = merger.coverage
                    stack.enter_context(merger.serving(self._listener, others, self._deadline))
                if rank in self._contributors[rank]:
                    sinks.append(bind(merger.add, rank) if others else self._packer.add)
            for part in source.parts() if sinks else ():
                for sink in sinks:
                    sink(*part)
        if leads:
            if not self._args.partial:
                coverage.require_all()  # before the last bucket, which may be the first
            self._packer.flush()
            if not self._packer.sent_bytes:
                raise BadWeightError("the source gave no weights; a generator can be read only once")
            self._transfer.finish()


def _clear_frames(error: BaseException | None) -> None:
    """They may hold views of shared GPU memory that is freed by now, which a debugger or a reporter would read."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _choose_contributors(offers: list[_Offer], leader: int) -> list[int]:
    """The ranks whose slices a leader sends. A module is the same on all that hold it."""
    if offers[leader].module_names is not None:
        return [leader]
    last = next((rank for rank, offer in enumerate(offers) if offer.complete), len(offers) - 1)
    return [rank for rank in range(last + 1) if offers[rank].pieces != []]
