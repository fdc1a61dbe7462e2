"""Turns a request away before any route sees it: for its key, its origin, or the size and shape of its body."""

import asyncio
import hmac
import ipaddress
import re

import numpy as np
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError, error_response
from .options import ServerOptions

MAX_NESTING = 64
MAX_CONTAINERS, MAX_KEYS = 1 << 18, 1 << 19
"""JSON is parsed in the event loop. Lists, objects and keys take far more time and memory than their few bytes."""
_SMALL_BODY_BYTES = 1 << 18
"""Measuring the structure of a larger body would hold the event loop up."""
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
"""What each bracket adds to the depth, as a signed byte."""
_PORT = re.compile(r":\d*$")


class Guard:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._options = app, options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        if request.method == "GET" and scope["path"].removeprefix(scope.get("root_path", "")) == "/health":
            return await self._app(scope, receive, send)  # anyone may ask, so no body is waited for
        try:
            self._check_caller(request)
            unread = [await self._read_body(request)]
        except ApiError as error:
            return await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            return

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        await self._app(scope, replay, send)

    def _check_caller(self, request: Request) -> None:
        if self._options.api_key:
            return _check_key(request.headers, self._options.api_key)
        _refuse_web_pages(request.headers)
        if not self._options.trusted_network:
            _require_loopback(request)

    async def _read_body(self, request: Request) -> bytes:
        limit, declared = self._options.max_body_bytes, request.headers.get("content-length", "")
        if declared.isdecimal():
            _check_size(int(declared), limit)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            _check_size(len(body), limit)
        if not (whole := bytes(body)):
            return whole
        # A page can send a form to any address without asking, but not JSON.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the body must be JSON, sent with Content-Type: application/json")
        if len(whole) <= _SMALL_BODY_BYTES:
            check_structure(whole)
        else:
            await asyncio.to_thread(check_structure, whole)
        return whole


def is_loopback(host: str) -> bool:
    """A name counts only if it is `localhost`, since the owner of any other can point it anywhere."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _check_key(headers: Headers, key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
        message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
        raise ApiError(401, message, headers={"WWW-Authenticate": "Bearer"})


def _refuse_web_pages(headers: Headers) -> None:
    """Browsers set these headers, and a page cannot remove them. `none` means that the user typed the address."""
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        raise ApiError(403, "a server without an API key takes no requests from web pages")


def _require_loopback(request: Request) -> None:
    """The app may be mounted in a server that listens anywhere. A page may also point its own name at 127.0.0.1."""
    address, port = request.scope.get("server") or ("", None)
    name = _PORT.sub("", request.headers.get("host", "localhost"))
    # TRL's default host is 0.0.0.0, which leads to loopback. A page that posts there still has to send its Origin.
    if not (is_loopback(name) or name == "0.0.0.0") or not (port is None or is_loopback(address)):
        raise ApiError(
            403, "this server answers only at localhost or a loopback address; give it api_key or trusted_network"
        )


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"the body has more than max_body_bytes={limit} bytes")


def check_structure(body: bytes) -> None:
    """It reads the bytes, because a parser would have to recurse as deep as they go."""
    if b"\0" in body[:4]:
        raise ApiError(400, "the body must be JSON in UTF-8")
    structure = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if len(structure) <= MAX_NESTING:  # as in most requests of token ids
        return
    marks = np.frombuffer(structure, np.uint8)
    quotes = marks == ord('"')
    outside = marks[~(np.logical_xor.accumulate(quotes) | quotes)].tobytes()
    steps = np.frombuffer((brackets := outside.translate(_STEPS, b":"))[: 2 * MAX_CONTAINERS + 1], np.int8)
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise ApiError(400, f"the body nests more than {MAX_NESTING} levels deep")
    if len(brackets) > 2 * MAX_CONTAINERS or len(outside) - len(brackets) > MAX_KEYS:
        raise ApiError(400, f"the body has more than {MAX_CONTAINERS} lists and objects, or more than {MAX_KEYS} keys")
