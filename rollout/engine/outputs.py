"""What generation returns."""

from dataclasses import dataclass, field

import numpy as np

from .params import SamplingParams


@dataclass
class Completion:
    """One sample. docs/generation.md gives each field's exact meaning."""

    index: int
    token_ids: list[int]
    logprobs: list[float]
    sampler_logprobs: list[float]
    weight_versions: list[int]
    finish_reason: str
    stop_reason: int | str | None
    text: str | None
    top_logprobs: list[dict[int, float]] | None = None
    kept_ids: list[list[int]] | None = None
    routed_experts: np.ndarray | None = field(default=None, compare=False)


@dataclass
class RequestOutput:
    """A prompt's samples. `seed` is the one that was used, also if `params` named none."""

    prompt_token_ids: list[int]
    params: SamplingParams
    seed: int
    outputs: list[Completion]


@dataclass
class Delta:
    """What a stream adds to the sample `index`. A sample's deltas add up to its `Completion`.

    Only its last one has a `finish_reason`. `text` may lag behind `token_ids`, and is None without a tokenizer.
    """

    index: int
    token_ids: list[int]
    logprobs: list[float]
    sampler_logprobs: list[float]
    weight_versions: list[int]
    text: str | None
    finish_reason: str | None
