"""What stands in the trainer where its vLLM backend would."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import distributed as dist
from transformers import TrainerCallback

from ...common.deadline import Deadline
from ...common.failures import failing_as
from ...distributed.rank_sync import RankSync, error_from_rank
from ...engine.client.engine_client import EngineClient
from ...errors import ConfigError, InvalidRequestError, RolloutError
from .sampling import sampling_params

REPLACED_METHODS = ("_generate", "_tool_call_loop")
_NO_STEP = -1


class Backend(TrainerCallback):
    """TRL calls `sync_weights` and `generate`, and reads `llm`. The callback's events say when the step misleads."""

    def __init__(self, trainer: Any, engine: EngineClient, group: dist.ProcessGroup | None, timeout: float) -> None:
        self._trainer, self._engine, self._group, self._timeout = trainer, engine, group, timeout
        self._params, self._sleeps = sampling_params(trainer), trainer.args.vllm_enable_sleep_mode
        self._originals: dict[str, Any] = {name: getattr(trainer, name) for name in REPLACED_METHODS}
        self._calls: Counter[tuple[int, bool]] = Counter()
        self._was_asked = self._owes_report = False
        # TRL drops a tool's result that would not fit.
        limits = SimpleNamespace(max_model_len=engine.max_model_len)
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=limits))

    def install(self) -> None:
        trainer = self._trainer
        if isinstance(earlier := getattr(trainer, "vllm_generation", None), Backend):
            self._originals = earlier._originals
            trainer.remove_callback(earlier)
        trainer.use_vllm, trainer.vllm_mode, trainer.vllm_generation = True, "colocate", self
        trainer._generate, trainer._tool_call_loop = self._rollout, self._tool_turns
        trainer.add_callback(self)
        self._start_afresh()

    def _rollout(self, prompts: list[Any], *args: Any, **kwargs: Any) -> Any:
        """All turns of one batch. Ranks differ in their number of turns, so only here can they act together."""
        trainer = self._trainer
        with self._failing_together():
            _require_text(prompts)
            self._engine.stats()  # raises if it has been closed
        # TRL would sync only after tokenising, which can fail on one rank while the others wait in the update.
        if trainer._last_loaded_step != trainer.state.global_step:
            self.sync_weights()
        self._was_asked = False
        with self._failing_together():
            result = self._originals["_generate"](prompts, *args, **kwargs)
        if not self._was_asked:
            raise ConfigError(
                f"{type(trainer).__name__} generated without the engine: its class or its release of TRL "
                "does not use the trainer's vLLM backend, whose place the engine takes"
            )
        self.sleep_if_enabled()
        return result

    def _tool_turns(self, *args: Any, **kwargs: Any) -> Any:
        result = self._originals["_tool_call_loop"](*args, **kwargs)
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
            self._trainer._last_loaded_step = _NO_STEP

    def sync_weights(self) -> None:
        trainer, group, timeout = self._trainer, self._group, self._timeout
        if self._sleeps:
            torch.cuda.empty_cache()
        # Not `model_wrapped`, which lacks the FSDP wrapper in an evaluation that precedes training.
        self._engine.update_weights(trainer.model, version=trainer.state.global_step, group=group, timeout=timeout)
        if self._sleeps:
            torch.cuda.empty_cache()  # of what was gathered or merged
            self._engine.wake_up(group=group, timeout=timeout)
        trainer._last_loaded_step = trainer.state.global_step

    def generate(
        self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None
    ) -> tuple[Any, ...]:
        """One sample of each prompt: TRL has already repeated them, and a group may be split between ranks."""
        if any(images or ()):
            raise InvalidRequestError("a tool returned an image, and the engine takes text only")
        self._was_asked = True
        with profiler or nullcontext():
            outputs = self._engine.generate(prompts, dataclasses.replace(self._params, seed=self._next_seed()))
        if not self._trainer.tools:  # this is the only turn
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
        self._trainer._last_loaded_step = _NO_STEP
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
    for content in (message.get("content") for message in messages):
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and (kind := part.get("type", "text")) != "text":
                raise InvalidRequestError(f"a prompt has a part of type {kind!r}, and the engine takes text only")
