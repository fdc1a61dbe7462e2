"""What front ends and the core say to each other. Token ids and logprobs travel as compact arrays."""

from array import array
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..errors import RolloutError
from .params import SamplingParams


class Start(NamedTuple):
    """Where a sample begins."""

    key: int
    """Seeds its randomness."""
    tokens: array
    """What it had generated before it was resumed."""


class Request(NamedTuple):
    id: tuple[str, int]
    """The handle that sent it, and its number there."""
    prompt: array
    params: SamplingParams
    max_length: int
    starts: list[Start]
    scoring: bool = False
    """Asks for the logprobs of the prompt, and for no new tokens."""


@dataclass(slots=True)
class Sample:
    """The new tokens of one sample. When scoring, only `logprobs` is filled."""

    tokens: array = field(default_factory=lambda: array("i"))
    logprobs: array = field(default_factory=lambda: array("f"))
    sampler_logprobs: array = field(default_factory=lambda: array("f"))
    versions: array = field(default_factory=lambda: array("q"))
    top: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    kept: list[np.ndarray] = field(default_factory=list)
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
    paused: Future


class Resume(NamedTuple):
    version: int | None = None
    """The version of new weights, or None if there are none."""
    doubt: str | None = None
    """Why the weights cannot be used, if they cannot."""


class Close(NamedTuple):
    pass


Command = Add | Abort | Pause | Resume | Close
