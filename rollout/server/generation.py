"""What the three routes that generate have in common: from a request to the engine's jobs, and from samples to JSON."""

import base64
import dataclasses
import io
import time
import uuid
from array import array
from typing import Any

import numpy as np

from ..engine.client.input_processor import Job
from ..engine.client.stream_buffer import StreamBuffer
from ..engine.limits import CandidateBudget
from ..engine.params import SamplingParams, has_mask, truncates
from ..engine.protocol import Sample
from ..errors import InvalidRequestError
from . import logprobs
from .gate import Started
from .logprobs import PromptScores
from .protocol import EngineFields, GenerationRequest, Sampling
from .state import ServerState

MAX_PROMPT_ENTRIES = 1 << 28
"""Bounds what an answer says about its prompts, which it may repeat for each choice."""
_ENTRIES_PER_LOGPROB = 16


class Generation:
    """One request. Its choices are numbered prompt by prompt. A subclass gives them their route's shape.

    It works on the engine's compact samples, so a streamed part and a whole sample take the same path.
    """

    id_prefix = ""
    tokenises = False
    """Whether its prompts are text."""

    def __init__(self, state: ServerState, request: GenerationRequest, sampling: Sampling, prompts: int = 1) -> None:
        state.check_model(request.model)
        if request.stream and sampling.prompt_logprobs:
            raise InvalidRequestError("prompt_logprobs are not available with stream=true")
        self.state, self.sampling, self.samples = state, sampling, prompts * sampling.n
        self.streams, self.stream_options = request.stream, request.stream_options
        self.id, self.created = self.id_prefix + (request.request_id or uuid.uuid4().hex), int(time.time())
        self._cache_salt = request.cache_salt
        self.prompts: list[array] = []
        self.jobs: list[Job] = []
        self.scores: list[PromptScores] = []
        self._score_jobs: list[Job] = []
        self._prompt_logprobs: dict[int, list[Any]] = {}

    def prepare(self) -> None:
        """Tokenise the prompts, and call `plan`. It runs in a thread."""
        raise NotImplementedError

    def choice(self, index: int, part: Sample) -> dict[str, Any]:
        """For a whole sample, or for the next part of a streamed one."""
        raise NotImplementedError

    def envelope(self, choices: list[dict[str, Any]], first: bool) -> dict[str, Any]:
        """The answer or one chunk of it, without its usage."""
        raise NotImplementedError

    def plan(
        self, prompts: list[array], max_tokens: int | None, top_k: int | None, score_k: int | None, **overrides: Any
    ) -> None:
        """Check everything, and make the jobs. With `max_tokens=0` the prompts are only scored."""
        self.prompts, inputs = prompts, self.state.engine._connection().inputs
        self._require_a_bounded_answer(score_k)
        self.params = self._params(max_tokens or None, top_k or 0, overrides)
        if max_tokens != 0:
            budget = CandidateBudget()

            def finish(samples: list[Sample]) -> list[Sample]:
                budget.spend(sum(sample.candidate_bytes for sample in samples))
                return samples

            for job in inputs.for_prompts(prompts, self.params, None, 0):
                buffer = StreamBuffer(len(job.starts)) if self.streams else None
                self.jobs.append(job._replace(finish=finish, stream=buffer))
        if score_k is not None:
            self._score_jobs = inputs.for_scoring(prompts, self.params.temperature, 0)
        if score_k:
            self._score_jobs += inputs.for_scoring(prompts, self.params.temperature, 0, inputs.check_k(score_k))

    def submit(self) -> Started:
        self.state.cache_salts.apply(self._cache_salt)
        futures = self.state.engine._start([*self.jobs, *self._score_jobs])
        return Started(futures[: len(self.jobs)], futures[len(self.jobs) :])

    def set_scores(self, results: list[Any]) -> None:
        """`results` are those of the scoring futures."""
        count = len(self.prompts)
        self.scores = list(map(PromptScores.of, results[:count], results[count:] or [None] * count))

    def prompt_logprobs(self, number: int) -> list[Any] | None:
        if (k := self.sampling.prompt_logprobs) is None:
            return None
        if number not in self._prompt_logprobs:
            prompt, scores = self.prompts[number], self.scores[number]
            self._prompt_logprobs[number] = logprobs.for_prompt(prompt, scores, k, self.state.vocabulary)
        return self._prompt_logprobs[number]

    def common_fields(self, index: int, part: Sample, with_ids: bool) -> dict[str, Any]:
        """Those of a choice that every route has."""
        stop = part.stop_reason
        return {
            "index": index,
            "finish_reason": part.finish_reason or None,
            "stop_reason": None if stop in self.state.model.eos_ids else stop,
            "token_ids": part.tokens.tolist() if with_ids else None,
            "weight_versions": part.versions.tolist() if with_ids else None,
            "routed_experts": self._routed_experts(index, part) if self.params.return_routed_experts else None,
            "sampling_mask": [ids.tolist() for ids in part.kept] if self._returns_mask else None,
        }

    def usage(self, completion_tokens: int) -> dict[str, int]:
        prompt_tokens = sum(map(len, self.prompts))
        total = prompt_tokens + completion_tokens
        return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}

    def _params(self, max_tokens: int | None, top_k: int, overrides: dict[str, Any]) -> SamplingParams:
        options = self.state.options
        fields = {name: getattr(self.sampling, name) for name in EngineFields.model_fields} | overrides
        fields["return_routed_experts"] |= options.enable_return_routed_experts
        fields["stop"] = fields["stop"] or ()
        params = SamplingParams(**fields, max_tokens=max_tokens, top_logprobs=top_k)
        if top_k > 1 and params.temperature > 0 and logprobs.is_reshaped(params):
            raise InvalidRequestError(
                "the sampler's likeliest tokens are not known with a penalty, logit_bias, bad_words, min_tokens, "
                "allowed_token_ids, a format or a strict or forced tool; ask for at most 1 top logprob"
            )
        cuts = truncates(params) or has_mask(params)
        self._returns_mask = params.return_kept_ids or (options.return_sampling_mask and cuts)
        # Truncation never cuts the likeliest token, but the kept ids must say which of the others it has cut.
        if self._returns_mask or (top_k > 1 and params.temperature > 0 and truncates(params)):
            return dataclasses.replace(params, return_kept_ids=True)
        return params

    def _require_a_bounded_answer(self, score_k: int | None) -> None:
        tokens = self.sampling.n * sum(map(len, self.prompts))
        if tokens > (most := MAX_PROMPT_ENTRIES // (1 if score_k is None else _ENTRIES_PER_LOGPROB * (score_k + 1))):
            raise InvalidRequestError(
                f"the prompts have {tokens} tokens, counted once for each of their samples, and the limit for this "
                f"request is {most}; send fewer prompts at once, or lower n or prompt_logprobs"
            )

    def _routed_experts(self, index: int, part: Sample) -> str | dict[str, Any] | None:
        """All of them, in a sample's last part."""
        if not part.finish_reason:
            return None
        number, place = divmod(index, self.sampling.n)
        whole = buffer.samples[place] if self.jobs and (buffer := self.jobs[number].stream) else part
        rows = np.array(whole.routes, np.int16).reshape(-1, *self.state.model.route_shape)
        rows = rows[(start := self.sampling.routed_experts_prompt_start) :]
        if self.state.options.routed_experts_format == "verifiers":
            rows = rows.astype(np.uint8) if rows.max(initial=0) < 256 else rows
            data = base64.b64encode(rows.tobytes()).decode()
            return {"data": data, "shape": rows.shape, "start": start, "dtype": rows.dtype.name}
        np.save(file := io.BytesIO(), rows)
        return base64.b64encode(file.getbuffer()).decode()
