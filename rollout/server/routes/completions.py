"""`/v1/completions`: one prompt or several, as text or as token ids."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

from fastapi import APIRouter, Response

from ...engine.detokenizer import SampleText
from ...engine.protocol import Sample
from ...errors import InvalidRequestError
from .. import logprobs
from ..generation import Generation
from ..protocol import CompletionRequest
from ..response import GenerationResponse
from ..state import ServerState, State

DEFAULT_MAX_TOKENS = 16

router = APIRouter()


@router.post("/v1/completions")
async def complete(request: CompletionRequest, state: State) -> Response:
    return GenerationResponse(TextGeneration(state, request))


@dataclass
class _Choice:
    text: SampleText
    offset: int = 0


class TextGeneration(Generation):
    id_prefix = "cmpl-"

    def __init__(self, state: ServerState, request: CompletionRequest) -> None:
        prompt: Any = request.prompt
        self._given = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
        super().__init__(state, request, request, len(self._given))
        self._request, self.tokenises = request, isinstance(self._given[0], str)
        self._choices: dict[int, _Choice] = {}

    def prepare(self) -> None:
        request, encoder = self._request, self.state.encoder
        if (asked := request.max_tokens) == 0 and not request.echo:
            raise InvalidRequestError("max_tokens must be at least 1, unless echo is true")
        prompts, overlong = [], request.truncate_prompt_tokens is not None
        for given in self._given:
            ids = encoder.encode(given, add_special_tokens=request.add_special_tokens, overlong=overlong)
            prompts.append(encoder.truncate(ids, request, asked))
            encoder.require_room(prompts[-1], 1 if asked is None else asked)
        max_tokens = asked if "max_tokens" in request.model_fields_set else DEFAULT_MAX_TOKENS
        score_ks = [k for k in (request.prompt_logprobs, request.logprobs if request.echo else None) if k is not None]
        constraint = {} if (schema := request.answer_schema) is None else {"structured_outputs": {"json": schema}}
        self.plan(prompts, max_tokens, request.logprobs, max(score_ks, default=None), **constraint)

    def choice(self, index: int, part: Sample) -> dict[str, Any]:
        request, vocabulary = self._request, self.state.vocabulary
        prompt = self.prompts[number := index // request.n]
        if first := index not in self._choices:
            detokenizer = vocabulary.detokenizer(request.skip_special_tokens)
            text = SampleText(detokenizer, prompt, self.params.stop, request.include_stop_str_in_output)
            self._choices[index] = _Choice(text)
        echoes = first and request.echo
        return self.common_fields(index, part, request.return_token_ids) | {
            "text": (self._prompt_text(number) if echoes else "")
            + self._choices[index].text.add(part.tokens, part.stop_reason, bool(part.finish_reason)),
            "logprobs": None if request.logprobs is None else self._logprobs(index, part, echoes),
            "prompt_token_ids": prompt.tolist() if first and request.return_token_ids else None,
            "prompt_logprobs": self.prompt_logprobs(number) if first else None,
        }

    def envelope(self, choices: list[dict[str, Any]], first: bool) -> dict[str, Any]:
        head = {"id": self.id, "object": "text_completion", "created": self.created}
        return head | {"model": self.state.model_name, "choices": choices}

    def _prompt_text(self, number: int) -> str:
        if isinstance(given := self._given[number], str) and self._request.truncate_prompt_tokens is None:
            return given
        return self.state.vocabulary.decode(self.prompts[number])

    def _logprobs(self, index: int, part: Sample, echoes: bool) -> dict[str, Any]:
        request, choice, tops = self._request, self._choices[index], logprobs.likeliest(part, self.params)
        tokens, values = part.tokens, list[float | None](part.sampler_logprobs)
        if echoes:
            prompt, scores = self.prompts[index // request.n], self.scores[index // request.n]
            tokens, values = prompt + tokens, [None, *scores.logprobs, *values]
            tops = [{}, *(dict(islice(top.items(), request.logprobs)) for top in scores.top), *tops]
        as_ids = request.return_tokens_as_token_ids or self.state.model.tokenizer is None
        label = logprobs.id_label if as_ids else lambda token: self.state.vocabulary.spelling(token)[0]
        entries = logprobs.for_completion(tokens, values, tops, label, choice.offset)
        choice.offset += sum(map(len, entries["tokens"]))
        return entries
