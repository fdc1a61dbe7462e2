"""The caller's side of `sleep` and `wake_up`. All replicas get ready before any changes, so a failure changes none."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import distributed as dist

from ..errors import RolloutError
from ..weight_sync.deadline import Deadline
from ..weight_sync.failures import failing_as
from ..weight_sync.ranks import Meetings
from ..weight_sync.turn import Turn


def change_state(
    name: str,
    args: tuple[Any, ...],
    pool_id: str,
    targets: Callable[[], list[Any]],
    group: dist.ProcessGroup | None,
    deadline: Deadline,
) -> list[tuple[str, bool]]:
    """Returns each replica's id, and whether it serves.

    `name` is that of the public method, for which `Transactions` has a `prepare_` and a `commit_` method.
    """
    failing = partial(failing_as, RolloutError, name)
    turn, meetings = Turn(deadline), Meetings(group, f"{name}{args}", deadline)

    @failing()
    def lead() -> list[tuple[str, bool]]:
        turn.claim(targets())
        turn.ask("the workers to get ready" + (f" (running={args[1]!r})" if args else ""), f"prepare_{name}", *args)
        answers = turn.commit(f"commit_{name}", *args)
        return [(target.replica.id, serves) for target, serves in answers.items()]

    try:
        with failing():
            leader = meetings.hold(lambda: pool_id).index(pool_id)
            return meetings.hold(lead if leader == (group.rank() if group else 0) else list, turn.cancel)[leader]
    except BaseException:
        turn.cancel()
        raise
