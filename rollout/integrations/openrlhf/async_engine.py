"""What OpenRLHF's own actor holds in place of vLLM's engine."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, Self

import torch

from ...common import validate
from ...common.deadline import in_thread
from ...errors import ConfigError
from .feed import WeightFeed
from .groups import CommunicatorGroup, RayGroup
from .outputs import RequestOutput, as_vllm_output
from .replica import Replica, await_replica, start_replica
from .requests import translate_params, translate_prompt
from .stand_in import engine_options


class AsyncEngineArgs:
    """OpenRLHF's options for vLLM, with the command's own on top."""

    def __init__(
        self, model: str, logprobs_mode: str = "processed_logprobs", max_logprobs: int = 1, **options: Any
    ) -> None:
        validate.known(ConfigError, "logprobs_mode", [logprobs_mode], ["processed_logprobs"])
        validate.integer(ConfigError, "max_logprobs", max_logprobs, 0, 1)
        self.model, self.options = model, options | engine_options()
        if options.get("distributed_executor_backend") == "ray":  # OpenRLHF passes the bundles as vLLM reads them
            self.options["bundle_indices"] = list(map(int, os.environ["VLLM_RAY_BUNDLE_INDICES"].split(",")))
            self.options["num_gpus"] = float(os.environ["VLLM_RAY_PER_WORKER_GPUS"])


class AsyncLLMEngine:
    """`generate` may be called from any event loop, as an agent that runs a server of its own does."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._engine, self._extension = replica, replica.engine, WorkerExtension(replica)
        self._unfinished: set[Any] = set()
        self.output_processor = self
        """Where OpenRLHF looks for `get_num_unfinished_requests`."""

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        return cls(await_replica(start_replica(engine_args.model, **engine_args.options)))

    async def generate(self, prompt: Any, sampling_params: Any, request_id: str) -> AsyncIterator[RequestOutput]:
        """It yields only the finished output. Cancelling it ends the request."""
        settings = translate_params(sampling_params)
        self._unfinished.add(future := self._engine.submit(translate_prompt(prompt), settings.params))
        try:
            output = await future
        finally:
            self._unfinished.discard(future)
        yield as_vllm_output(output, request_id, settings, self._replica.texts)

    def get_num_unfinished_requests(self) -> int:
        return len(self._unfinished)

    async def collective_rpc(self, method: str, args: Sequence[Any] = ()) -> None:
        methods = ("init_process_group", "update_weight", "update_weight_cuda_ipc")
        validate.known(ConfigError, "method of collective_rpc", [method], methods)
        await _off_loop(getattr(self._extension, method), *args)

    async def reset_prefix_cache(self) -> None:
        """OpenRLHF calls this with each update, and an update empties the prefix cache anyway."""

    async def pause_generation(self, mode: str) -> None:
        """As in vLLM, the requests that are kept compute their keys and values again."""
        validate.known(ConfigError, "mode of a pause", [mode], ["keep"])
        await _off_loop(self._engine.pause_generation, clear_cache=True)

    async def resume_generation(self) -> None:
        await _off_loop(self._engine.resume_generation)

    async def sleep(self, level: int = 1) -> None:
        await _off_loop(self._replica.sleep, level)

    async def wake_up(self, tags: Sequence[str]) -> None:
        """The weights need no wake of their own: an update takes their memory while the rest stays asleep."""
        validate.known(ConfigError, "tag", tags, ("weights", "kv_cache"))
        if "kv_cache" in tags:
            await _off_loop(self._engine.wake_up, timeout=self._replica.timeout)

    async def is_sleeping(self) -> bool:
        return bool((await _off_loop(self._engine.stats))["sleeping_replicas"])


class WorkerExtension:
    """In place of the methods that OpenRLHF adds to vLLM's workers. It waits for each call before it makes the next."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._feed: WeightFeed | None = None

    def init_process_group(
        self, host: str, port: int, rank: int, size: int, name: str, backend: str, use_ray: bool
    ) -> None:
        self._replica.join(RayGroup if use_ray else CommunicatorGroup, host, port, rank, size, name, backend)

    def update_weight(self, name: str, dtype: torch.dtype, shape: Sequence[int], last: bool) -> None:
        """OpenRLHF calls `last` `empty_cache`, and sets it on an update's last weight."""
        self._take(name, partial(self._replica.members.receive, name, dtype, shape), last)

    def update_weight_cuda_ipc(self, name: str, dtype: torch.dtype, shape: Any, handles: Any, last: bool) -> None:
        self._take(name, partial(self._replica.members.open, name, handles), last)

    def _take(self, name: str, fetch: Callable[[], torch.Tensor], last: bool) -> None:
        """A failed feed stays until the last weight, or the rest would make up an update of their own."""
        # The update is partial, since OpenRLHF sends no buffers, and some models keep weights in them.
        feed = self._feed or WeightFeed(self._replica.engine, self._replica.timeout, running="keep", partial=True)
        self._feed = None if last else feed
        try:
            feed.give(name, fetch())
            if last:
                feed.end()
                feed.call.result()
        except Exception as error:
            feed.end(error)
            raise
        finally:
            self._replica.finish_reading(last)


async def _off_loop(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """On a thread of its own, since reward functions may fill the loop's executor."""
    return await asyncio.wrap_future(in_thread(partial(function, *args, **kwargs)))
