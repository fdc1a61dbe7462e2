"""Errors as OpenAI's and vLLM's clients expect them: a status, and `{"error": {message, type, param, code}}`."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ..errors import ConfigError, DeadEndError, InvalidRequestError, NotReadyError, RolloutError, WorkerDiedError

_STATUSES = {InvalidRequestError: 400, ConfigError: 400, DeadEndError: 400, NotReadyError: 503, WorkerDiedError: 503}
_MAX_MESSAGE_LENGTH = 2000
_MAX_PROBLEMS = 4


class ApiError(RolloutError):
    """An error with a status of its own. `param` names the field of the request that is at fault."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.headers = status, param, headers


def error_body(error: Exception) -> bytes:
    return _body(_as_api_error(error))


def error_response(error: Exception) -> Response:
    known = _as_api_error(error)
    return Response(_body(known), known.status, known.headers, "application/json")


def add_error_handlers(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (RolloutError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)


def _body(error: ApiError) -> bytes:
    kind = HTTPStatus(error.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    fields = {"message": str(error)[:_MAX_MESSAGE_LENGTH], "type": kind, "param": error.param, "code": error.status}
    return json.dumps({"error": fields}).encode()  # as ASCII, since it may quote text that is not valid Unicode


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, str(error.detail), headers=error.headers)
    if isinstance(error, RequestValidationError):
        problems = error.errors()[:_MAX_PROBLEMS]
        param = next((part[:80] for part in problems[0]["loc"][1:2] if isinstance(part, str)), None)
        return ApiError(400, "; ".join(map(_describe, problems)), param=param)
    if isinstance(error, RolloutError):
        return ApiError(next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500), str(error))
    return ApiError(500, f"the server failed with {type(error).__name__}; its log has the details")


def _describe(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "json_invalid":
        return f"the body is not valid JSON: {problem['ctx']['error']}"
    place = ".".join(f"{part!s:.80}" for part in problem["loc"][1:]) or f"the {problem['loc'][0]}"
    return f"{place}: {problem['msg'].removeprefix('Value error, ')}"
