"""The routes that do not generate. Those that are not coroutines run in a thread."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic_core import to_json

from ...errors import InvalidRequestError, RolloutError
from ..errors import ApiError
from ..prompts import MAX_COUNTED_TOKENS
from ..protocol import DetokenizeRequest, TokenizeRequest
from ..state import ServerState, State

router = APIRouter()


@router.get("/health")
async def health(state: State) -> Response:
    """An engine that is paused or asleep is healthy. It needs no key, so it gives no details."""
    try:
        state.engine.workers()
    except RolloutError:
        raise ApiError(503, "the engine is closed, or has lost all its replicas") from None
    return Response()


@router.get("/v1/models")
async def models(state: State) -> dict[str, Any]:
    return {"object": "list", "data": [_card(state)]}


@router.get("/v1/models/{name:path}")
async def model(name: str, state: State) -> dict[str, Any]:
    state.check_model(name)
    return _card(state)


@router.post("/tokenize")
def tokenize(request: TokenizeRequest, state: State) -> Response:
    state.check_model(request.model)
    if (request.prompt is None) == (not request.messages):
        raise InvalidRequestError("give either prompt or messages")
    if request.prompt is None:
        ids = state.encoder.encode_chat(request, overlong=True).tolist()
    else:
        special = request.add_special_tokens is not False
        ids = state.encoder.encode(request.prompt, add_special_tokens=special, overlong=True).tolist()
    names = state.model.tokenizer.convert_ids_to_tokens(ids) if request.return_token_strs else None
    return _json({"count": len(ids), "max_model_len": state.model.max_model_len, "tokens": ids, "token_strs": names})


@router.post("/detokenize")
def detokenize(request: DetokenizeRequest, state: State) -> Response:
    state.check_model(request.model)
    if state.model.tokenizer is None:
        raise InvalidRequestError("the model has no tokenizer; give the engine the tokenizer= option")
    if len(request.tokens) > MAX_COUNTED_TOKENS:
        raise InvalidRequestError(f"there are {len(request.tokens)} tokens, and the limit is {MAX_COUNTED_TOKENS}")
    return _json({"prompt": state.vocabulary.decode(state.encoder.encode(request.tokens))})


def _card(state: ServerState) -> dict[str, Any]:
    return {
        "id": state.model_name,
        "object": "model",
        "created": state.created,
        "owned_by": "rollout",
        "root": state.model.name,
        "parent": None,
        "max_model_len": state.model.max_model_len,
    }


def _json(answer: dict[str, Any]) -> Response:
    """FastAPI would encode a dict in the event loop."""
    return Response(to_json(answer), media_type="application/json")
