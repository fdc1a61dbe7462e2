"""What stands in a trainer where its vLLM backend would.

TRL's `rollout_func` hook would not do: only GRPO has it, tool turns go round it, and the importance correction is
applied only to what that backend sampled.
"""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import distributed as dist
from transformers import TrainerCallback

from ...common import validate
from ...common.deadline import Deadline
from ...common.failures import failing_as
from ...distributed.rank_sync import RankSync, error_from_rank
from ...engine.client.engine_client import EngineClient
from ...errors import ConfigError, InvalidRequestError, RolloutError
from .head import use_aligned_heads
from .ranks import group_of, on_all_ranks, timeout_of
from .refusals import check_correction, check_engine, check_length, check_settings, check_tokenizer
from .sampling import sampling_params
from .stats import log_stats
from .trainers import TOOL_LOOP, batch_methods, check_release


def attach(trainer: Any, engine: EngineClient, *, allow_inexact: bool = False) -> None:
    """Make this TRL trainer generate through an `Engine` or a `RolloutPool`, which gets its weights as it trains.

    All of the trainer's processes make this call, each with its own engine or with a pool that they share. A later
    call replaces the engine. `ConfigError` names what cannot be served, and leaves the trainer as it was.
    `allow_inexact` is passed on to `update_weights`.
    """
    methods = batch_methods(trainer)

    def check() -> None:
        check_release()
        check_settings(trainer)
        check_engine(engine)
        validate.boolean(ConfigError, "allow_inexact", allow_inexact)
        check_tokenizer(engine, trainer.processing_class)
        params = sampling_params(trainer)
        check_length(params.max_tokens or params.min_tokens, engine)
        check_correction(trainer.args, params)

    on_all_ranks(trainer.args, "attach", check)
    backend = Backend(trainer, engine, allow_inexact)
    backend.sleep_if_enabled()
    backend.install(methods)


class Backend(TrainerCallback):
    """TRL calls `generate`, `sync_weights` and `sleep`, and reads `llm`. The events say when the step misleads."""

    def __init__(self, trainer: Any, engine: EngineClient, allow_inexact: bool) -> None:
        args, self._allow_inexact = trainer.args, allow_inexact
        self._trainer, self._engine, self._group, self._timeout = trainer, engine, group_of(args), timeout_of(args)
        self._params, self._sleeps = sampling_params(trainer), args.vllm_enable_sleep_mode
        self._sync_frequency, self._has_tools = getattr(args, "vllm_sync_frequency", 1), getattr(trainer, "tools", None)
        self._synced_step: int | None = None
        self._originals: dict[str, Any] = {}
        self._calls: Counter[tuple[int, bool]] = Counter()
        self._was_asked = self._owes_report = False
        # TRL drops a tool's result that would not fit.
        limits = SimpleNamespace(max_model_len=engine.max_model_len)
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=limits))

    def install(self, methods: tuple[str, ...]) -> None:
        trainer = self._trainer
        if isinstance(earlier := getattr(trainer, "vllm_generation", None), Backend):
            vars(trainer).update(earlier._originals)
            trainer.remove_callback(earlier)
        wrappers: dict[str, Callable] = dict.fromkeys(methods, self._rollout)
        if hasattr(trainer, TOOL_LOOP):
            wrappers[TOOL_LOOP] = self._tool_turns
        for name, wrapper in wrappers.items():
            self._originals[name] = getattr(trainer, name)
            setattr(trainer, name, partial(wrapper, self._originals[name]))
        trainer.use_vllm, trainer.vllm_mode, trainer.vllm_generation = True, "colocate", self
        # A trainer reads some of these to decide whether to call `sync_weights`.
        trainer._last_loaded_step = trainer._last_vllm_sync_step = -1
        trainer.vllm_sync_frequency = self._sync_frequency
        trainer.add_callback(self)

    def _rollout(self, original: Callable, prompts: list[Any], *args: Any, **kwargs: Any) -> Any:
        """All turns of one batch. Ranks differ in their number of turns, so only here can they act together."""
        trainer = self._trainer
        with self._failing_together():
            _require_text(prompts)
            self._engine.stats()  # raises if it has been closed
        if self._synced_step is None or not 0 <= trainer.state.global_step - self._synced_step < self._sync_frequency:
            self._update_weights()
        self._was_asked = False
        with self._failing_together():
            result = original(prompts, *args, **kwargs)
        if not self._was_asked:
            raise ConfigError(
                f"{type(trainer).__name__} generated without the engine: its class does not use the trainer's vLLM "
                "backend, whose place the engine takes"
            )
        self.sleep_if_enabled()
        return result

    def _tool_turns(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._report()
        return result

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Every rank reports once on the block. If TRL gathers within it, `_report` must be called before that."""
        self._owes_report = self._group is not None
        try:
            yield
        except Exception as error:
            with suppress(Exception):  # this rank's own error says more than a failure to tell the others
                self._report(error)
            raise
        self._report()

    def _report(self, failure: Exception | None = None) -> None:
        """Raises another rank's failure, if this one has none."""
        if not self._owes_report:
            return
        self._owes_report = False
        summary = None if failure is None else (type(failure).__name__, str(failure))
        for rank, report in enumerate(self._gather(summary)):
            if report and failure is None:
                raise error_from_rank(rank, *report)

    def _gather(self, value: Any) -> list[Any]:
        """On the host, since a rank that waited in an NCCL kernel would slow a worker that is still at work on its GPU.

        gloo is preferred to the store, as it notices a dead rank at once.
        """
        if dist.get_backend(self._group) == "gloo":
            reports: list[Any] = [None] * dist.get_world_size(self._group)
            dist.all_gather_object(reports, value, self._group)
            return reports
        advice = f"which are dead, have given up, or lag by more than ddp_timeout={self._timeout:g} s"
        with failing_as(RolloutError, "generation"):
            return RankSync(self._group, "generation", Deadline(self._timeout), advice).hold(lambda: value)

    def sleep_if_enabled(self) -> None:
        if self._sleeps:
            self._engine.sleep(keep_weights=False, group=self._group, timeout=self._timeout)
            self._synced_step = None

    def sync_weights(self) -> None:
        """`_rollout` has done it. TRL asks after tokenising, which can fail on one rank while the others update."""

    def sleep(self) -> None:
        """`_rollout` will do it, once it knows that no rank has failed."""

    def _update_weights(self) -> None:
        trainer, group, timeout = self._trainer, self._group, self._timeout
        if self._sleeps:
            torch.cuda.empty_cache()
        # Not `model_wrapped`, which lacks the FSDP wrapper in an evaluation that precedes training.
        step, inexact = trainer.state.global_step, self._allow_inexact
        self._engine.update_weights(trainer.model, version=step, allow_inexact=inexact, group=group, timeout=timeout)
        use_aligned_heads(trainer)  # here, since `align` may follow `attach`
        if self._sleeps:
            torch.cuda.empty_cache()  # of what was gathered or merged
            self._engine.wake_up(group=group, timeout=timeout)
        self._synced_step = trainer.state.global_step

    def generate(
        self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None
    ) -> tuple[Any, ...]:
        """One sample of each prompt: TRL has already repeated them, and a group may be split between ranks."""
        if any(images or ()):
            cause = "a tool returned an image" if self._has_tools else "a prompt has an image"
            raise InvalidRequestError(f"{cause}, and the engine takes text only")
        self._was_asked = True
        with profiler or nullcontext():
            outputs = self._engine.generate(prompts, dataclasses.replace(self._params, seed=self._next_seed()))
        log_stats(self._trainer, self._engine)
        if not self._has_tools:  # this is the only turn
            self._report()
        samples = [output.outputs[0] for output in outputs]
        ids = [sample.token_ids for sample in samples]
        # The ratio needs logprobs that are normalised as the trainer's are: over the kept ids if it gets them.
        replay = self._params.return_kept_ids
        logprobs = [sample.sampler_logprobs if replay else sample.logprobs for sample in samples]
        kept = [sample.kept_ids for sample in samples] if replay else None
        return prompts, ids, _boxed(logprobs), _boxed(ids), kept

    def _next_seed(self) -> int:
        """Calls count within a step and a mode, so neither resuming nor evaluating changes what training samples."""
        trainer = self._trainer
        moment = (trainer.state.global_step, trainer.model.training)
        self._calls[moment] += 1
        base = trainer.args.seed if self._params.seed is None else self._params.seed
        key = repr((base, trainer.accelerator.process_index, moment, self._calls[moment]))
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())

    def _start_afresh(self, *_: Any, **__: Any) -> None:
        """A checkpoint, the best model or the user may have changed the weights while the step stayed or came back."""
        self._synced_step = None
        self._calls.clear()

    def _after_evaluation(self, *_: Any, **__: Any) -> None:
        if not self._trainer.is_in_train:
            self._start_afresh()

    on_train_begin = on_train_end = _start_afresh
    on_evaluate = on_predict = _after_evaluation


def _boxed(rows: list[list[Any]]) -> list[list[list[Any]]]:
    """TRL expects a list of candidates at each position, with the sampled one first."""
    return [[[value] for value in row] for row in rows]


def _require_text(prompts: list[Any]) -> None:
    messages = (message for prompt in prompts if isinstance(prompt, list) for message in prompt)
    for content in (message.get("content") for message in messages if isinstance(message, dict)):
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and (kind := part.get("type", "text")) != "text":
                raise InvalidRequestError(f"a prompt has a part of type {kind!r}, and the engine takes text only")
