"""The caller's side of `sleep` and `wake_up`. All replicas get ready before any changes, so a failure changes none."""

import time
from functools import partial
from typing import Any

from torch import distributed as dist

from ..errors import RolloutError, WorkerDiedError
from ..weight_sync.deadline import Deadline
from ..weight_sync.failures import failing_as
from ..weight_sync.ranks import Meetings
from ..weight_sync.turn import Turn
from .link import Link
from .roster import Roster

_MOVING_SECONDS = 1.5
"""For other handles to notice that a replica is lost, and to move their requests."""


def change_state(
    name: str, args: tuple[Any, ...], pool_id: str, roster: Roster, group: dist.ProcessGroup | None, deadline: Deadline
) -> list[tuple[str, bool]]:
    """Returns each replica's id, and whether it serves.

    `name` is that of the public method, for which `Transactions` has a `prepare_` and a `commit_` method.
    """
    failing, running = partial(failing_as, RolloutError, name), args[1] if args else None
    turn, meetings = Turn(deadline), Meetings(group, f"{name}{args}", deadline)

    def prepare() -> list[Link]:
        """Returns the replicas that were lost meanwhile."""
        links = roster.reachable()
        roster.flush(deadline)
        turn.claim(list(links))
        turn.ask("the workers to get ready" + (f" ({running=})" if running else ""), f"prepare_{name}", *args)
        return [link for link in links if link not in turn.claims]

    @failing()
    def lead() -> list[tuple[str, bool]]:
        nonlocal turn
        while (lost := prepare()) and running == "wait":  # their requests must finish first too, on the others
            turn.cancel()
            for link in lost:
                link.fail(WorkerDiedError("a worker was lost while it got ready to sleep"))
            time.sleep(min(_MOVING_SECONDS, deadline.left))
            turn = Turn(deadline)
        answers = turn.commit(f"commit_{name}", *args)
        return [(target.replica.id, serves) for target, serves in answers.items()]

    try:
        with failing():
            roster.flush(deadline)
            leader = meetings.hold(lambda: pool_id).index(pool_id)
            leads = leader == (group.rank() if group else 0)
            return meetings.hold(lead if leads else list, lambda: turn.cancel())[leader]
    except BaseException:
        turn.cancel()
        raise
