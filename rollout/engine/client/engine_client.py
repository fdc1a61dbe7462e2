"""The methods of `Engine` and `RolloutPool`, which differ only in where their replicas run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self

import numpy as np
from torch import distributed as dist
from torch import nn

from ...common import validate
from ...common.deadline import Deadline
from ...common.failures import BadWeightError
from ...distributed.rank_sync import RankSync
from ...errors import ConfigError, NotReadyError, RolloutError
from ...weight_sync.modules import implied_group
from ...weight_sync.sender import UpdateArgs, UpdateReport
from ...weight_sync.transaction import Sleep, Wake
from ..outputs import RequestOutput
from ..params import SamplingParams
from ..protocol import WorkerInfo
from .future import RequestFuture, gather
from .input_processor import Job
from .prompts import as_batch
from .session import ClientSession
from .stream import RequestStream
from .stream_buffer import StreamBuffer

Params = SamplingParams | Mapping[str, Any]
TIMEOUT = 600.0


class EngineClient:
    """All methods are safe to call from any thread."""

    _aborts = 0
    """Counts the calls of `abort_all`. Only `_starter` reads it."""

    def _open_connection(self) -> ClientSession:
        """Raises `NotReadyError` once closed."""
        raise NotImplementedError

    def _connection(self) -> ClientSession:
        if (session := self._open_connection()).forked:
            raise NotReadyError("an engine's threads do not survive a fork; spawn the child, with a pickled pool")
        return session

    def close(self) -> None:
        """Free everything. Requests under way fail with `NotReadyError`. It may be called again."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompts: Any,
        params: Params | list[Params] | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool = False,
    ) -> list[RequestOutput]:
        """One output per prompt, in order. A prompt is a string, token ids or chat messages.

        `params` is one for all prompts, or a list with one each. All are checked before any runs.
        """
        start, dispatcher = self._starter(), self._connection().dispatcher
        dispatcher.refuse_to_block_a_collector()
        started = start(self._prompt_jobs(as_batch(prompts), params, chat_template_kwargs))
        return gather(started, "prompt", dispatcher.counts if progress else None)

    def submit(
        self, prompt: Any, params: Params | None = None, *, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> RequestFuture[RequestOutput]:
        """Start one prompt. The future gives its `RequestOutput`; it can be awaited, aborted or cancelled."""
        start = self._starter()
        return start(self._prompt_jobs([prompt], [params], chat_template_kwargs))[0]

    def stream(
        self, prompt: Any, params: Params | None = None, *, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> RequestStream:
        """Start one prompt, and iterate over its samples' `Delta`s as they come, with `for` or `async for`.

        Closing the stream aborts the request. Its `result()` is the `RequestOutput`.
        """
        start, session = self._starter(), self._connection()
        (job,) = self._prompt_jobs([prompt], [params], chat_template_kwargs)
        buffer, texts = StreamBuffer(len(job.starts)), session.inputs.outputs.delta_texts(job.prompt, job.params)
        (future,) = start([job._replace(stream=buffer)])
        return RequestStream(future, buffer, texts, session.dispatcher.refuse_to_block_a_collector)

    def abort_all(self) -> None:
        """Abort every request that this handle has under way, as `abort` on each future would. Scoring goes on."""
        self._aborts += 1
        self._connection().dispatcher.abort_all()

    def resume(self, output: RequestOutput) -> RequestFuture[RequestOutput]:
        """Like `submit`, continuing the aborted samples of an output from any engine with this model."""
        start = self._starter()
        return start([self._connection().inputs.for_resuming(output)])[0]

    def score(self, sequences: Any, *, temperature: float = 1.0) -> list[list[float]]:
        """For each sequence, the logprob of every token but the first."""
        self._connection().dispatcher.refuse_to_block_a_collector()
        return gather(self._start_scoring(sequences, temperature), "sequence")

    def score_top_k(self, sequences: Any, k: int, *, temperature: float = 1.0) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each sequence, the ids and the logprobs of the `k` likeliest tokens in place of each but the first.

        Both are `[length - 1, k]`, with the likeliest first.
        """
        self._connection().dispatcher.refuse_to_block_a_collector()
        return gather(self._start_top_k_scoring(sequences, k, temperature), "sequence")

    def update_weights(
        self,
        source: Any,
        *,
        version: int | None = None,
        running: str = "wait",
        partial: bool = False,
        keep_cache: bool = False,
        allow_inexact: bool = False,
        group: dist.ProcessGroup | None = None,
        timeout: float = TIMEOUT,
    ) -> UpdateReport:
        """Write new weights in place, from a trainer's module or engine, a mapping or `(name, tensor)` pairs.

        `running` says what becomes of earlier requests: `"wait"` finishes them first, `"keep"` lets them go on under
        the new weights, and `"abort"` ends them. All ranks of `group` make this call together; a DDP, DeepSpeed or
        FSDP source implies its group. `timeout` is in seconds, and covers the whole call. With `keep_cache`, what
        the old weights have cached stays in use. On a GPU, an aligned module whose logprobs would differ from the
        engine's is refused, unless `allow_inexact`.
        """
        with failing_together(lambda: group or (isinstance(source, nn.Module) and implied_group(source)), timeout):
            _check_running(running)
            version = None if version is None else validate.integer(ConfigError, "version", version, -(2**62), 2**62)
            flags = (
                validate.boolean(ConfigError, "partial", partial),
                validate.boolean(ConfigError, "keep_cache", keep_cache),
                validate.boolean(ConfigError, "allow_inexact", allow_inexact),
            )
            args = UpdateArgs(version, running, *flags, _deadline(timeout))
            check_group(group)
            session = self._connection()
        return session.update(source, args, group)

    def sleep(
        self,
        keep_weights: bool = True,
        *,
        running: str = "wait",
        group: dist.ProcessGroup | None = None,
        timeout: float = TIMEOUT,
    ) -> None:
        """Give the device's memory back. Until `wake_up`, requests raise `NotReadyError`, but updates work.

        The weights are kept in host memory; without `keep_weights`, generating needs a full update first. With
        `running="keep"`, earlier requests go on after the sleep. The other arguments are as for `update_weights`.
        """
        check_group(group)
        with failing_together(lambda: group, timeout):
            _check_running(running)
            change = Sleep(running, validate.boolean(ConfigError, "keep_weights", keep_weights))
            deadline, session = _deadline(timeout), self._connection()
        session.sleep_or_wake(change, group, deadline)

    def wake_up(self, *, group: dist.ProcessGroup | None = None, timeout: float = TIMEOUT) -> None:
        """Take the memory again. If any worker lacks it, this raises `PlacementError`, and all stay asleep."""
        check_group(group)
        with failing_together(lambda: group, timeout):
            deadline, session = _deadline(timeout), self._connection()
        session.sleep_or_wake(Wake(), group, deadline)

    def pause_generation(self, *, clear_cache: bool = False) -> None:
        """Stop the replicas between two steps, until this handle calls `resume_generation` or closes.

        Requests wait meanwhile, so an update or a sleep needs `running="keep"` or `"abort"`. With `clear_cache`, the
        prefix cache is emptied, and unfinished requests compute their keys and values again when they go on.
        """
        clear_cache = validate.boolean(ConfigError, "clear_cache", clear_cache)
        (session := self._connection()).freeze(True)
        if clear_cache:
            session.clear_cache(preempt=True)

    def resume_generation(self) -> None:
        """End this handle's pause, if it has one."""
        self._connection().freeze(False)

    def stats(self) -> dict[str, float]:
        """Counters since the start and the present load, over all replicas. docs/api.md lists them."""
        return self._connection().stats()

    def replica_stats(self) -> dict[int, dict[str, float]]:
        """The same for each replica that is alive, by its number."""
        return self._connection().replica_stats()

    def workers(self) -> list[WorkerInfo]:
        """Those of the replicas that answer, by replica and then by rank."""
        return self._connection().workers()

    @property
    def weight_version(self) -> int:
        """0 as loaded, and one more per update unless the update names a version."""
        return int(self.stats()["weight_version"])

    @property
    def tokenizer(self) -> Any:
        return self._connection().model.tokenizer

    @property
    def max_model_len(self) -> int:
        return self._connection().model.max_model_len

    def _prompt_jobs(self, prompts: list[Any], params: Any, template_kwargs: Any) -> list[Job]:
        session = self._connection()
        return session.inputs.for_prompts(prompts, params, template_kwargs, session.dispatcher.queued_samples)

    def _start_scoring(self, sequences: Any, temperature: float) -> list[RequestFuture]:
        session = self._connection()
        return self._start(session.inputs.for_scoring(sequences, temperature, session.dispatcher.queued_samples))

    def _start_top_k_scoring(self, sequences: Any, k: int, temperature: float) -> list[RequestFuture]:
        session = self._connection()
        inputs, queued = session.inputs, session.dispatcher.queued_samples
        return self._start(inputs.for_scoring(sequences, temperature, queued, inputs.check_k(k)))

    def _starter(self) -> Callable[[list[Job]], list[RequestFuture]]:
        """A `_start` whose jobs any `abort_all` from now on aborts. Take it first: checking the input can take long."""
        aborts = self._aborts
        return lambda jobs: self._start(jobs, lambda: aborts != self._aborts)

    def _start(self, jobs: list[Job], is_aborted: Callable[[], bool] = lambda: False) -> list[RequestFuture]:
        session = self._connection()
        session.require_one_version()
        return session.dispatcher.dispatch(jobs, self, is_aborted)


def _check_running(running: Any) -> None:
    validate.known(ConfigError, "value of running", [running], ("wait", "keep", "abort"))


def _deadline(timeout: Any) -> Deadline:
    return Deadline(validate.seconds(ConfigError, "timeout", timeout))


def check_group(group: Any) -> None:
    if not isinstance(group, dist.ProcessGroup | None):
        raise ConfigError(f"group must be a torch process group that holds this rank, but is {group!r}")


@contextmanager
def failing_together(find_group: Callable[[], Any], timeout: Any) -> Iterator[None]:
    """For what a rank checks on its own. The other ranks get its error in their first common step."""
    try:
        yield
    except RolloutError as error:
        group, seconds = None, TIMEOUT
        with suppress(BadWeightError):
            group = find_group()
        with suppress(ConfigError):
            seconds = validate.seconds(ConfigError, "timeout", timeout)
        if not isinstance(group, dist.ProcessGroup):
            raise

        def fail(error: RolloutError = error) -> None:
            raise error

        RankSync(group, "a call with a bad argument", Deadline(seconds)).hold(fail)
