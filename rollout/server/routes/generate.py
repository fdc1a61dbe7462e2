"""`/inference/v1/generate`: token ids in, and token ids out."""

from typing import Any

from fastapi import APIRouter, Response

from ...engine.protocol import Sample
from ...errors import InvalidRequestError
from .. import logprobs
from ..generation import Generation
from ..protocol import GenerateRequest
from ..response import GenerationResponse
from ..state import ServerState, State

router = APIRouter()


@router.post("/inference/v1/generate")
async def generate(request: GenerateRequest, state: State) -> Response:
    return GenerationResponse(TokenGeneration(state, request))


class TokenGeneration(Generation):
    def __init__(self, state: ServerState, request: GenerateRequest) -> None:
        super().__init__(state, request, request.sampling_params)
        self._request = request

    def prepare(self) -> None:
        """As in vLLM, the context may cut `max_tokens` on this route."""
        sampling, encoder = self._request.sampling_params, self.state.encoder
        if sampling.max_tokens == 0:
            raise InvalidRequestError("max_tokens must be at least 1")
        prompt = encoder.encode(self._request.token_ids)
        encoder.require_room(prompt, 1)
        self.plan([prompt], sampling.max_tokens, sampling.logprobs, sampling.prompt_logprobs)

    def choice(self, index: int, part: Sample) -> dict[str, Any]:
        wanted = self._request.sampling_params.logprobs is not None
        entries = logprobs.for_generate(part, logprobs.likeliest(part, self.params)) if wanted else None
        return self.common_fields(index, part, with_ids=True) | {"logprobs": entries}

    def envelope(self, choices: list[dict[str, Any]], first: bool) -> dict[str, Any]:
        return {
            "request_id": self.id,
            "model": self.state.model_name,
            "created": self.created,
            "choices": choices,
            "prompt_token_ids": self.prompts[0].tolist() if first and self._request.return_token_ids else None,
            "prompt_logprobs": self.prompt_logprobs(0) if first else None,
        }
