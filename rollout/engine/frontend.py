"""The methods of `Engine` and `RolloutPool`, which differ only in where their replicas run."""

import dataclasses
import uuid
from collections.abc import Mapping
from concurrent import futures
from typing import Any, Self

import torch
from torch import distributed as dist
from tqdm.auto import tqdm

from ..errors import ConfigError, NotReadyError, RolloutError
from ..weight_sync.deadline import Deadline, Replica
from ..weight_sync.sender import Receiver, Sender, UpdateReport
from . import checks, stats
from .dispatch import Dispatcher, RequestFuture
from .jobs import Job, Jobs
from .link import answer
from .outputs import RequestOutput
from .params import SamplingParams
from .prompts import as_batch
from .worker import Greeting, WorkerInfo

LOOPBACK = "127.0.0.1"
Params = SamplingParams | Mapping[str, Any]


class Connection:
    """What one handle holds of its replicas."""

    def __init__(self, replicas: list[Replica], node: str | None = None, address: str = LOOPBACK) -> None:
        """`node` and `address` are this process's in Ray. With no node, the one replica lives in this process."""
        handle = uuid.uuid4().hex
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        calls = [replica.call("greet", handle, rank, i == 0) for i, replica in enumerate(replicas)]
        greetings: list[Greeting] = [answer(call) for call in calls]
        first = greetings[0]
        for i, other in enumerate(greetings):
            if other.model.manifest != first.model.manifest:
                raise ConfigError(f"replica {i} has another model or dtype than replica 0")
        self.model = first.model._replace(max_model_len=min(greeting.model.max_model_len for greeting in greetings))
        self.workers = [dataclasses.replace(greeting.info, replica=i) for i, greeting in enumerate(greetings)]
        self.known_version = first.version
        self.jobs = Jobs(self.model, (rank, first.earlier_handles))
        local_device = None if node else torch.device(first.info.device)
        host = LOOPBACK if all(worker.node == node for worker in self.workers) else address
        receivers = [
            Receiver(replica, greeting.id, greeting.endpoint, local_device)
            for replica, greeting in zip(replicas, greetings, strict=True)
        ]
        self.sender = Sender(self.model.manifest, receivers, host)
        self.dispatcher = Dispatcher(replicas, handle)

    def close(self) -> None:
        self.sender.close()
        futures.wait(self.dispatcher.close(NotReadyError("the engine has been closed")), timeout=2)


class Frontend:
    """All methods are safe to call from any thread."""

    def _connection(self) -> Connection:
        """Raises `NotReadyError` once closed."""
        raise NotImplementedError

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
        own = self._connection()
        jobs = own.jobs.for_prompts(as_batch(prompts), params, chat_template_kwargs, own.known_version)
        return self._run(jobs, "prompt", progress)

    def submit(
        self, prompt: Any, params: Params | None = None, *, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> RequestFuture:
        """Start one prompt. The future gives its `RequestOutput`; it can be awaited, aborted or cancelled."""
        own = self._connection()
        jobs = own.jobs.for_prompts([prompt], [params], chat_template_kwargs, own.known_version)
        return own.dispatcher.dispatch(jobs, self)[0]

    def resume(self, output: RequestOutput) -> RequestFuture:
        """Like `submit`, continuing the aborted samples of an output from any engine with this model."""
        own = self._connection()
        return own.dispatcher.dispatch([own.jobs.for_resuming(output)], self)[0]

    def score(self, sequences: Any, *, temperature: float = 1.0) -> list[list[float]]:
        """For each sequence, the logprob of every token but the first."""
        return self._run(self._connection().jobs.for_scoring(sequences, temperature), "sequence", progress=False)

    def update_weights(
        self,
        source: Any,
        *,
        version: int | None = None,
        running: str = "wait",
        partial: bool = False,
        group: dist.ProcessGroup | None = None,
        timeout: float = 600.0,
    ) -> UpdateReport:
        """Write new weights in place, from a module, a DeepSpeed engine, a mapping or `(name, tensor)` pairs.

        `running` says what becomes of earlier requests: `"wait"` finishes them first, `"keep"` lets them go on under
        the new weights, and `"abort"` ends them. All ranks of `group` make this call together; a DeepSpeed or DDP
        source implies its group. `timeout` is in seconds, and covers the whole call.
        """
        checks.known(ConfigError, "value of running", [running], ("wait", "keep", "abort"))
        version = None if version is None else checks.integer(ConfigError, "version", version, -(2**62), 2**62)
        partial = checks.boolean(ConfigError, "partial", partial)
        deadline = Deadline(checks.real(ConfigError, "timeout", timeout, 0, 1e6, above=True))
        if not isinstance(group, dist.ProcessGroup | None):
            raise ConfigError(f"group must be a torch process group that holds this rank, but is {group!r}")
        own = self._connection()
        for link in own.dispatcher.links:
            link.flush()
        report = own.sender.update(source, version, running, partial, group, deadline)
        own.known_version = report.version
        return report

    def stats(self) -> dict[str, float]:
        """Counters since the start and the present load, over all replicas. docs/api.md lists them."""
        calls = [link.replica.call("stats") for link in self._connection().dispatcher.links]
        return stats.combine([answer(call) for call in calls])

    def workers(self) -> list[WorkerInfo]:
        return list(self._connection().workers)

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

    def _run(self, jobs: list[Job], kind: str, progress: bool) -> list[Any]:
        dispatcher = self._connection().dispatcher
        dispatcher.refuse_to_block_a_link()
        started = dispatcher.dispatch(jobs, self)
        try:
            ended = futures.as_completed(started)
            for future in tqdm(ended, total=len(started), unit=kind) if progress else ended:
                if isinstance(error := future.exception(), RolloutError):
                    raise type(error)(f"{kind} {started.index(future)}: {error}") from error.__cause__
            return [future.result() for future in started]
        except BaseException:  # Ctrl-C too
            for future in started:
                future.cancel()
            raise
