"""The caller's side of `sleep` and `wake_up`. All replicas get ready before any changes, so a failure changes none."""

from functools import partial
from typing import Any

from torch import distributed as dist

from ...common.deadline import Deadline
from ...common.failures import failing_as
from ...distributed.rank_sync import RankSync
from ...errors import RolloutError
from ...weight_sync.transaction import Transaction
from .replica_client import ReplicaClient
from .replica_set import ReplicaSet


def change_state(
    name: str,
    args: tuple[Any, ...],
    pool_id: str,
    replica_set: ReplicaSet,
    group: dist.ProcessGroup | None,
    deadline: Deadline,
) -> list[tuple[str, bool]]:
    """Returns each replica's id, and whether it serves.

    `name` is that of the public method, for which `Coordinator` has a `prepare_` and a `commit_` method.
    """
    failing, running = partial(failing_as, RolloutError, name), args[1] if args else None
    turn, rank_sync = Transaction(deadline), RankSync(group, f"{name}{args}", deadline)

    @failing()
    def lead() -> list[tuple[str, bool]]:
        nonlocal turn
        settled: set[ReplicaClient] = set()
        while True:
            turn.claim(list(replica_set.reachable()))
            turn.ask("the workers to get ready" + (f" ({running=})" if running else ""), f"prepare_{name}", *args)
            # One that has come back meanwhile must take part, and the requests of one that is lost must finish first.
            absent = {link for link in replica_set.links if link not in turn.claims and link not in settled}
            if not any(running == "wait" or not link.failure for link in absent):
                break
            turn.cancel()
            replica_set.call_roll(deadline)
            settled, turn = settled | {link for link in absent if link.failure}, Transaction(deadline)
        answers = turn.commit(f"commit_{name}", *args)
        return [(target.replica.id, serves) for target, serves in answers.items()]

    try:
        with failing():
            replica_set.flush(deadline)
            leader = rank_sync.hold(lambda: pool_id).index(pool_id)
            leads = leader == (group.rank() if group else 0)
            return rank_sync.hold(lead if leads else list, lambda: turn.cancel())[leader]
    except BaseException:
        turn.cancel()
        raise
