"""The trainer's generation settings as `SamplingParams`."""

import dataclasses
import math
from typing import Any

from ...engine.params import SamplingParams, penalises
from ...errors import ConfigError, InvalidRequestError

_CONFIG_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_OWN_NAMES = (
    *_CONFIG_FIELDS,
    *("max_tokens", "min_tokens", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("stop", "stop_token_ids", "ignore_eos", "seed", "allowed_token_ids", "bad_words", "structured_outputs"),
)
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
_TRANSLATED = ("do_sample", "eos_token_id", "suppress_tokens")
_WITHOUT_EFFECT = ("pad_token_id", "bos_token_id", "use_cache", "cache_implementation")


def is_corrected(args: Any) -> bool:
    """Whether the loss has an importance ratio between the sampler and the trainer. Only GRPO's can."""
    return getattr(args, "vllm_importance_sampling_correction", False)


def sampling_params(trainer: Any) -> SamplingParams:
    """`generation_kwargs` may use transformers' names or vLLM's, and overrides the config's own fields.

    Some trainers' configs lack some of the fields.
    """
    args = trainer.args
    given = dict(getattr(args, "generation_kwargs", None) or {})
    served = (*_OWN_NAMES, *_RENAMED, *_TRANSLATED)
    if refused := [name for name in given if name not in (*served, *_WITHOUT_EFFECT)]:
        raise ConfigError(f"generation_kwargs has {refused}, which the engine does not serve; it has {sorted(served)}")
    for name, our_name in _RENAMED.items():
        if name in given and our_name in given:
            raise ConfigError(f"generation_kwargs has both {name!r} and {our_name!r}, which mean the same")

    fields = {name: getattr(args, name, None) for name in _CONFIG_FIELDS} | {"max_tokens": args.max_completion_length}
    fields |= {_RENAMED.get(name, name): value for name, value in given.items() if name in (*_OWN_NAMES, *_RENAMED)}
    if given.get("do_sample") is False:
        fields["temperature"] = 0.0
    if (regex := getattr(args, "vllm_structured_outputs_regex", None)) is not None:
        fields["structured_outputs"] = {"regex": regex}  # as in TRL, it wins over generation_kwargs
    try:
        params = SamplingParams(**{name: value for name, value in fields.items() if value is not None})
        ends = [] if params.ignore_eos else _as_list(given.get("eos_token_id", _eos_ids(trainer)))
        banned = dict.fromkeys(_as_list(given.get("suppress_tokens")), -math.inf)
        # The checkpoint's EOS ids are ignored, since TRL takes a sample that ends on any but its own for truncated.
        params = dataclasses.replace(
            params,
            ignore_eos=True,
            stop_token_ids=[*ends, *params.stop_token_ids],
            logit_bias={**(params.logit_bias or {}), **banned},
        )
    except InvalidRequestError as error:
        raise ConfigError(f"the trainer's sampling settings cannot be served: {error}") from None
    if is_corrected(args) and params.temperature != args.temperature:
        raise ConfigError(
            f"generation_kwargs samples at temperature {params.temperature}, but the trainer's logprobs use "
            f"{args.temperature}; set GRPOConfig's temperature instead, or vllm_importance_sampling_correction=False"
        )
    replay = is_corrected(args) and _replayable(params)
    return dataclasses.replace(params, return_kept_ids=replay)


def _eos_ids(trainer: Any) -> list[int]:
    if hasattr(trainer, "eos_token_ids"):
        return trainer.eos_token_ids
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return list(dict.fromkeys([tokenizer.eos_token_id, *_as_list(trainer.generation_config.eos_token_id)]))


def _as_list(ids: Any) -> list[int]:
    return [token for token in (ids if isinstance(ids, list | tuple | range) else [ids]) if token is not None]


def _replayable(params: SamplingParams) -> bool:
    """Whether the kept ids are few, and are all that the trainer needs to rebuild the sampler's distribution."""
    biased = any(map(math.isfinite, (params.logit_bias or {}).values()))
    return params.top_k > 0 and params.temperature > 0 and not (penalises(params) or biased)
