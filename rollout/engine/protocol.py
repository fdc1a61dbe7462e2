"""What clients, workers and the step loop say to each other. Token ids and logprobs travel as compact arrays.

Each `Engine` or `RolloutPool` object has one session, and a session has one client for each replica.
"""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import RolloutError
from ..weight_sync.replica_state import ReplicaState
from ..weight_sync.transaction import Change
from ..weights.arithmetic import Arithmetic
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
    """The id of the client that sent it, and its number there."""
    prompt: array
    params: SamplingParams
    max_length: int
    starts: list[Start]
    scoring: bool = False
    """Asks for no new tokens, but for the prompt's logprobs, or for its `params.top_logprobs` likeliest tokens."""
    moved: bool = False
    """Whether it comes from a replica that was serving when it got the request, and has been lost since."""
    streamed: bool = False
    """Asks for a `Progress` after every step. Its `Outcome` then has only what came after the last of them."""


def session_of(client_id: str) -> str:
    return client_id.partition("/")[0]


def cost(request: Any) -> int:
    """The most tokens that a `Request`, or a `Job` that will be one, can have computed."""
    return len(request.prompt) + len(request.starts) * (request.max_length - len(request.prompt))


@dataclass(slots=True)
class Sample:
    """The new tokens of one sample. Scoring fills only `logprobs`, or else `top`, with an entry for each chunk."""

    tokens: array = field(default_factory=lambda: array("i"))
    logprobs: array = field(default_factory=lambda: array("f"))
    sampler_logprobs: array = field(default_factory=lambda: array("f"))
    versions: array = field(default_factory=lambda: array("q"))
    top: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    kept: list[np.ndarray] = field(default_factory=list)
    candidate_bytes: int = 0
    """What `top` and `kept` will take in the caller."""
    routes: array = field(default_factory=lambda: array("h"))
    """The experts of the first `routed_tokens` tokens, the prompt's included. A part has only the last of those."""
    routed_tokens: int = 0
    route_width: int = 0
    """How many of `routes` each token has."""
    finish_reason: str = ""
    stop_reason: int | str | None = None
    error: RolloutError | None = None
    """Why it has failed, if it has. The request's other samples go on."""

    def since(self, tokens: int, routed_tokens: int) -> "Sample":
        """The part after so many tokens, and after the routes of so many. Its `candidate_bytes` is left at 0."""
        return Sample(
            tokens=self.tokens[tokens:],
            logprobs=self.logprobs[tokens:],
            sampler_logprobs=self.sampler_logprobs[tokens:],
            versions=self.versions[tokens:],
            top=self.top[tokens:],
            kept=self.kept[tokens:],
            routes=self.routes[routed_tokens * self.route_width :],
            routed_tokens=self.routed_tokens,
            route_width=self.route_width,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            error=self.error,
        )

    def extend(self, part: "Sample") -> None:
        """Append the next part. If it comes from another replica, it repeats earlier routes, which are left out."""
        self.tokens += part.tokens
        self.logprobs += part.logprobs
        self.sampler_logprobs += part.sampler_logprobs
        self.versions += part.versions
        self.top += part.top
        self.kept += part.kept
        if (new := part.routed_tokens - self.routed_tokens) > 0:
            self.routes += part.routes[-new * part.route_width :]
            self.routed_tokens, self.route_width = part.routed_tokens, part.route_width
        self.finish_reason, self.stop_reason, self.error = part.finish_reason, part.stop_reason, part.error


class Outcome(NamedTuple):
    id: tuple[str, int]
    result: list[Sample] | RolloutError


class Progress(NamedTuple):
    """What a streamed request has gained. At least one of its samples is unfinished."""

    id: tuple[str, int]
    parts: dict[int, Sample]
    """By the sample's place in `Request.starts`."""


Report = Outcome | Progress


class Counts(NamedTuple):
    """How far a request has got."""

    finished_samples: int
    tokens: int


class Add(NamedTuple):
    request: Request


class Abort(NamedTuple):
    id: tuple[str, int]


class Pause(NamedTuple):
    """Stop between two steps, and hold back later requests until `Resume`."""

    running: str
    txn_id: str


class Resume(NamedTuple):
    """Take on the replica's new state, and end any pause."""

    state: ReplicaState
    change: Change | None
    """What has been committed, if anything."""


class Freeze(NamedTuple):
    """Run no step for as long as any client asks so. Requests keep their place, also through updates and sleeps."""

    client_id: str
    frozen: bool


class ClearCache(NamedTuple):
    """Empty the prefix cache. With `preempt`, running sequences have their keys and values computed again too."""

    preempt: bool


class Unpark(NamedTuple):
    """Give back the host memory of the parked pages, and park none until the next `Resume`."""

    txn_id: str


class Disconnect(NamedTuple):
    """End all requests of a client, and its `Freeze`."""

    client_id: str


class Close(NamedTuple):
    pass


Command = Add | Abort | Disconnect | Pause | Resume | Freeze | ClearCache | Unpark | Close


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
    name: str = ""
    """The hub name or the folder that it was started with."""
    arithmetic: Arithmetic | None = None
    """None for a model that transformers' modules run."""
    placeholder_ids: tuple[int, ...] = ()
    """Those that stand for images, video and audio."""


class Status(NamedTuple):
    """What a replica says of itself with every answer."""

    state: ReplicaState = ReplicaState()
    load: int = 0
    """The cost of the other clients' open requests."""
    roll_calls: int = 0
    """When this grows, a client moves its requests off any replica that is lost, before it collects again."""


class Handshake(NamedTuple):
    workers: list[WorkerInfo]
    model: ModelInfo
    restarted: bool
    status: Status


class ReplicaApi(Protocol):
    """What a client calls on a replica, besides `TransactionApi`. An `epoch` is the latest that the client knows of."""

    def handshake(self, client_id: str) -> Handshake: ...

    def register_session(self, trainer_rank: int) -> tuple[Any, int]:
        """Returns the tokenizer, and how many sessions of this trainer rank came before."""

    def watch_client(self, client_id: str, address: tuple[str, int]) -> None:
        """From now on, the death of the process with this lifeline disconnects the client."""

    def post(self, client_id: str, commands: list[Command], epoch: int) -> None: ...

    def collect(self, client_id: str, known: Status, epoch: int, seconds: float) -> tuple[list[Report], Status]:
        """The news of the client's requests. It waits this long for the first, or for a change of status."""

    def counts(self, client_id: str) -> dict[int, Counts]:
        """By their numbers, those of the client's open requests that have tokens."""

    def freeze(self, client_id: str, frozen: bool) -> None:
        """Post a `Freeze`, and wait until the step loop has obeyed it."""

    def call_roll(self, seconds: float) -> None:
        """Raise `Status.roll_calls`, and wait this long for every client to collect again."""

    def disconnect(self, client_id: str, for_good: bool) -> None:
        """End its requests and its transaction. `for_good` says that its session has closed or died."""

    def session_status(self, sessions: list[str]) -> tuple[set[str], bool]:
        """Which of them have closed, and whether any has a request open."""

    def state(self) -> ReplicaState: ...

    def stats(self) -> dict[str, float]: ...
