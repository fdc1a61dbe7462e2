"""Lets the ranks of a trainer take a step together, and get the same result or the same error.

They wait at a barrier in their group's store and not in a collective, so a rank that never arrives costs the others
a timeout and leaves the group itself usable.
"""

import itertools
import json
import os
import socket
import uuid
from collections.abc import Callable
from typing import Any

from torch import distributed as dist

from .. import errors
from ..common.deadline import Deadline, in_thread
from .network import ONE_NODE, own_address_towards

_NONCE = uuid.uuid4().hex
"""Tells this process from one with its pid, on another node or in a restarted container."""


class RankSync:
    """The barriers of one call. They are numbered, so that a late rank cannot join the others' next call."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        call: str,
        deadline: Deadline,
        advice: str = "which must make the same call",
    ) -> None:
        self._group, self._call, self._deadline, self._advice = group, call, deadline, advice
        self._next: int | None = None
        self._steps, self._abandoned = itertools.count(1), False

    def hold(self, step: Callable[[], Any], tidy: Callable[[], Any] = lambda: None) -> list[Any]:
        """Every rank's result of `step`, which must fit in JSON. If any raises a `RolloutError`, all do.

        A rank that has failed calls `tidy`, which may take its time: the others have been told by then.
        """
        failure = None
        try:
            report = {"value": step()}
        except errors.RolloutError as error:
            failure, report = error, {"error": type(error).__name__, "message": str(error)}
        if self._group is None or self._group.size() == 1:
            if failure:
                tidy()
                raise failure
            return [report["value"]]
        report["call"] = f"step {next(self._steps)} of {self._call}"
        # A store's calls have no timeout if the process that hosts it is stopped.
        exchange = in_thread(self._exchange, self._group, report)
        try:
            if failure:
                tidy()
            (reports,) = Deadline(self._deadline.left + 3).results([exchange], "the trainer's process group's store")
        except (TimeoutError, RuntimeError):
            if failure:  # it is the likelier cause
                raise failure from failure.__cause__
            raise
        finally:
            self._abandoned = not exchange.done()
        for rank, report in enumerate(reports):  # first, since a rank with a bad argument cannot describe its call
            if "error" in report:
                raise error_from_rank(rank, report["error"], report["message"]) from failure
        if len(set(calls := [report["call"] for report in reports])) > 1:
            raise errors.ConfigError(f"the trainer's ranks must make the same call, but are in {calls}")
        return [report["value"] for report in reports]

    def _exchange(self, group: dist.ProcessGroup, report: dict[str, Any]) -> list[dict[str, Any]]:
        store = dist.PrefixStore("rollout", group.get_group_store())
        # A rank that failed by running out of time must still be able to report that.
        grace = Deadline(self._deadline.left + 2)
        # torchrun keeps its store across restarts, so a new process trusts no report from before its time.
        if store.add(f"process/{os.getpid()}/{_NONCE}", 1) == 1:
            _close(store, _current_barrier(store), None)
        while (reports := self._wait_at_barrier(store, group, report, grace)) is None:
            if self._abandoned:  # it would take the place of this rank's next call
                return []
            self._next = None
        return reports

    def _wait_at_barrier(
        self, store: dist.Store, group: dist.ProcessGroup, report: dict[str, Any], grace: Deadline
    ) -> list[dict[str, Any]] | None:
        """The reports of all ranks, or `None` if the barrier was cancelled."""
        barrier = _current_barrier(store) if self._next is None else self._next
        while store.check([f"{barrier}/{group.rank()}"]):  # an interrupted call of this rank is still waiting there
            _close(store, barrier, None)
            barrier += 1
        self._next = barrier + 1
        keys, outcome = [f"{barrier}/{rank}" for rank in range(group.size())], [f"{barrier}/absent"]
        store.set(keys[group.rank()], json.dumps(report))
        store.append(f"{barrier}/present", f"{group.rank()} ")  # type: ignore[attr-defined]
        if _absent(store, barrier, group.size()):  # the last to arrive closes the barrier, so the others watch one key
            grace.poll(lambda: store.check(outcome) or grace.left < 0.5, "the other ranks")

        absent = _close(store, barrier, None if store.check(outcome) else _absent(store, barrier, group.size()))
        if absent is None:
            store.delete_key(keys[group.rank()])
            return None
        if absent:
            raise TimeoutError(f"timed out waiting for trainer ranks {absent}, {self._advice}")
        reports = list(map(json.loads, store.multi_get(keys)))
        # Every rank has reached this barrier, so nobody still reads the last one.
        for name in (group.rank(), "present", "absent"):
            store.delete_key(f"{barrier - 1}/{name}")
        return reports


def _current_barrier(store: dist.Store) -> int:
    return int(store.compare_set("barrier", "", "0"))


def _absent(store: dist.Store, barrier: int, size: int) -> list[int]:
    present = store.compare_set(f"{barrier}/present", "", "")  # `get` would wait if the key had been deleted
    return sorted(set(range(size)).difference(map(int, present.split())))


def _close(store: dist.Store, barrier: int, absent: list[int] | None) -> list[int] | None:
    """The first rank to get here decides who was absent, and shuts out late ranks. `None` cancels the barrier."""
    outcome = store.compare_set(f"{barrier}/absent", "", json.dumps(absent))
    store.compare_set("barrier", str(barrier), str(barrier + 1))
    return json.loads(outcome)


def error_from_rank(rank: int, kind: str, message: str) -> errors.RolloutError:
    """Another rank's error, of which only the name of its class and its message have travelled."""
    if hasattr(errors, kind):
        return getattr(errors, kind)(f"{message} (on trainer rank {rank})")
    return errors.RolloutError(f"{kind}: {message} (on trainer rank {rank})")


def whereabouts(group: dist.ProcessGroup) -> tuple[str, str]:
    """This rank's host name, and an address at which the others can find it."""
    store: Any = group.get_group_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    name = socket.gethostname()
    return name, own_address_towards(store.host, store.port) if isinstance(store, dist.TCPStore) else name


def host_for(others: list[Any]) -> str:
    """The address at which ranks with these `whereabouts` reach this one."""
    remote = [address for name, address in others if name != socket.gethostname()]
    return own_address_towards(remote[0], 1) if remote else ONE_NODE
