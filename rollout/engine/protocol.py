"""What clients and the core say to each other. Token ids and logprobs travel as compact arrays."""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..errors import RolloutError
from ..weights.manifest import Manifest
from ..weights.settings import Settings
from .params import SamplingParams


class Start(NamedTuple):
    """Where a sample begins."""

    key: int
    """Seeds its randomness."""
    tokens: array
    """What it had generated before it was resumed."""


class Request(NamedTuple):
    id: tuple[str, int]
    """The id of the link that sent it, and its number there."""
    prompt: array
    params: SamplingParams
    max_length: int
    starts: list[Start]
    scoring: bool = False
    """Asks for the logprobs of the prompt, and for no new tokens."""
    moved: bool = False
    """Whether it comes from a replica that was serving when it got the request, and has been lost since."""


def front_end_of(link_id: str) -> str:
    return link_id.partition("/")[0]


def cost(request: Any) -> int:
    """The most tokens that a `Request`, or a `Job` that will be one, can have computed."""
    return len(request.prompt) + len(request.starts) * (request.max_length - len(request.prompt))


@dataclass(slots=True)
class Sample:
    """The new tokens of one sample. When scoring, only `logprobs` is filled."""

    tokens: array = field(default_factory=lambda: array("i"))
    logprobs: array = field(default_factory=lambda: array("f"))
    sampler_logprobs: array = field(default_factory=lambda: array("f"))
    versions: array = field(default_factory=lambda: array("q"))
    top: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    kept: list[np.ndarray] = field(default_factory=list)
    candidate_bytes: int = 0
    """What `top` and `kept` will take in the caller."""
    routes: array = field(default_factory=lambda: array("h"))
    """The experts of the first `routed_tokens` tokens, the prompt's included."""
    routed_tokens: int = 0
    finish_reason: str = ""
    stop_reason: int | str | None = None


class Outcome(NamedTuple):
    id: tuple[str, int]
    result: list[Sample] | RolloutError


class Add(NamedTuple):
    request: Request


class Abort(NamedTuple):
    id: tuple[str, int]


class Pause(NamedTuple):
    """Stop between two steps, and hold back later requests until `Resume`."""

    running: str
    txn_id: str


class Resume(NamedTuple):
    version: int | None = None
    """The version of new weights, or None if there are none."""
    not_ready_reason: str | None = None
    """Why the weights cannot be used, if they cannot."""


class Sleep(NamedTuple):
    """The memory has been given back, during a pause that this ends."""

    running: str
    not_ready_reason: str | None


class Wake(NamedTuple):
    pass


class Close(NamedTuple):
    pass


Command = Add | Abort | Pause | Resume | Sleep | Wake | Close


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
    """What a client must know of the model."""

    manifest: Manifest
    settings: Settings
    vocab_size: int
    max_model_len: int
    context_limit: int
    """The length that the user chose, or else the model's. `max_model_len` is less if the KV cache holds less."""
    eos_ids: frozenset[int]
    tokenizer: Any
    seed: int | None
    route_shape: tuple[int, int]
    """How many layers have experts, and how many of them a token goes to in each."""


class Status(NamedTuple):
    """What a replica says of itself with every answer."""

    serving: bool
    epoch: int
    """The last commit that it took part in."""
    load: int
    """The cost of the other clients' open requests."""
    roll_calls: int
    """When this grows, a client moves its requests off any replica that is lost, before it collects again."""


class Handshake(NamedTuple):
    workers: list[WorkerInfo]
    model: ModelInfo
    version: int
    latest_epoch: int
    has_weights: bool
    """Whether it has weights to serve, now or when it wakes."""
    restarted: bool
    status: Status
