"""The trainer's processes, which must make each call together."""

from collections.abc import Callable
from typing import Any

from torch import distributed as dist

from ...common.deadline import Deadline
from ...common.validate import MOST_SECONDS
from ...distributed.rank_sync import RankSync
from ...errors import ConfigError


def group_of(args: Any) -> dist.ProcessGroup | None:
    return dist.group.WORLD if args.world_size > 1 else None


def timeout_of(args: Any) -> float:
    return min(args.ddp_timeout, MOST_SECONDS)


def on_all_ranks(args: Any, call: str, step: Callable[[], Any]) -> list[Any]:
    """Every rank's result of `step`. If it raises a `RolloutError` on one, this does on all."""
    try:
        return RankSync(group_of(args), call, Deadline(timeout_of(args))).hold(step)
    except TimeoutError as error:
        raise ConfigError(f"{call} {error} (ddp_timeout)") from None
