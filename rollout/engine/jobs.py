"""From a caller's arguments to checked jobs, and from the core's samples back to outputs."""

import dataclasses
import hashlib
import itertools
import secrets
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..errors import InvalidRequestError
from . import checks
from .messages import ModelInfo, Sample, Start
from .outputs import Completion, RequestOutput
from .params import SamplingParams, check_temperature
from .prompts import Encoder, as_batch
from .stops import decode

MAX_QUEUED_SAMPLES = 1 << 20


class Job(NamedTuple):
    """A request that has not been given to a replica yet. With no `starts` there is nothing to run."""

    prompt: array
    digest: bytes
    params: SamplingParams
    max_length: int
    starts: list[Start]
    scoring: bool
    finish: Callable[[list[Sample]], Any]


def require_queue_room(samples: int) -> None:
    if samples > MAX_QUEUED_SAMPLES:
        raise InvalidRequestError(f"this would queue {samples} samples, and the limit is {MAX_QUEUED_SAMPLES}")


def _hash(*parts: Any) -> int:
    """A signed 64-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True)


def _digest(prompt: array) -> bytes:
    return hashlib.blake2b(prompt, digest_size=16).digest()


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{what}: {error}") from error.__cause__


class Jobs:
    def __init__(self, model: ModelInfo, handle: tuple[int, int]) -> None:
        """`handle` tells this front end from the others in a way that is the same in every run."""
        self._model = model
        self._encoder = Encoder(model.tokenizer, model.vocab_size)
        self._origin = (secrets.randbits(64) if model.seed is None else model.seed, handle)
        self._unseeded = itertools.count()

    def for_prompts(self, prompts: list[Any], params: Any, template_kwargs: Any, version: int) -> list[Job]:
        each = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise InvalidRequestError(f"there are {len(prompts)} prompts, but {len(each)} sets of sampling parameters")
        checked = []
        encoded: dict[int, tuple[array, bytes]] = {}  # trainers repeat a prompt once per sample
        for i, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            with _naming(f"prompt {i}"):
                if id(prompt) not in encoded:
                    tokens = self._encoder.encode(prompt, template_kwargs)
                    self._require_room(len(tokens))
                    encoded[id(prompt)] = tokens, _digest(tokens)
                checked.append((*encoded[id(prompt)], self._check_params(own)))
        require_queue_room(sum(own.n for *_, own in checked))

        jobs = []
        taken: Counter[tuple[bytes, int]] = Counter()
        for tokens, digest, own in checked:
            seed = _hash(self._origin, version, next(self._unseeded)) % 2**63 if own.seed is None else own.seed
            first = taken[digest, seed]
            taken[digest, seed] += own.n
            blanks = [Completion(index, [], [], [], [], "abort", None, None) for index in range(first, first + own.n)]
            jobs.append(self._job(tokens, digest, own, seed, blanks))
        return jobs

    def for_resuming(self, output: Any) -> Job:
        if not isinstance(output, RequestOutput):
            raise InvalidRequestError(f"resume takes a RequestOutput, not a {type(output).__name__}")
        with _naming("the output to resume"):
            tokens, params = self._encoder.encode(output.prompt_token_ids), self._check_params(output.params)
            for completion in output.outputs:
                if completion.finish_reason == "abort":
                    self._require_room(len(tokens) + len(completion.token_ids))
                    if len(completion.token_ids) >= (params.max_tokens or self._model.max_model_len):
                        raise InvalidRequestError(f"sample {completion.index} already has max_tokens tokens")
            return self._job(tokens, _digest(tokens), params, output.seed, list(output.outputs))

    def for_scoring(self, sequences: Any, temperature: Any) -> list[Job]:
        params = SamplingParams(temperature=check_temperature(temperature))
        jobs = []
        for i, sequence in enumerate(as_batch(sequences)):
            with _naming(f"sequence {i}"):
                tokens = self._encoder.encode(sequence, {"add_generation_prompt": False})
                if len(tokens) > self._model.max_model_len:
                    raise InvalidRequestError(
                        f"it has {len(tokens)} tokens, and the limit is {self._model.max_model_len}"
                    )
            starts = [Start(0, array("i"))] if len(tokens) > 1 else []
            jobs.append(Job(tokens, _digest(tokens), params, len(tokens), starts, True, _scores))
        return jobs

    def _require_room(self, length: int) -> None:
        if length >= (limit := self._model.max_model_len):
            raise InvalidRequestError(f"its {length} tokens leave no room for a new one under max_model_len={limit}")

    def _check_params(self, params: Any) -> SamplingParams:
        if params is None or isinstance(params, Mapping):
            checks.known(InvalidRequestError, "sampling parameter", params or {}, SamplingParams.__dataclass_fields__)
            params = SamplingParams(**(params or {}))
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(f"params must be SamplingParams or a mapping, not a {type(params).__name__}")
        if type(params) is not SamplingParams:  # a worker may be unable to import the subclass
            params = SamplingParams(**{name: getattr(params, name) for name in SamplingParams.__dataclass_fields__})
        vocab_size = self._model.vocab_size
        for name in ("stop_token_ids", "logit_bias"):
            if (highest := max(getattr(params, name) or [0])) >= vocab_size:
                raise InvalidRequestError(f"{name} holds {highest}, but token ids go from 0 to {vocab_size - 1}")
        if params.top_logprobs > vocab_size:
            raise InvalidRequestError(f"top_logprobs is {params.top_logprobs}, but the model has {vocab_size} tokens")
        if params.return_routed_experts and not self._model.route_shape[0]:
            raise InvalidRequestError("return_routed_experts needs a model with experts, of a native family")
        if params.stop and self._model.tokenizer is None:
            raise InvalidRequestError("stop strings need a tokenizer, and the model has none")
        return params

    def _job(self, prompt: array, digest: bytes, params: SamplingParams, seed: int, so_far: list[Completion]) -> Job:
        starts = [
            Start(_hash(int(seed), digest, int(completion.index)), self._encoder.check_ids(completion.token_ids))
            for completion in so_far
            if completion.finish_reason == "abort"
        ]
        limit = self._model.max_model_len
        max_length = min(len(prompt) + (params.max_tokens or limit), limit)
        return Job(
            prompt, digest, params, max_length, starts, False, partial(self._output, prompt, params, seed, so_far)
        )

    def _output(
        self, prompt: array, params: SamplingParams, seed: int, so_far: list[Completion], samples: list[Sample]
    ) -> RequestOutput:
        new = iter(samples)
        outputs = [
            self._extend(old, next(new), params) if old.finish_reason == "abort" else dataclasses.replace(old)
            for old in so_far
        ]
        return RequestOutput(prompt.tolist(), params, seed, outputs)

    def _extend(self, old: Completion, sample: Sample, params: SamplingParams) -> Completion:
        ids = [*old.token_ids, *sample.tokens]
        shown = ids[:-1] if ids and ids[-1] in self._model.eos_ids else ids
        top = [dict(zip(tokens.tolist(), values.tolist(), strict=True)) for tokens, values in sample.top]
        return Completion(
            index=old.index,
            token_ids=ids,
            logprobs=[*old.logprobs, *sample.logprobs],
            sampler_logprobs=[*old.sampler_logprobs, *sample.sampler_logprobs],
            weight_versions=[*old.weight_versions, *sample.versions],
            finish_reason=sample.finish_reason,
            stop_reason=sample.stop_reason,
            text=None if self._model.tokenizer is None else decode(self._model.tokenizer, shown),
            top_logprobs=(old.top_logprobs or []) + top if params.top_logprobs else None,
            kept_ids=(old.kept_ids or []) + [kept.tolist() for kept in sample.kept] if params.return_kept_ids else None,
            routed_experts=self._routes(old, sample) if params.return_routed_experts else None,
        )

    def _routes(self, old: Completion, sample: Sample) -> np.ndarray:
        """Old tokens keep the routes that they were sampled with."""
        routes = np.array(sample.routes, dtype=np.int16).reshape(-1, *self._model.route_shape)
        if old.routed_experts is None:
            return routes
        return np.concatenate([old.routed_experts, routes[len(old.routed_experts) :]])


def _scores(samples: list[Sample]) -> list[float]:
    return samples[0].logprobs.tolist() if samples else []
