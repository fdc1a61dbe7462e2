"""Makes TRL's `GRPOTrainer` generate through an engine or a pool. See docs/trainers.md.

The engine takes the place of the trainer's vLLM backend. TRL's `rollout_func` hook would not do: tool turns go round
it, and the importance correction is applied only to what that backend sampled.
"""

import sys
from typing import Any

from torch import distributed as dist

from ...common.deadline import Deadline
from ...common.validate import MOST_SECONDS
from ...distributed.rank_sync import RankSync
from ...engine.client.engine_client import EngineClient
from ...errors import ConfigError
from .backend import Backend
from .refusals import check_correction, check_engine, check_length, check_release, check_settings
from .sampling import sampling_params

__all__ = ["attach"]


def attach(trainer: Any, engine: EngineClient) -> None:
    """Make this `trl.GRPOTrainer` generate through an `Engine` or a `RolloutPool`, which gets its weights as it trains.

    All of the trainer's processes make this call, each with its own engine or with a pool that they share. A later
    call replaces the engine. `ConfigError` names what cannot be served, and leaves the trainer as it was.
    """
    trl: Any = sys.modules.get("trl")
    if trl is None or not isinstance(trainer, trl.GRPOTrainer):
        raise ConfigError(f"trainer must be an instance of trl.GRPOTrainer, but is {trainer!r:.100}")
    group = dist.group.WORLD if trainer.accelerator.num_processes > 1 else None
    timeout = min(trainer.args.ddp_timeout, MOST_SECONDS)

    def check() -> None:
        check_release(trl.__version__, trainer)
        check_settings(trainer)
        check_engine(engine, trainer.processing_class)
        check_length(params := sampling_params(trainer), engine)
        check_correction(trainer.args, params)

    try:
        RankSync(group, "attach", Deadline(timeout)).hold(check)
    except TimeoutError as error:
        raise ConfigError(f"attach {error} (ddp_timeout)") from None
    backend = Backend(trainer, engine, group, timeout)
    backend.sleep_if_enabled()
    backend.install()
