"""Puts the routes, the guard and the error handlers together."""

from typing import Any

from fastapi import FastAPI

from ..engine.client.engine_client import EngineClient
from ..errors import ConfigError
from .control.routes import add_control_routes
from .errors import add_error_handlers
from .guard import Guard
from .options import ServerOptions
from .routes import chat, completions, generate, info
from .shutdown import lifespan
from .state import ServerState


def create_app(
    engine: EngineClient, *, api_key: str | None = None, model_name: str | None = None, **options: Any
) -> FastAPI:
    """An ASGI app that serves an `Engine` or a pool, which stays the caller's. docs/server.md lists the options."""
    parsed = ServerOptions.parse({"api_key": api_key, "model_name": model_name, **options})
    if not isinstance(engine, EngineClient):
        raise ConfigError(f"engine must be an Engine or a RolloutPool, but is a {type(engine).__name__}")
    # FastAPI would report each request to the OpenTelemetry providers of the process, which are the trainer's.
    quiet: Any = dict.fromkeys(("tracing", "metrics", "logs", "operation_spans", "auto_configure"), False)
    app = FastAPI(
        title="rollout", docs_url=None, redoc_url=None, redirect_slashes=False, telemetry=quiet, lifespan=lifespan
    )
    app.state.server = ServerState(engine, parsed)
    app.add_middleware(Guard, options=parsed)
    add_error_handlers(app)
    for routes in (chat, completions, generate, info):
        app.include_router(routes.router)
    add_control_routes(app, app.state.server)
    return app
