"""Adds this package's routes to an app."""

from fastapi import Depends, FastAPI, Request

from ...errors import InvalidRequestError
from ..state import ServerState
from . import info_routes, pause_routes, weight_routes
from .controller import Controller


def add_control_routes(app: FastAPI, state: ServerState) -> None:
    """Without the option `control`, only those that describe the server."""
    app.include_router(info_routes.router)
    if not state.options.control:
        return
    app.state.controller = Controller(state)
    for routes in (pause_routes, weight_routes):
        app.include_router(routes.router, dependencies=[Depends(_refuse_what_is_not_read)])


async def _refuse_what_is_not_read(request: Request) -> None:
    """Otherwise a misplaced `mode` would mean its default, which aborts every request."""
    route = request.scope["route"]
    names = [field.alias for field in route.dependant.query_params]
    takes = f"its query takes {', '.join(names) or 'nothing'}"
    if unknown := [name for name in request.query_params if name not in names]:
        raise InvalidRequestError(f"{route.path} has no query parameter {unknown[0]!r:.80}; {takes}")
    if route.body_field is None and (await request.body()).strip() not in (b"", b"{}", b"null"):
        raise InvalidRequestError(f"{route.path} reads no body; {takes}")
