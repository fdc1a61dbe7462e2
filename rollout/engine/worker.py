"""One replica: builds the engine on a device, and answers the calls of any number of front ends."""

import os
import socket
import threading
import uuid
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..errors import ConfigError
from ..weight_sync.deadline import in_thread
from ..weight_sync.manifest import Manifest
from ..weight_sync.transports import Endpoint
from .checkpoint import Checkpoint, eos_token_ids, load_config, load_tokenizer
from .core import Core
from .ledger import Ledger
from .loaders import LoadContext, load_weights
from .mapper import Weights
from .messages import Command, Outcome
from .models.decoder import Decoder, layout
from .models.spec import ModelSpec, rotary_table
from .options import DTYPES, Options
from .runner import Runner
from .scheduler import Scheduler
from .sizing import plan_limits
from .stream import Stream
from .updates import Updates


@dataclass(frozen=True)
class WorkerInfo:
    """Where a worker runs, as it sees it. `node` is a Ray node id, or the host's name for an `Engine`."""

    replica: int
    rank: int
    node: str
    pid: int
    device: str
    uuid: str | None


class ModelInfo(NamedTuple):
    """What a front end must know of the model."""

    manifest: Manifest
    vocab_size: int
    max_model_len: int
    eos_ids: frozenset[int]
    tokenizer: Any
    seed: int | None


class Greeting(NamedTuple):
    id: str
    info: WorkerInfo
    endpoint: Endpoint
    model: ModelInfo
    version: int
    earlier_handles: int
    """How many handles of the caller's trainer rank came before this one."""


class Worker:
    def __init__(self, options: Options, device: torch.device, node: str | None = None) -> None:
        checkpoint = Checkpoint(options.model, options.revision)
        config = load_config(checkpoint, options.config)
        spec = ModelSpec.from_config(config)
        dtype = _choose_dtype(options.dtype, config, device)
        if device.type == "cuda" and any(size % 8 for size in (spec.hidden_size, spec.mlp_size, spec.head_dim)):
            raise ConfigError("on a GPU, hidden_size, intermediate_size and head_dim must be multiples of 8")
        tokenizer = load_tokenizer(checkpoint, options)
        token_limit = min(max(tokenizer.get_vocab().values()) + 1, spec.vocab_size) if tokenizer else spec.vocab_size
        eos_ids = eos_token_ids(checkpoint, config, tokenizer)
        plan = layout(spec)
        limits = plan_limits(spec, dtype, sum(plan.sizes(dtype)), device, options)

        stream = Stream(device)
        with stream.active():
            self.weights = Weights(plan, dtype, device)
            if options.loader != "empty":
                context = LoadContext(options.model, config, device, dtype, 0, 1, options.loader_options or {})
                load_weights(options.loader, checkpoint, context, self.weights)
            cos_sin = rotary_table(config, spec.head_dim, limits.max_length).to(device)
            runner = Runner(Decoder(spec, self.weights.stored, cos_sin), dtype, limits, token_limit, stream)

        self._id, self._endpoint = uuid.uuid4().hex, Endpoint.of(device)
        self.info = WorkerInfo(0, 0, node or socket.gethostname(), os.getpid(), str(device), self._endpoint.gpu)
        self._model = ModelInfo(
            self.weights.manifest, spec.vocab_size, limits.max_length, eos_ids, tokenizer, options.seed
        )
        self._handles: Counter[int] = Counter()
        self._mail: dict[str, list[Outcome]] = {}
        self._mail_changed = threading.Condition()
        scheduler = Scheduler(limits)
        doubt = (
            "the engine has no weights yet (loader='empty'); call update_weights" if options.loader == "empty" else None
        )
        self.core = Core(scheduler, runner, Ledger(scheduler, tokenizer, eos_ids), stream, self._deliver, doubt)
        self._updates = Updates(self.core, self.weights, stream)

    def call(self, method: str, *args: Any) -> Future:
        """Start a method of this class or of `Updates`."""
        return in_thread(getattr(self if hasattr(self, method) else self._updates, method), *args)

    def greet(self, handle: str, rank: int, with_tokenizer: bool) -> Greeting:
        with self._mail_changed:
            self._mail[handle] = []
            earlier = self._handles[rank]
            self._handles[rank] += 1
        model = self._model if with_tokenizer else self._model._replace(tokenizer=None)
        return Greeting(self._id, self.info, self._endpoint, model, self._updates.version, earlier)

    def post(self, commands: list[Command]) -> None:
        self.core.post(commands)

    def collect(self, handle: str, patience: float) -> list[Outcome]:
        """The handle's answered requests, waiting a little for the first. An empty answer shows that all is well."""
        with self._mail_changed:
            if not self._mail.get(handle):
                self.core.check_alive()
                self._mail_changed.wait(patience)
            mail = self._mail.get(handle, [])
            outcomes = mail.copy()
            mail.clear()
        return outcomes

    def leave(self, handle: str, aborts: list[Command]) -> None:
        with self._mail_changed:
            self._mail.pop(handle, None)
            self._mail_changed.notify_all()
        self.core.post(aborts)

    def stats(self) -> dict[str, float]:
        self.core.check_alive()
        return self.core.stats() | self._updates.stats | {"weight_version": self._updates.version}

    def close(self) -> None:
        self._updates.close()
        if self.core.close():
            self.weights.arena.unmap()

    def _deliver(self, outcomes: list[Outcome]) -> None:
        with self._mail_changed:
            for outcome in outcomes:
                self._mail.get(outcome.id[0], []).append(outcome)
            self._mail_changed.notify_all()


def _choose_dtype(asked: str | torch.dtype, config: Any, device: torch.device) -> torch.dtype:
    if asked != "auto":
        return DTYPES[asked] if isinstance(asked, str) else asked
    return config.dtype if device.type == "cuda" and config.dtype in DTYPES.values() else torch.float32
