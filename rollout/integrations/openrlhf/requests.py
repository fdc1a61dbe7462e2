"""vLLM's prompts and sampling parameters as ours."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from ...common import validate
from ...engine import params
from ...errors import InvalidRequestError

_OURS = params.SamplingParams.__dataclass_fields__
_ABOUT_OUTPUTS = {"skip_special_tokens": True, "include_stop_str_in_output": False, "logprobs": None}
"""With vLLM's defaults."""
_DEFAULTS = {name: field.default for name, field in _OURS.items()} | _ABOUT_OUTPUTS
_WITHOUT_EFFECT = ("detokenize", "output_kind", "output_text_buffer_length", "spaces_between_special_tokens")


class SamplingParams(SimpleNamespace):
    """Stands in for `vllm.SamplingParams`. As there, every field can be read and assigned."""

    def __init__(self, **fields: Any) -> None:
        _translate(fields)
        super().__init__(**_DEFAULTS | fields)


class Settings(NamedTuple):
    params: params.SamplingParams
    vllm_text: bool = False
    """Whether the text follows vLLM and the next two flags. If not, it is the engine's own."""
    skip_special_tokens: bool = False
    include_stop_str_in_output: bool = True
    logprobs: bool = False
    """Whether they are asked for in vLLM's form."""


def translate_prompt(prompt: Any) -> Any:
    if not isinstance(prompt, Mapping):
        return prompt
    validate.known(InvalidRequestError, "key of a prompt", prompt, ("prompt_token_ids", "prompt"))
    return prompt.get("prompt_token_ids", prompt.get("prompt"))


def translate_params(given: Any) -> Settings:
    return Settings(given) if isinstance(given, params.SamplingParams) else _translate(_fields(given))


def _fields(given: Any) -> Mapping[str, Any]:
    if given is None or isinstance(given, Mapping):
        return given or {}
    if isinstance(given, SimpleNamespace):
        return vars(given)
    # vLLM's class gains fields with each release. Those that we lack do no harm for as long as they are left alone.
    if not (names := getattr(given, "__struct_fields__", None) or getattr(given, "__dict__", None)):
        raise InvalidRequestError(f"sampling_params must be SamplingParams or a mapping, not a {type(given).__name__}")
    defaults, fields = type(given)(), {name: getattr(given, name) for name in names if not name.startswith("_")}
    return {name: value for name, value in fields.items() if name in _OURS or value != getattr(defaults, name, None)}


def _translate(fields: Mapping[str, Any]) -> Settings:
    given = {name: value for name, value in fields.items() if value is not None and name not in _WITHOUT_EFFECT}
    params.check_names(given, _DEFAULTS)
    skip, include, logprobs = (given.pop(name, default) for name, default in _ABOUT_OUTPUTS.items())
    if logprobs not in (None, 0, 1):
        raise InvalidRequestError(f"logprobs must be 0 or 1, which give the sampled token's, but is {logprobs!r}")
    return Settings(params.SamplingParams(**given), True, skip, include, logprobs is not None)
