"""vLLM's prompts and sampling parameters as ours, and the text that its callers expect."""

import dataclasses
import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from ...common import validate
from ...engine import params
from ...engine.client.engine_client import EngineClient
from ...engine.client.future import gather
from ...engine.client.prompts import as_batch
from ...engine.detokenizer import Detokenizer
from ...engine.outputs import Completion, RequestOutput
from ...errors import InvalidRequestError

_OURS = params.SamplingParams.__dataclass_fields__
_ABOUT_TEXT = ("skip_special_tokens", "include_stop_str_in_output")
_WITHOUT_EFFECT = ("detokenize", "output_kind", "output_text_buffer_length", "spaces_between_special_tokens")


class SamplingParams(SimpleNamespace):
    """Stands in for `vllm.SamplingParams` where vLLM is not installed."""

    def __init__(self, **fields: Any) -> None:
        _translate(fields)
        super().__init__(**fields)


class _Settings(NamedTuple):
    params: params.SamplingParams
    skip_special_tokens: bool = False
    include_stop_str_in_output: bool = True


class Batch:
    """Prompts under way. Those whose parameters have no seed get `seed`."""

    def __init__(self, engine: EngineClient, prompts: Any, sampling_params: Any, seed: int | None = None) -> None:
        prompts = [_prompt(prompt) for prompt in ([prompts] if isinstance(prompts, Mapping) else as_batch(prompts))]
        if isinstance(sampling_params, list | tuple):
            self._settings = [_settings(given, seed) for given in sampling_params]
        else:
            self._settings = [_settings(sampling_params, seed)] * len(prompts)
        self._engine = engine
        self._futures = engine._start_prompts(prompts, [settings.params for settings in self._settings], None)

    def results(self) -> list[RequestOutput]:
        outputs = gather(self._futures, "prompt")
        for output, settings in zip(outputs, self._settings, strict=True):
            for completion in output.outputs:
                completion.text = self._text(output.prompt_token_ids, completion, settings)
        return outputs

    @functools.cached_property
    def _without_special_tokens(self) -> Detokenizer:
        return Detokenizer(self._engine.tokenizer, skip_special_tokens=True)

    def _text(self, prompt: list[int], completion: Completion, settings: _Settings) -> str | None:
        if (text := completion.text) is None:
            return None
        if settings.skip_special_tokens:
            text = self._without_special_tokens.text(prompt, completion.token_ids)
        if isinstance(stop := completion.stop_reason, str) and not settings.include_stop_str_in_output:
            before, found, _ = text.rpartition(stop)
            return before if found else text
        return text


def _prompt(prompt: Any) -> Any:
    if not isinstance(prompt, Mapping):
        return prompt
    validate.known(InvalidRequestError, "key of a prompt", prompt, ("prompt_token_ids", "prompt"))
    return prompt.get("prompt_token_ids", prompt.get("prompt"))


def _settings(given: Any, seed: int | None) -> _Settings:
    settings = _Settings(given) if isinstance(given, params.SamplingParams) else _translate(_fields(given))
    if settings.params.seed is not None:
        return settings
    return settings._replace(params=dataclasses.replace(settings.params, seed=seed))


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


def _translate(fields: Mapping[str, Any]) -> _Settings:
    given = {name: value for name, value in fields.items() if value is not None and name not in _WITHOUT_EFFECT}
    if "logprobs" in given:
        raise InvalidRequestError("leave logprobs out: a completion always has them, as one float per token")
    params.check_names(given, [*_OURS, *_ABOUT_TEXT])
    skip, include = given.pop("skip_special_tokens", True), given.pop("include_stop_str_in_output", False)
    return _Settings(params.SamplingParams(**given), skip, include)
