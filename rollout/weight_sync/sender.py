"""The trainer's side of a weight update: check, claim, stream, commit. Its ranks take each step together."""

import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import astuple, dataclass
from functools import partial as bind
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import distributed as dist

from ..common.deadline import Deadline
from ..common.failures import BadWeightError, failing_as
from ..distributed.rank_sync import RankSync, host_for, whereabouts
from ..errors import WeightSyncError
from ..weights.coverage import require_covered
from ..weights.manifest import Manifest
from ..weights.regions import WeightSlice
from ..weights.settings import Settings
from .buckets import Packer
from .control_socket import Address, ControlListener
from .modules import implied_group
from .shard_merge import ShardMerger, ShardSender
from .sources import Source, as_source
from .transaction import Target, Transaction
from .transfer import Transfer
from .transport_cache import TransportCache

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
    deadline: Deadline


class _Offer(NamedTuple):
    """What a rank tells the others of itself and its source."""

    pool_id: str
    module_names: int | None
    complete: bool
    pieces: list[Any] | None
    whereabouts: tuple[str, str] | None


Prepare = Callable[[], tuple[list[Target], str | None]]
"""Gives the replicas to try, and the address at which they reach this process, if need be."""


class Sender:
    """Sends updates to the replicas that are alive, and keeps its channels from one update to the next."""

    def __init__(self, manifest: Manifest, settings: Settings, pool_id: str, local_device: torch.device | None) -> None:
        """`local_device` is that of a replica which lives in this process."""
        self.manifest, self.settings, self.pool_id, self.local_device = manifest, settings, pool_id, local_device
        self.cache, self.busy = TransportCache(), threading.Lock()

    @_failing()
    def update(
        self, weights: Any, update_args: UpdateArgs, group: Any, prepare: Prepare
    ) -> tuple[UpdateReport, int, list[tuple[str, bool]]]:
        """Returns the report, the commit's epoch, and each replica's id with whether it serves."""
        group = group or (implied_group(weights) if isinstance(weights, torch.nn.Module) else None)
        call = "update_weights(version={}, running={!r}, partial={})".format(*update_args)
        rank_sync, update = RankSync(group, call, update_args.deadline), _Update(self, update_args, group)

        def meet(step: Callable[..., Any], *args: Any) -> list[Any]:
            return rank_sync.hold(_failing()(bind(step, *args)), update.give_up)

        try:
            offers = [_Offer(*offer) for offer in meet(update.check, weights)]
            if any(listeners := meet(update.begin, offers, prepare)):
                meet(update.connect_to, listeners)
            meet(update.stream)
            report, epoch, serving = meet(update.commit)[update.leader]
        except BaseException as error:
            _clear_frames(error)
            raise
        finally:
            update.close()
        return UpdateReport(*report), epoch, serving

    def close(self) -> None:
        self.cache.close()


class _Update:
    """One rank's part. Of the ranks that hold handles on the same workers, the lowest leads: it alone talks to them."""

    # Known from `begin` on, the last three on a leader only.
    leader: int
    _givers: dict[int, list[int]]
    _promised: dict[int, list[WeightSlice]]
    _listener: ControlListener
    _packer: Packer

    def __init__(self, sender: Sender, update_args: UpdateArgs, group: dist.ProcessGroup | None) -> None:
        self._sender, self._manifest, self._update_args, self._deadline = (
            sender,
            sender.manifest,
            update_args,
            update_args.deadline,
        )
        self._group = group if group and group.size() > 1 else None
        self._rank, self._start = group.rank() if group else 0, time.perf_counter()
        self._turn = Transaction(update_args.deadline)
        self._transfer = Transfer(self._turn, sender.cache, update_args.running, update_args.partial)
        self._source = Source((), self._manifest)
        self._outlets: list[ShardSender] = []
        self._held, self._streaming, self._committed = ExitStack(), False, False

    def check(self, weights: Any) -> _Offer:
        settings, partial = self._sender.settings, self._update_args.partial
        self._source = source = as_source(weights, self._manifest, settings, partial, alone=not self._group)
        where = whereabouts(self._group) if self._group else None
        return _Offer(self._sender.pool_id, source.module_names, source.complete, source.pieces, where)

    def begin(self, offers: list[_Offer], prepare: Prepare) -> Address | None:
        """Returns where the other ranks bring their slices, if this one leads and needs any."""
        if len({offer.module_names for offer in offers} - {None}) > 1:
            raise BadWeightError("the ranks' modules hold different weights; to join them, pass named_parameters()")
        pools = [offer.pool_id for offer in offers]
        self.leader = pools.index(self._sender.pool_id)
        self._givers = {leader: _choose_givers(offers, leader) for leader in map(pools.index, set(pools))}
        if self._rank != self.leader:
            return None
        givers = self._givers[self._rank]
        self._promised = {rank: list(map(WeightSlice.from_json, offers[rank].pieces or ())) for rank in givers}
        if not self._update_args.partial and all(offers[rank].pieces is not None for rank in givers):
            require_covered(self._manifest, chain(*self._promised.values()))
        self._open_transfer(prepare)
        if not (others := [offers[rank].whereabouts for rank in givers if rank != self._rank]):
            return None
        self._listener = self._held.enter_context(closing(ControlListener(host_for(others))))
        return self._listener.address

    def connect_to(self, listeners: list[Any]) -> None:
        for leader, givers in self._givers.items():
            if self._rank in givers and self._rank != leader:
                outlet = ShardSender(Address(*listeners[leader]), self._rank, self._manifest.dtype, self._deadline)
                self._outlets.append(self._held.enter_context(closing(outlet)))

    def stream(self) -> None:
        self._streaming = True
        self._pass_on()
        self._drain()

    def commit(self) -> tuple[Any, ...] | None:
        if self._rank != self.leader:
            return None
        turn, (version, running, *_) = self._turn, self._update_args
        if running == "wait" and any(claim.stages for claim in turn.claims.values()):
            turn.ask(f"requests to end ({running=})", "pause", running)
        newest = max(turn.claims.values(), key=lambda claim: (claim.latest_epoch, claim.epoch))
        version, epoch = newest.version + 1 if version is None else version, newest.latest_epoch + 1
        answers = turn.commit("commit_update", version, epoch)
        self._committed = True
        self.close()
        stall, transport = max(stall for stall, _ in answers.values()), "+".join(sorted(set(self._transfer.transports)))
        report = UpdateReport(version, self._packer.sent_bytes, time.perf_counter() - self._start, stall, transport)
        return astuple(report), epoch, [(target.replica.id, serves) for target, (_, serves) in answers.items()]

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

    def _open_transfer(self, prepare: Prepare) -> None:
        if not self._sender.busy.acquire(timeout=self._deadline.left):
            raise TimeoutError("timed out waiting for this handle's previous update")
        self._held.callback(self._sender.busy.release)
        self._held.callback(self._transfer.close)
        self._held.callback(self._cancel_unless_committed)
        targets, host = prepare()
        self._turn.claim(targets)
        if self._update_args.partial:
            self._dismiss_the_incomplete()
        self._transfer.begin(self._manifest, host, self._sender.local_device or self._packing_device())

    def _cancel_unless_committed(self) -> None:
        if not self._committed:
            self._turn.cancel()
            self._sender.cache.close()

    def _dismiss_the_incomplete(self) -> None:
        claims = self._turn.claims
        latest = max(claim.latest_epoch for claim in claims.values())
        unfit = [target for target, claim in claims.items() if not claim.has_weights or claim.epoch < latest]
        if len(unfit) == len(claims):
            raise BadWeightError("the engine has no whole set of weights to change in part")
        self._turn.dismiss(unfit)

    def _packing_device(self) -> torch.device:
        """The trainer's GPU, if it has one and any worker does."""
        on_gpus = any(claim.receivers[0].endpoint.gpu for claim in self._turn.claims.values())
        if not (on_gpus and torch.cuda.is_initialized()):
            return torch.device("cpu")
        own = self._source.device
        return own if own and own.type == "cuda" else torch.device("cuda", torch.cuda.current_device())

    def _pass_on(self) -> None:
        rank, source, leads = self._rank, self._source, self._rank == self.leader
        coverage = source.coverage
        with ExitStack() as stack:
            takers: list[Callable[..., None]] = [stack.enter_context(outlet).add for outlet in self._outlets]
            if leads:
                others, buffers = [other for other in self._givers[rank] if other != rank], self._transfer.buffers
                self._packer = Packer(buffers, self._transfer.send, source.known_finite and not others)
                if others:
                    union = ShardMerger(self._packer, buffers.device, self._manifest, self._promised)
                    coverage = union.coverage
                    stack.enter_context(union.serving(self._listener, others, self._deadline))
                if rank in self._givers[rank]:
                    takers.append(bind(union.add, rank) if others else self._packer.add)
            for part in source.parts() if takers else ():
                for take in takers:
                    take(*part)
        if leads:
            if not self._update_args.partial:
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


def _choose_givers(offers: list[_Offer], leader: int) -> list[int]:
    """The ranks whose slices a leader sends. A module is the same on all that hold it."""
    if offers[leader].module_names is not None:
        return [leader]
    last = next((rank for rank, offer in enumerate(offers) if offer.complete), len(offers) - 1)
    return [rank for rank in range(last + 1) if offers[rank].pieces != []]
