"""From a caller's arguments to checked jobs."""

import functools
import hashlib
import itertools
import operator
import secrets
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ...common import validate
from ...errors import InvalidRequestError
from ..limits import CandidateBudget, least_candidate_bytes, require_queue_room, require_top_k_room
from ..outputs import Completion, RequestOutput
from ..params import MAX_TOP_LOGPROBS, SamplingParams, check_names, check_temperature
from ..protocol import ModelInfo, Sample, Start
from .constraints import ConstraintChecker
from .content_parts import refuse_placeholders
from .output_processor import OutputProcessor
from .prompts import Encoder, TooLongError, as_batch, is_sequence, iterate
from .seeds import SeedSequence, stable_hash
from .stream_buffer import StreamBuffer


class Job(NamedTuple):
    """A request that has not been given to a replica yet. With no `starts` there is nothing to run."""

    prompt: array
    digest: bytes
    params: SamplingParams
    max_length: int
    starts: list[Start]
    scoring: bool
    finish: Callable[[list[Sample]], Any]
    stream: StreamBuffer | None = None
    """Where its tokens go as they come, if it is streamed."""


def _digest(prompt: array) -> bytes:
    return hashlib.blake2b(prompt, digest_size=16).digest()


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{what}: {error}") from error.__cause__


class InputProcessor:
    def __init__(self, model: ModelInfo, identity: tuple[int, int], version: Callable[[], int]) -> None:
        """`identity` tells this session from the others in a way that is the same in every run."""
        self._model, self._version = model, version
        self._encoder = Encoder(model.tokenizer, model.vocab_size, model.max_model_len)
        self.outputs = OutputProcessor(model)
        self._constraints = ConstraintChecker(model)
        small = ", which is all that the KV cache holds; raise kv_cache_bytes or gpu_memory_utilization"
        self._limit = f"{model.max_model_len}{small if model.max_model_len < model.context_limit else ''}"
        self._seeds = None if model.seed is None else SeedSequence(model.seed, identity)

    def for_prompts(self, prompts: list[Any], params: Any, template_kwargs: Any, queued: int) -> list[Job]:
        """`queued` is the number of samples that the session has under way."""
        each = self._params_for(len(prompts), params)
        require_queue_room(queued + sum(settings.n for settings in each))
        encoded: dict[int, tuple[array, bytes]] = {}  # trainers repeat a prompt once per sample
        least = CandidateBudget()
        for i, (prompt, settings) in enumerate(zip(prompts, each, strict=True)):
            with _naming(f"prompt {i}"):
                if id(prompt) not in encoded:
                    encoded[id(prompt)] = (tokens := self._encode(prompt, template_kwargs)), _digest(tokens)
                length = len(encoded[id(prompt)][0])
                self._require_room(length)
                room = self._max_length(length, settings) - length
            least.spend(least_candidate_bytes(settings, room, self._model.vocab_size))

        jobs, budget, version = [], CandidateBudget(), functools.cache(self._version)
        taken: Counter[tuple[bytes, int]] = Counter()
        for prompt, settings in zip(prompts, each, strict=True):
            tokens, digest = encoded[id(prompt)]
            if (seed := settings.seed) is None:
                seed = self._seeds.take(version(), digest) if self._seeds else secrets.randbits(63)
            first = taken[digest, seed]
            taken[digest, seed] += settings.n
            blanks = [
                Completion(index, [], [], [], [], "abort", None, None) for index in range(first, first + settings.n)
            ]
            jobs.append(self._job(tokens, digest, settings, seed, blanks, budget))
        return jobs

    def for_resuming(self, output: Any) -> Job:
        if not isinstance(output, RequestOutput):
            raise InvalidRequestError(f"resume takes a RequestOutput, not a {type(output).__name__}")
        with _naming("the output to resume"):
            tokens, params = self._encode(output.prompt_token_ids), self._check_params(output.params)
            for completion in output.outputs:
                if completion.finish_reason == "abort":
                    self._require_room(len(tokens) + len(completion.token_ids))
                    if len(completion.token_ids) >= (params.max_tokens or self._model.max_model_len):
                        raise InvalidRequestError(f"sample {completion.index} already has max_tokens tokens")
            return self._job(tokens, _digest(tokens), params, output.seed, list(output.outputs), CandidateBudget())

    def for_scoring(self, sequences: Any, temperature: Any, queued: int, k: int = 0) -> list[Job]:
        """With `k`, which `check_k` has passed, for the likeliest tokens in place of the given ones."""
        params, batch = SamplingParams(temperature=check_temperature(temperature), top_logprobs=k), as_batch(sequences)
        finish = functools.partial(_top_scores, k) if k else _scores
        require_queue_room(queued + len(batch))
        jobs = []
        for i, sequence in enumerate(batch):
            with _naming(f"sequence {i}"):
                tokens = self._encode(sequence, {"add_generation_prompt": False})
                if len(tokens) > self._model.max_model_len:
                    raise InvalidRequestError(f"it has {len(tokens)} tokens, and the limit is {self._limit}")
            starts = [Start(0, array("i"))] if len(tokens) > 1 else []
            jobs.append(Job(tokens, _digest(tokens), params, len(tokens), starts, True, finish))
        require_top_k_room(sum(len(job.prompt) - 1 for job in jobs), k)
        return jobs

    def check_k(self, k: Any) -> int:
        return validate.integer(InvalidRequestError, "k", k, 1, min(MAX_TOP_LOGPROBS, self._model.vocab_size))

    def _encode(self, prompt: Any, template_kwargs: Any = None) -> array:
        try:
            tokens = self._encoder.encode(prompt, template_kwargs)
        except TooLongError as error:
            raise InvalidRequestError(f"{error}, and the limit is {self._limit}") from None
        refuse_placeholders(tokens, self._model.placeholder_ids)
        return tokens

    def _require_room(self, length: int) -> None:
        if length >= self._model.max_model_len:
            raise InvalidRequestError(
                f"its {length} tokens leave no room for a new one under max_model_len={self._limit}"
            )

    def _max_length(self, prompt_length: int, params: SamplingParams) -> int:
        """The model's context, or one that the user chose, cuts what a request asks for. A small cache must not."""
        limit = self._model.max_model_len
        name, asked = ("max_tokens", params.max_tokens) if params.max_tokens else ("min_tokens", params.min_tokens)
        if min(prompt_length + asked, self._model.context_limit) > limit:
            raise InvalidRequestError(f"its {prompt_length} tokens and {name}={asked} do not fit in {self._limit}")
        return min(prompt_length + (params.max_tokens or limit), limit)

    def _params_for(self, prompts: int, params: Any) -> list[SamplingParams]:
        if not is_sequence(params):
            with _naming("prompt 0"):
                return [self._check_params(params)] * prompts if prompts else []
        given: list[Any] = list(itertools.islice(iterate(params), max(operator.length_hint(params), prompts)))
        each: list[SamplingParams] = []
        if len(given) != prompts:
            raise InvalidRequestError(f"there are {prompts} prompts, but {len(given)} sets of sampling parameters")
        for i, settings in enumerate(given):
            with _naming(f"prompt {i}"):
                each.append(each[-1] if i and settings is given[i - 1] else self._check_params(settings))
        return each

    def _check_params(self, params: Any) -> SamplingParams:
        if params is None or isinstance(params, Mapping):
            check_names(params or {})
            params = SamplingParams(**(params or {}))
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(f"params must be SamplingParams or a mapping, not a {type(params).__name__}")
        if type(params) is not SamplingParams:  # a worker may be unable to import the subclass
            params = SamplingParams(**{name: getattr(params, name) for name in SamplingParams.__dataclass_fields__})
        vocab_size = self._model.vocab_size
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            if (highest := max(getattr(params, name) or [0])) >= vocab_size:
                raise InvalidRequestError(f"{name} holds {highest}, but token ids go from 0 to {vocab_size - 1}")
        if params.top_logprobs > vocab_size:
            raise InvalidRequestError(f"top_logprobs is {params.top_logprobs}, but the model has {vocab_size} tokens")
        if params.return_routed_experts and not self._model.route_shape[0]:
            raise InvalidRequestError("return_routed_experts needs a model with experts, of a native family")
        if params.stop and self._model.tokenizer is None:
            raise InvalidRequestError("stop strings need a tokenizer, and the model has none")
        self._constraints.check(params)
        return params

    def _job(
        self,
        prompt: array,
        digest: bytes,
        params: SamplingParams,
        seed: int,
        so_far: list[Completion],
        budget: CandidateBudget,
    ) -> Job:
        starts = [
            Start(stable_hash(int(seed), digest, int(completion.index)), self._encoder.check_ids(completion.token_ids))
            for completion in so_far
            if completion.finish_reason == "abort"
        ]

        def finish(samples: list[Sample]) -> RequestOutput:
            budget.spend(sum(sample.candidate_bytes for sample in samples))
            return self.outputs.output(prompt, params, seed, so_far, samples)

        max_length = self._max_length(len(prompt), params) if starts else len(prompt)
        return Job(prompt, digest, params, max_length, starts, False, finish)


def _scores(samples: list[Sample]) -> list[float]:
    return samples[0].logprobs.tolist() if samples else []


def _top_scores(k: int, samples: list[Sample]) -> tuple[np.ndarray, np.ndarray]:
    if not samples:
        return np.empty((0, k), np.int64), np.empty((0, k), np.float32)
    ids, logprobs = zip(*samples[0].top, strict=True)
    return np.concatenate(ids, dtype=np.int64), np.concatenate(logprobs)
