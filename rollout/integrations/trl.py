"""Makes TRL's `GRPOTrainer` generate through an engine or a pool. See docs/trl.md.

The engine takes the place of the trainer's vLLM backend. TRL's `rollout_func` hook would not do: tool turns go round
it, and the importance correction is applied only to what that backend sampled.
"""

import dataclasses
import hashlib
import logging
import math
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import distributed as dist
from transformers import PreTrainedTokenizerBase, TrainerCallback

from .. import errors
from ..engine.frontend import Frontend
from ..engine.params import SamplingParams
from ..errors import ConfigError, InvalidRequestError, RolloutError
from ..weight_sync.deadline import Deadline
from ..weight_sync.ranks import Meetings

__all__ = ["attach"]

_TESTED = (1, 20)
_WRAPPED = ("_generate", "_tool_call_loop")
_NO_STEP = -1

_CONFIG_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_OWN_NAMES = (
    *_CONFIG_FIELDS,
    *("max_tokens", "min_tokens", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("stop", "stop_token_ids", "ignore_eos", "seed"),
)
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
_TRANSLATED = ("do_sample", "eos_token_id", "suppress_tokens")
_WITHOUT_BEARING = ("pad_token_id", "bos_token_id", "use_cache", "cache_implementation")


def attach(trainer: Any, engine: Frontend) -> None:
    """Make this `trl.GRPOTrainer` generate through an `Engine` or a `RolloutPool`, which gets its weights as it trains.

    All of the trainer's processes make this call, each with its own engine or with a pool that they share. A later
    call replaces the engine. `ConfigError` names what cannot be served, and leaves the trainer as it was.
    """
    trl: Any = sys.modules.get("trl")
    if trl is None or not isinstance(trainer, trl.GRPOTrainer):
        raise ConfigError(f"trainer must be an instance of trl.GRPOTrainer, but is {trainer!r:.100}")
    group = dist.group.WORLD if trainer.accelerator.num_processes > 1 else None
    timeout = min(trainer.args.ddp_timeout, 1e6)

    def check() -> None:
        _check_release(trl.__version__, trainer)
        _check_settings(trainer)
        _check_engine(engine, trainer.processing_class)
        _check_correction(trainer.args, _sampling_params(trainer))

    try:
        Meetings(group, "attach", Deadline(timeout)).hold(check)
    except TimeoutError as error:
        raise ConfigError(f"attach {error} (ddp_timeout)") from None
    backend = _Backend(trainer, engine, group, timeout)
    backend.rest()
    backend.install()


class _Backend(TrainerCallback):
    """TRL calls `sync_weights` and `generate`, and reads `llm`. The callback's events say when the step misleads."""

    def __init__(self, trainer: Any, engine: Frontend, group: dist.ProcessGroup | None, timeout: float) -> None:
        self._trainer, self._engine, self._group = trainer, engine, group
        self._together: dict[str, Any] = {"group": group, "timeout": timeout}
        self._params, self._sleeps = _sampling_params(trainer), trainer.args.vllm_enable_sleep_mode
        self._originals: dict[str, Any] = {name: getattr(trainer, name) for name in _WRAPPED}
        self._calls: Counter[tuple[int, bool]] = Counter()
        self._was_asked = self._owes_report = False
        # TRL drops a tool's result that would not fit.
        limits = SimpleNamespace(max_model_len=engine.max_model_len)
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=limits))

    def install(self) -> None:
        trainer = self._trainer
        if isinstance(earlier := getattr(trainer, "vllm_generation", None), _Backend):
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
        self.rest()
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
            self._report(error)
            raise
        self._report()

    def _report(self, failure: Exception | None = None) -> None:
        """Raises another rank's failure, if this one has none. Being a collective, it notices a dead rank too."""
        if not self._owes_report:
            return
        self._owes_report = False
        reports: list[Any] = [None] * dist.get_world_size(self._group)
        own = None if failure is None else (type(failure).__name__, str(failure))
        dist.all_gather_object(reports, own, self._group)
        for rank, report in enumerate(reports):
            if report and failure is None:
                name, message = report
                if not hasattr(errors, name):
                    raise RolloutError(f"{name}: {message} (on trainer rank {rank})")
                raise getattr(errors, name)(f"{message} (on trainer rank {rank})")

    def rest(self) -> None:
        if self._sleeps:
            self._engine.sleep(keep_weights=False, **self._together)
            self._trainer._last_loaded_step = _NO_STEP

    def sync_weights(self) -> None:
        trainer = self._trainer
        if self._sleeps:
            torch.cuda.empty_cache()
        # Not `model_wrapped`, which lacks the FSDP wrapper in an evaluation that precedes training.
        self._engine.update_weights(trainer.model, version=trainer.state.global_step, **self._together)
        if self._sleeps:
            self._engine.wake_up(**self._together)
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


def _check_release(version: str, trainer: Any) -> None:
    release, tested = tuple(map(int, version.split(".")[:2])), ".".join(map(str, _TESTED))
    if release < _TESTED or release[0] > _TESTED[0]:
        raise ConfigError(f"TRL {version} is not supported; install trl=={tested}.*")
    for name in (*_WRAPPED, "use_vllm", "vllm_mode", "eos_token_ids"):
        if not hasattr(trainer, name):
            raise ConfigError(f"TRL {version} is not supported, as its trainer has no {name}; install trl=={tested}.*")
    if release > _TESTED:
        logging.getLogger("rollout").warning(
            "attach relies on private parts of TRL, and was tested with %s; this is %s", tested, version
        )


def _check_settings(trainer: Any) -> None:
    args = trainer.args
    for name in ("use_vllm", "use_transformers_continuous_batching", "use_transformers_paged"):
        if getattr(args, name, False):
            raise ConfigError(f"{name}=True asks for another way to generate; leave it off, the engine takes its place")
    if trainer.rollout_func is not None:
        raise ConfigError("the trainer has a rollout_func, which would generate in place of the engine; remove it")
    if args.vllm_structured_outputs_regex is not None:
        raise ConfigError("vllm_structured_outputs_regex is not supported: the engine has no structured outputs")
    if args.vllm_tensor_parallel_size != 1:
        raise ConfigError("vllm_tensor_parallel_size must be 1; give tensor_parallel_size to the RolloutPool instead")
    if trainer.get_tp_size() > 1:
        raise ConfigError(
            "a tensor-parallel trainer is not supported: its ranks need the same samples, and each would draw its own"
        )
    if not isinstance(trainer.processing_class, PreTrainedTokenizerBase):
        raise ConfigError(
            f"processing_class is a {type(trainer.processing_class).__name__}, which is multimodal, and the engine "
            "takes text only; give the trainer a tokenizer"
        )
    per_sequence = args.vllm_importance_sampling_mode.startswith("sequence")
    if args.loss_type == "vespo" and args.vllm_importance_sampling_correction and per_sequence:
        raise ConfigError("loss_type='vespo' needs vllm_importance_sampling_mode='token_truncate' or 'token_mask'")


def _check_engine(engine: Any, tokenizer: Any) -> None:
    if not isinstance(engine, Frontend):
        raise ConfigError(f"engine must be an Engine or a RolloutPool, but is {engine!r:.100}")
    if engine.tokenizer is None:
        return
    engines, trainers = engine.tokenizer.get_vocab(), tokenizer.get_vocab()
    if engines != trainers:
        token = min(engines.items() ^ trainers.items())[0]
        raise ConfigError(
            f"the tokenizers differ: {token!r} has id {trainers.get(token)} in the trainer's and {engines.get(token)} "
            "in the engine's; start the engine with tokenizer=trainer.processing_class"
        )


def _check_correction(args: Any, params: SamplingParams) -> None:
    truncated = params.top_k > 0 or params.top_p < 1 or params.min_p > 0
    shaped = truncated or _is_penalised(params) or params.logit_bias
    if args.vllm_importance_sampling_correction and shaped and not params.return_kept_ids:
        logging.getLogger("rollout").warning(
            "the importance correction leaves out the sampler's truncation, penalties and biases; "
            "it covers them only with top_k set, and no penalty or finite logit_bias"
        )


def _require_text(prompts: list[Any]) -> None:
    messages = (message for prompt in prompts if isinstance(prompt, list) for message in prompt)
    for content in (message.get("content") for message in messages):
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and (kind := part.get("type", "text")) != "text":
                raise InvalidRequestError(f"a prompt has a part of type {kind!r}, and the engine takes text only")


def _sampling_params(trainer: Any) -> SamplingParams:
    """`generation_kwargs` may use transformers' names or vLLM's, and overrides the config's own fields."""
    args = trainer.args
    given = dict(args.generation_kwargs or {})
    served = (*_OWN_NAMES, *_RENAMED, *_TRANSLATED)
    if refused := [name for name in given if name not in (*served, *_WITHOUT_BEARING)]:
        raise ConfigError(f"generation_kwargs has {refused}, which the engine does not serve; it has {sorted(served)}")
    for name, own in _RENAMED.items():
        if name in given and own in given:
            raise ConfigError(f"generation_kwargs has both {name!r} and {own!r}, which mean the same")

    fields = {name: getattr(args, name) for name in _CONFIG_FIELDS} | {"max_tokens": args.max_completion_length}
    fields |= {_RENAMED.get(name, name): value for name, value in given.items() if name in (*_OWN_NAMES, *_RENAMED)}
    if given.get("do_sample") is False:
        fields["temperature"] = 0.0
    try:
        params = SamplingParams(**{name: value for name, value in fields.items() if value is not None})
        ends = [] if params.ignore_eos else _as_list(given.get("eos_token_id", trainer.eos_token_ids))
        banned = dict.fromkeys(_as_list(given.get("suppress_tokens")), -math.inf)
        # The checkpoint's EOS ids are ignored, since TRL takes a sample that ends on any but its own for truncated.
        params = dataclasses.replace(
            params,
            ignore_eos=True,
            stop_token_ids=[*ends, *params.stop_token_ids],
            logit_bias={**(params.logit_bias or {}), **banned},
        )
    except InvalidRequestError as error:
        raise ConfigError(f"the trainer's sampling settings cannot be served: {error}") from None
    if args.vllm_importance_sampling_correction and params.temperature != args.temperature:
        raise ConfigError(
            f"generation_kwargs samples at temperature {params.temperature}, but the trainer's logprobs use "
            f"{args.temperature}; set GRPOConfig's temperature instead, or vllm_importance_sampling_correction=False"
        )
    replay = args.vllm_importance_sampling_correction and _replayable(params)
    return dataclasses.replace(params, return_kept_ids=replay)


def _as_list(ids: Any) -> list[int]:
    return [token for token in (ids if isinstance(ids, list | tuple | range) else [ids]) if token is not None]


def _replayable(params: SamplingParams) -> bool:
    """Whether the kept ids are few, and are all that the trainer needs to rebuild the sampler's distribution."""
    biased = any(map(math.isfinite, (params.logit_bias or {}).values()))
    return params.top_k > 0 and params.temperature > 0 and not (_is_penalised(params) or biased)


def _is_penalised(params: SamplingParams) -> bool:
    return (params.repetition_penalty, params.presence_penalty, params.frequency_penalty) != (1, 0, 0)
