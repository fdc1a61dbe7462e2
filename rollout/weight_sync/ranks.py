"""Lets the ranks of a trainer take a step together, and get the same result or the same error.

They meet in their group's store and not in a collective, so a rank that never comes costs the others
a timeout and leaves the group itself usable.
"""

import itertools
import json
import socket
from collections.abc import Callable
from typing import Any

from torch import distributed as dist

from .. import errors
from .deadline import Deadline, in_thread
from .network import ONE_NODE, own_address_towards


class Meetings:
    """Those of one call. They are numbered, so that a rank which comes late cannot join the others' next call."""

    def __init__(self, group: dist.ProcessGroup | None, call: str, deadline: Deadline) -> None:
        self._group, self._call, self._deadline = group, call, deadline
        self._next: int | None = None
        self._steps = itertools.count(1)

    def hold(self, step: Callable[[], Any], tidy: Callable[[], Any] = lambda: None) -> list[Any]:
        """Every rank's result of `step`, which must fit in JSON. If any raises a `RolloutError`, all do.

        A rank that has failed calls `tidy`, which may take its time: the others have been told by then.
        """
        failure = None
        try:
            own = {"value": step()}
        except errors.RolloutError as error:
            failure, own = error, {"error": type(error).__name__, "message": str(error)}
        if self._group is None or self._group.size() == 1:
            if failure:
                tidy()
                raise failure
            return [own["value"]]
        # A store's calls have no timeout if the process that hosts it is stopped.
        exchange = in_thread(self._exchange, self._group, own | {"call": f"step {next(self._steps)} of {self._call}"})
        if failure:
            tidy()
        try:
            (reports,) = Deadline(self._deadline.left + 3).results([exchange], "the trainer's process group's store")
        except (TimeoutError, RuntimeError):
            if failure:  # it is the likelier cause
                raise failure from failure.__cause__
            raise
        if len(set(calls := [report["call"] for report in reports])) > 1:
            raise errors.ConfigError(f"the trainer's ranks must make the same call, but are in {calls}")
        for rank, report in enumerate(reports):
            if "error" in report:
                raise error_from_rank(rank, report["error"], report["message"]) from failure
        return [report["value"] for report in reports]

    def _exchange(self, group: dist.ProcessGroup, own: dict[str, Any]) -> list[dict[str, Any]]:
        store = dist.PrefixStore("rollout", group.get_group_store())
        meeting = int(store.compare_set("meeting", "", "0")) if self._next is None else self._next
        while store.check([f"{meeting}/{group.rank()}"]):  # an interrupted call of this rank is still waiting there
            meeting += 1
        self._next = meeting + 1
        keys = [f"{meeting}/{rank}" for rank in range(group.size())]
        verdict_key = f"{meeting}/absent"
        store.set(keys[group.rank()], json.dumps(own))
        # A rank that failed by running out of time still has to be heard.
        grace = Deadline(self._deadline.left + 2)
        grace.poll(lambda: store.check(keys) or store.check([verdict_key]) or grace.left < 0.5, "the other ranks")

        # The first rank to get here decides for all, and closes the meeting to latecomers.
        seen = [] if store.check(keys) else [rank for rank, key in enumerate(keys) if not store.check([key])]
        absent = json.loads(store.compare_set(verdict_key, "", json.dumps(seen)))
        store.compare_set("meeting", str(meeting), str(meeting + 1))
        if absent:
            raise TimeoutError(f"timed out waiting for trainer ranks {absent}, which must make the same call")
        reports = [json.loads(store.get(key)) for key in keys]
        # Everybody came to this meeting, so nobody still reads the last one.
        store.delete_key(f"{meeting - 1}/{group.rank()}")
        store.delete_key(f"{meeting - 1}/absent")
        return reports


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
