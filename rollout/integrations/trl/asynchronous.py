"""TRL's asynchronous trainers, which generate over HTTP from a child process while they train."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import transformers

from ...engine.client.engine_client import EngineClient
from ...errors import ConfigError
from .ranks import group_of, on_all_ranks, timeout_of
from .refusals import check_engine, check_length, check_tokenizer
from .stats import log_stats
from .trainers import ASYNC_TRAINERS, check_release, trl_base

_MODEL_NAME = "policy"
_CONSTRUCTING = threading.Lock()
_WITHOUT_VLLM = {"WeightTransferClient": lambda **_: None, "select_adapter_sync": lambda *_: False}
"""A trainer's constructor calls these. The first needs vLLM, and the second advises restarting it with LoRA."""


@contextmanager
def async_trainer(
    engine: EngineClient, trainer_class: Any, /, model: Any, *, args: Any, **arguments: Any
) -> Iterator[Any]:
    """Build `trainer_class(model, args=args, **arguments)` around an `Engine` or a `RolloutPool`.

    The class is TRL's `AsyncGRPOTrainer` or `AsyncDistillationTrainer`, or a subclass. Until the block ends, the main
    process serves the engine on loopback. All of the trainer's processes make this call, with a pool that they share.
    """
    if not isinstance(trainer_class, type) or not (base := trl_base(trainer_class, ASYNC_TRAINERS)):
        raise ConfigError(
            f"trainer_class must be TRL's {' or '.join(ASYNC_TRAINERS)}, but is {trainer_class!r:.100}; "
            "other trainers take attach"
        )
    if not isinstance(args, transformers.TrainingArguments) or not hasattr(args, "weight_sync_steps"):
        expected = base.__name__.replace("Trainer", "Config")
        raise ConfigError(f"args must be an {expected}, but is a {type(args).__name__}")

    with ExitStack() as stack:
        args.vllm_server_base_url = on_all_ranks(args, "async_trainer", partial(_serve, engine, args, stack))[0]
        with _without_vllm(sys.modules[base.__module__]):
            trainer = trainer_class(model, args=args, **arguments)
        on_all_ranks(args, "async_trainer", partial(check_tokenizer, engine, trainer.processing_class))
        trainer._sync_weight_merged = partial(_sync_weights, trainer, engine)
        trainer.add_callback(_Stats(trainer, engine))
        if trainer.rollout_worker:
            trainer.rollout_worker._loop_kwargs["model_name"] = _MODEL_NAME
        yield trainer


def _serve(engine: EngineClient, args: Any, stack: ExitStack) -> str | None:
    """Checks the settings, and gives the server's URL in the main process."""
    from ...server import serve  # it is an extra

    check_release()
    check_engine(engine)
    check_length(args.max_completion_length, engine)
    if args.process_index:
        return None
    return stack.enter_context(serve(engine, model_name=_MODEL_NAME, return_sampling_mask=args.top_k > 0)).url


@contextmanager
def _without_vllm(module: Any) -> Iterator[None]:
    with _CONSTRUCTING:
        originals = {name: getattr(module, name) for name in _WITHOUT_VLLM}
        vars(module).update(_WITHOUT_VLLM)
        try:
            yield
        finally:
            vars(module).update(originals)


def _sync_weights(trainer: Any, engine: EngineClient, started: float) -> tuple[float, float, float]:
    """Returns the times at which TRL's pause, its barrier and the transfer ended. The first two are not needed.

    Requests under way go on under the new weights, as they do in vLLM. The worker learns the version after the
    commit, so a sample may be newer than TRL believes, but never older.
    """
    args = trainer.args
    # A checkpoint restores the version in the main process only.
    version = on_all_ranks(args, "the weight sync", lambda: trainer.model_version)[0] + 1
    engine.update_weights(
        trainer.model, version=version, running="keep", group=group_of(args), timeout=timeout_of(args)
    )
    trainer.model_version = version
    if trainer.rollout_worker:
        trainer.rollout_worker.update_model_version(version)
    return started, started, time.time()


class _Stats(transformers.TrainerCallback):
    def __init__(self, trainer: Any, engine: EngineClient) -> None:
        self._trainer, self._engine = trainer, engine

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._trainer.accelerator.is_main_process:
            log_stats(self._trainer, self._engine)
