"""How to sample."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..common import validate
from ..errors import InvalidRequestError
from ..kernels.slots import MAX_BAD_WORDS, MAX_BIASED_IDS
from .structured_outputs import check_structured_outputs

MAX_N = 16_384
MAX_TOP_LOGPROBS = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 256
MAX_ALLOWED_TOKEN_IDS = 1 << 20
MIN_TEMPERATURE = 1e-20
_LOWEST_FLOAT32 = -3.4028234663852886e38

_HINTS = {
    "logprobs": "a completion always has them, as one float per token; top_logprobs=k adds the likeliest tokens",
    "prompt_logprobs": "score(sequences) gives the logprobs of a prompt, and score_top_k its likeliest tokens",
    "logprob_token_ids": "it is not supported; score(sequences) gives the logprobs of tokens that you choose",
    "truncate_prompt_tokens": "it is not supported; pass the token ids that are to be kept",
    **dict.fromkeys(
        ("bad_words_ids", "suppress_tokens"), "bad_words bans strings, and logit_bias bans single tokens with -inf"
    ),
    **dict.fromkeys(
        ("guided_decoding", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "response_format"),
        "structured_outputs takes a mapping with one of json, regex, choice and grammar",
    ),
    **dict.fromkeys(
        ("skip_special_tokens", "include_stop_str_in_output"),
        "text always has special tokens and the stop string; decode token_ids for another form",
    ),
    **dict.fromkeys(("logits_processors", "encoder_repetition_penalty"), "it is not supported"),
}
"""For fields of vLLM and transformers that have no counterpart of a similar name."""

_integer = partial(validate.integer, InvalidRequestError)
_real = partial(validate.real, InvalidRequestError)
_boolean = partial(validate.boolean, InvalidRequestError)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The settings of a request, with vLLM's names. The defaults sample from the model's own distribution.

    docs/generation.md gives each field's meaning and limits.
    """

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    seed: int | None = None
    top_logprobs: int = 0
    return_kept_ids: bool = False
    return_routed_experts: bool = False
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    structured_outputs: Any = None

    def __new__(cls, *_: Any, **fields: Any) -> "SamplingParams":
        check_names(fields, cls.__dataclass_fields__)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        max_tokens = None if self.max_tokens is None else _integer("max_tokens", self.max_tokens, 1, 2**63 - 1)
        checked = {
            "n": _integer("n", self.n, 1, MAX_N),
            "max_tokens": max_tokens,
            "min_tokens": _integer("min_tokens", self.min_tokens, 0, max_tokens or 2**31 - 1),
            "temperature": check_temperature(self.temperature),
            "top_p": _real("top_p", self.top_p, 0, 1, above=True),
            "top_k": _integer("top_k", self.top_k, -1),
            "min_p": _real("min_p", self.min_p, 0, 1),
            "repetition_penalty": _real("repetition_penalty", self.repetition_penalty, 1e-3, 1e3),
            "presence_penalty": _real("presence_penalty", self.presence_penalty, -1e3, 1e3),
            "frequency_penalty": _real("frequency_penalty", self.frequency_penalty, -1e3, 1e3),
            "logit_bias": _check_bias(self.logit_bias),
            "stop": _check_strings("stop", self.stop, MAX_STOP_STRINGS),
            "stop_token_ids": tuple(
                _integer("an entry of stop_token_ids", token, 0)
                for token in _entries("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS)
            ),
            "ignore_eos": _boolean("ignore_eos", self.ignore_eos),
            "seed": validate.seed(InvalidRequestError, self.seed),
            "top_logprobs": _integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS),
            "return_kept_ids": _boolean("return_kept_ids", self.return_kept_ids),
            "return_routed_experts": _boolean("return_routed_experts", self.return_routed_experts),
            "allowed_token_ids": _check_allowed(self.allowed_token_ids),
            "bad_words": _check_strings("bad_words", self.bad_words, MAX_BAD_WORDS // 2),  # each has two spellings
            "structured_outputs": check_structured_outputs(self.structured_outputs),
        }
        self.__dict__.update(checked)
        if self.return_kept_ids and not (truncates(self) or has_mask(self)):
            raise InvalidRequestError(
                "return_kept_ids needs top_k, top_p or min_p, or else allowed_token_ids or structured_outputs: "
                "without them every id is kept"
            )


def check_names(names: Iterable[Any], fields: Collection[str] = SamplingParams.__dataclass_fields__) -> None:
    validate.known(InvalidRequestError, "sampling parameter", names, fields, _HINTS)


def truncates(params: SamplingParams) -> bool:
    return params.top_k > 0 or params.top_p < 1 or params.min_p > 0


def penalises(params: SamplingParams) -> bool:
    return params.repetition_penalty != 1 or params.presence_penalty != 0 or params.frequency_penalty != 0


def has_mask(params: SamplingParams) -> bool:
    return bool(params.allowed_token_ids or params.structured_outputs)


def banned_by_bias(params: SamplingParams) -> set[int]:
    """A finite bias bans its token too, if it overflows once it is divided by the temperature."""
    lowest = _LOWEST_FLOAT32 * (params.temperature or 1)
    return {token for token, bias in (params.logit_bias or {}).items() if bias < lowest}


def check_temperature(value: Any) -> float:
    temperature = _real("temperature", value, 0, 1e6)
    if 0 < temperature < MIN_TEMPERATURE:
        raise InvalidRequestError(f"temperature must be 0 (greedy) or at least {MIN_TEMPERATURE:g}, but is {value!r}")
    return temperature


def _entries(name: str, values: Any, most: int) -> list[Any]:
    if values is None:
        return []
    if not isinstance(values, Iterable) or isinstance(values, str | bytes):
        raise InvalidRequestError(f"{name} must be a list, but is {values!r}")
    if len(entries := list(values)) > most:
        raise InvalidRequestError(f"{name} has {len(entries)} entries, and the limit is {most}")
    return entries


def _check_strings(name: str, given: Any, most: int) -> tuple[str, ...]:
    strings = _entries(name, [given] if isinstance(given, str) else given, most)
    for text in strings:
        if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_LENGTH:
            raise InvalidRequestError(
                f"{name} must hold strings of 1 to {MAX_STOP_LENGTH} characters, not {text!r:.60}"
            )
        validate.text(InvalidRequestError, f"a {name} string", text)
    return tuple(map(str, strings))


def _check_allowed(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    listed = given.tolist() if hasattr(given, "tolist") else given
    if not (ids := _entries("allowed_token_ids", listed, MAX_ALLOWED_TOKEN_IDS)):
        raise InvalidRequestError("allowed_token_ids is empty; pass None to allow every token")
    if set(map(type, ids)) == {int} and min(ids) >= 0:  # it may list most of the vocabulary, for every prompt
        return tuple(ids)
    return tuple(_integer("an entry of allowed_token_ids", token, 0) for token in ids)


def _check_bias(bias: Any) -> dict[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        raise InvalidRequestError(f"logit_bias must map token ids to numbers, but is a {type(bias).__name__}")
    checked = {}
    for key in _entries("logit_bias", bias, MAX_BIASED_IDS):
        # JSON turns keys into strings.
        token = _integer("a key of logit_bias", int(key) if isinstance(key, str) and key.isdecimal() else key, 0)
        value = _real(f"logit_bias[{token}]", bias[key], -math.inf, 1e9)
        checked[token] = value if value >= _LOWEST_FLOAT32 else -math.inf
    return checked or None
