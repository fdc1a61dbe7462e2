"""From the agent loop's requests to `SamplingParams`, and from the results to verl's `TokenOutput`."""

import hashlib
import math
from array import array
from collections.abc import Mapping
from typing import Any

from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.utils import get_vision_placeholder_token_ids

from ...engine.client.seeds import SeedSequence
from ...engine.outputs import RequestOutput
from ...engine.params import SamplingParams
from ...errors import InvalidRequestError
from ...kernels.slots import MAX_BIASED_IDS

_ABOUT_TEXT = ("detokenize", "skip_special_tokens", "include_stop_str_in_output", "spaces_between_special_tokens")
"""verl is given no text, so these change nothing."""


class Sampler:
    def __init__(self, config: Any, model_config: Any, replica_rank: int) -> None:
        self._config, self._seeds = config, SeedSequence(config.seed, replica_rank)
        # verl never lets a policy sample a row of the head that has no token, or a placeholder with no image behind it.
        rows = model_config.hf_config.get_text_config().vocab_size
        banned = {*range(len(model_config.tokenizer), rows), *get_vision_placeholder_token_ids(model_config.processor)}
        few = len(banned) <= MAX_BIASED_IDS
        self._bias = dict.fromkeys(banned, -math.inf) if few else {}
        self._allowed = None if few else [token for token in range(rows) if token not in banned]

    def params(self, prompt: list[int], given: Mapping[str, Any], request_id: str, version: int) -> SamplingParams:
        config = self._config
        fields = {name: value for name, value in given.items() if name not in _ABOUT_TEXT and value is not None}
        room = min(config.response_length, config.prompt_length + config.response_length - len(prompt))
        fields["max_tokens"] = max(fields.pop("max_tokens", fields.pop("max_new_tokens", room)), 1)
        if fields.get("n", 1) != 1:
            raise InvalidRequestError(f"n={fields['n']}, but verl takes one sample from each request; set rollout.n")
        raw = fields.pop("logprobs", False) and config.logprobs_mode != "processed_logprobs"
        if raw and fields.get("temperature", 1) not in (0, 1):
            raise InvalidRequestError(f"rollout.logprobs_mode={config.logprobs_mode} needs a temperature of 0 or 1")
        if "seed" not in fields:
            # Only under full_determinism is a request's id the same in every run.
            name = request_id.encode() if config.full_determinism else b""
            digest = hashlib.blake2b(name + array("q", prompt).tobytes(), digest_size=16).digest()
            fields["seed"] = self._seeds.take(version, digest)
        defaults = {
            "repetition_penalty": config.repetition_penalty,
            "ignore_eos": config.ignore_eos,
            "return_routed_experts": config.enable_rollout_routing_replay,
            "allowed_token_ids": self._allowed,
        }
        fields["logit_bias"] = {**fields.get("logit_bias", {}), **self._bias}
        return SamplingParams(**defaults | fields)

    def token_output(self, output: RequestOutput, with_logprobs: bool, version: int) -> TokenOutput:
        """`version` is reported if there is no token to take it from."""
        (sample,) = output.outputs
        processed = self._config.logprobs_mode == "processed_logprobs" and output.params.temperature > 0
        logprobs = sample.sampler_logprobs if processed else sample.logprobs
        versions = sample.weight_versions or [version]
        return TokenOutput(
            token_ids=sample.token_ids,
            log_probs=logprobs if with_logprobs else None,
            routed_experts=sample.routed_experts if sample.token_ids else None,
            stop_reason="aborted" if sample.finish_reason == "abort" else "completed",
            extra_fields={"global_steps": versions[-1]},
        )


def rejected(version: int) -> TokenOutput:
    """verl's client sends the request again, to a replica that is serving."""
    return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields={"global_steps": version})


def teacher_output(prompt: list[int], logprobs: list[float]) -> TokenOutput:
    """Row `t` is about the token after `t`, so the last row is padding."""
    extra_fields = {
        "prompt_ids": [[token] for token in (*prompt[1:], 0)],
        "prompt_logprobs": [[logprob] for logprob in (*logprobs, 0.0)],
    }
    return TokenOutput(token_ids=[], stop_reason="completed", extra_fields=extra_fields)
