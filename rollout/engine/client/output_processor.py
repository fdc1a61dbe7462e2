"""From the core's samples, which are compact arrays, to the outputs that callers get."""

import dataclasses
import functools
from array import array
from collections.abc import Callable

import numpy as np

from ..detokenizer import DeltaText, Detokenizer, TextStream
from ..outputs import Completion, RequestOutput
from ..params import SamplingParams
from ..protocol import ModelInfo, Sample


class OutputProcessor:
    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._detokenizer = None if model.tokenizer is None else Detokenizer(model.tokenizer)

    def output(
        self, prompt: array, params: SamplingParams, seed: int, so_far: list[Completion], samples: list[Sample]
    ) -> RequestOutput:
        """`samples` continue those of `so_far` that were aborted."""
        new = iter(samples)
        outputs = [
            self._extend(prompt, old, next(new), params) if old.finish_reason == "abort" else dataclasses.replace(old)
            for old in so_far
        ]
        return RequestOutput(prompt.tolist(), params, seed, outputs)

    def delta_texts(self, prompt: array, params: SamplingParams) -> Callable[[], DeltaText] | None:
        """What starts the text of a streamed sample, if there is a tokenizer."""
        if (detokenizer := self._detokenizer) is None:
            return None
        return lambda: DeltaText(TextStream(detokenizer, prompt), self._model.eos_ids, params.stop)

    def _extend(self, prompt: array, old: Completion, sample: Sample, params: SamplingParams) -> Completion:
        ids = [*old.token_ids, *sample.tokens]
        shown = ids[:-1] if ids and ids[-1] in self._model.eos_ids else ids
        top = [dict(zip(self._ids[tokens].tolist(), values.tolist(), strict=True)) for tokens, values in sample.top]
        kept = [self._ids[tokens].tolist() for tokens in sample.kept]
        return Completion(
            index=old.index,
            token_ids=ids,
            logprobs=[*old.logprobs, *sample.logprobs],
            sampler_logprobs=[*old.sampler_logprobs, *sample.sampler_logprobs],
            weight_versions=[*old.weight_versions, *sample.versions],
            finish_reason=sample.finish_reason,
            stop_reason=sample.stop_reason,
            text=self._detokenizer.text(prompt, shown) if self._detokenizer else None,
            top_logprobs=(old.top_logprobs or []) + top if params.top_logprobs else None,
            kept_ids=(old.kept_ids or []) + kept if params.return_kept_ids else None,
            routed_experts=self._routes(old, sample) if params.return_routed_experts else None,
        )

    @functools.cached_property
    def _ids(self) -> np.ndarray:
        """A Python int for each id. Lists that share them take a fifth of the memory."""
        return np.arange(self._model.vocab_size).astype(object)

    def _routes(self, old: Completion, sample: Sample) -> np.ndarray:
        """Old tokens keep the routes that they were sampled with."""
        routes = np.array(sample.routes, dtype=np.int16).reshape(-1, *self._model.route_shape)
        if old.routed_experts is None:
            return routes
        return np.concatenate([old.routed_experts, routes[len(old.routed_experts) :]])
