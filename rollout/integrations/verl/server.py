"""The Ray actor that verl's agent loop calls. It owns the pool of one of verl's replicas."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tokenizer import normalize_token_ids
from verl.workers.config import HFModelConfig
from verl.workers.rollout.replica import RolloutMode, TokenOutput

from ...cluster.placement import Device
from ...errors import InvalidRequestError
from ...pool import RolloutPool
from .sampling import Sampler, rejected, teacher_output
from .settings import pool_options, sleeps, timeout_of

_SCORING_THREADS = 256


def server_name(replica_rank: int) -> str:
    """The policy's servers are named actors, since verl gives its workers no handle on them."""
    return f"rollout_server_{replica_rank}"


class ReplicaServer:
    """Requests wait here while verl has paused the replica or put it to sleep. All methods run on one event loop."""

    def __init__(self, config: Any, mode: RolloutMode, replica_rank: int, is_teacher: bool) -> None:
        self._config, self._mode, self._replica_rank, self._is_teacher = config, mode, replica_rank, is_teacher
        self._version = 0
        self._paused = self._rejecting = self._asleep = False
        self._changed = asyncio.Event()
        self._running: set[asyncio.Future] = set()
        self._scoring = ThreadPoolExecutor(_SCORING_THREADS)

    async def start(self, model_config: Any, devices: list[Device]) -> None:
        model_config = omega_conf_to_dataclass(model_config, HFModelConfig)  # here, since it copies files to this node
        options = pool_options(self._config, model_config)
        self._pool = await asyncio.to_thread(RolloutPool, model_config.local_path, devices=devices, **options)
        self._sampler = Sampler(self._config, model_config, self._replica_rank)

    async def pool(self) -> RolloutPool:
        return self._pool

    async def weights_updated(self, version: int) -> None:
        self._version = version
        if not self._config.disable_log_stats:
            print(f"replica {self._replica_rank}: {await asyncio.to_thread(self._pool.stats)}", flush=True)

    async def generate(
        self,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        request_id: str,
        image_data: Any = None,
        video_data: Any = None,
        audio_data: Any = None,
        mm_processor_kwargs: Any = None,
    ) -> TokenOutput:
        for name, data in (("image_data", image_data), ("video_data", video_data), ("audio_data", audio_data)):
            if data is not None and len(data):
                raise InvalidRequestError(f"the request has {name}, but the engine takes only text")
        while self._paused or self._asleep:
            if self._rejecting:
                return rejected(self._version)
            await self._changed.wait()
        # Nothing is awaited from here until the request is in `_running`, so no pause can miss it.
        prompt = normalize_token_ids(prompt_ids)
        if self._is_teacher and sampling_params.get("prompt_logprobs") == 0:
            (logprobs,) = await self._track(self._scoring.submit(self._pool.score, [prompt]))
            return teacher_output(prompt, logprobs)
        params = self._sampler.params(prompt, sampling_params, request_id, self._version)
        output = await self._track(self._pool.submit(prompt, params))
        return self._sampler.token_output(output, bool(sampling_params.get("logprobs")), self._version)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        self._paused, self._rejecting = True, reject_request
        self._notify()
        self._pool.abort_all()
        await self._drain()

    async def resume_generation(self) -> None:
        self._paused = self._rejecting = False
        self._notify()

    async def sleep(self) -> None:
        """A replica on GPUs of its own stays awake. Only a teacher keeps its weights, since no update follows."""
        if self._mode != RolloutMode.STANDALONE:
            await self._sleep(keep_weights=self._mode == RolloutMode.COLOCATED)

    async def wake_up(self) -> None:
        if self._asleep:
            await asyncio.to_thread(self._pool.wake_up, timeout=timeout_of(self._config))
            self._asleep = False
            self._notify()

    async def release_kv_cache(self) -> None:
        """Makes room for the buffers of verl's checkpoint engine, which is about to bring all the weights."""
        if self._mode != RolloutMode.COLOCATED:
            await self._sleep(keep_weights=False)

    async def resume_kv_cache(self) -> None:
        if self._mode != RolloutMode.COLOCATED:
            await self.wake_up()

    async def clear_kv_cache(self) -> None:
        """There is nothing to do: pages from before an update are never reused."""

    async def start_profile(self, **_: Any) -> None:
        """verl calls this whenever it profiles the trainer. A profile of the engine is refused at the start."""

    async def stop_profile(self) -> None:
        """See `start_profile`."""

    async def _sleep(self, keep_weights: bool) -> None:
        if sleeps(self._config):
            self._asleep = True
            await self._drain()
            await asyncio.to_thread(self._pool.sleep, keep_weights, timeout=timeout_of(self._config))

    def _track(self, started: Any) -> asyncio.Future:
        self._running.add(future := asyncio.wrap_future(started))
        future.add_done_callback(self._running.discard)
        return future

    async def _drain(self) -> None:
        if self._running:
            await asyncio.wait(self._running)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
