"""The caller's side of `sleep` and `wake_up`. All replicas get ready before any changes, so a failure changes none."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import distributed as dist

from ..errors import RolloutError
from ..weight_sync.deadline import Deadline
from ..weight_sync.ranks import together
from ..weight_sync.turn import Turn, failing_as


def change_state(
    name: str,
    args: tuple[Any, ...],
    pool_id: str,
    targets: Callable[[], list[Any]],
    group: dist.ProcessGroup | None,
    deadline: Deadline,
) -> list[tuple[str, bool]]:
    """`name` is that of the public method. Returns each replica's id, and whether it serves."""
    failing = partial(failing_as, RolloutError, name)

    @failing()
    def lead() -> list[tuple[str, bool]]:
        turn = Turn(deadline)
        try:
            turn.claim(targets())
            turn.ask("the workers to get ready" + (f" (running={args[1]!r})" if args else ""), f"prepare_{name}", *args)
            answers = turn.ask("the workers", f"commit_{name}", *args)
        except BaseException:
            turn.cancel()
            raise
        return [(target.replica.id, serves) for target, serves in answers.items()]

    with failing():
        leader = together(group, lambda: pool_id, deadline).index(pool_id)
        return together(group, lead if leader == (group.rank() if group else 0) else list, deadline)[leader]
