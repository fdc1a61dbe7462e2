"""Our outputs in vLLM's form."""

from dataclasses import dataclass
from typing import Any

from ...engine import outputs
from ...engine.detokenizer import Detokenizer, SampleText
from .requests import Settings


@dataclass(slots=True)
class Logprob:
    logprob: float


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    """For each position, the sampled token's, under the distribution that it was drawn from."""
    finish_reason: str
    stop_reason: int | str | None


@dataclass
class RequestOutput:
    request_id: str
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool = True


class Texts:
    """The text of completions, as a request's settings ask for it."""

    def __init__(self, tokenizer: Any) -> None:
        self._detokenizers = {skip: Detokenizer(tokenizer, skip) for skip in (False, True) if tokenizer is not None}

    def of(self, prompt: list[int], completion: outputs.Completion, settings: Settings) -> str | None:
        if completion.text is None or not settings.vllm_text:
            return completion.text
        detokenizer = self._detokenizers[bool(settings.skip_special_tokens)]
        text = SampleText(detokenizer, prompt, settings.params.stop, settings.include_stop_str_in_output)
        return text.add(completion.token_ids, completion.stop_reason, last=True)


def as_vllm_output(output: outputs.RequestOutput, request_id: str, settings: Settings, texts: Texts) -> RequestOutput:
    def convert(sample: outputs.Completion) -> CompletionOutput:
        pairs = zip(sample.token_ids, sample.sampler_logprobs, strict=True)
        at_eos = isinstance(sample.stop_reason, int) and sample.stop_reason not in settings.params.stop_token_ids
        return CompletionOutput(
            index=sample.index,
            text=texts.of(output.prompt_token_ids, sample, settings) or "",
            token_ids=sample.token_ids,
            cumulative_logprob=sum(sample.sampler_logprobs) if settings.logprobs else None,
            logprobs=[{token: Logprob(value)} for token, value in pairs] if settings.logprobs else None,
            finish_reason=sample.finish_reason,
            stop_reason=None if at_eos else sample.stop_reason,
        )

    return RequestOutput(request_id, output.prompt_token_ids, list(map(convert, output.outputs)))
