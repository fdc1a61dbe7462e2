"""Adds this package's routes to an app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI

from ..state import ServerState
from . import info_routes, pause_routes, weight_routes
from .controller import Controller


def add_control_routes(app: FastAPI, state: ServerState) -> None:
    """Without the option `control`, only those that describe the server."""
    app.include_router(info_routes.router)
    if not state.options.control:
        return
    app.state.controller = controller = Controller(state)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await controller.close()

    router = APIRouter(lifespan=lifespan)
    router.include_router(pause_routes.router)
    router.include_router(weight_routes.router)
    app.include_router(router)
