"""Serves an `Engine` or a pool over HTTP, to the clients of OpenAI and vLLM. See docs/server.md."""

try:
    import fastapi  # noqa: F401
    import prometheus_client  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"the server needs {error.name}; install the extra with pip install 'rollout-actor[server]'", name=error.name
    ) from error

from .app import create_app
from .background import Server, serve
from .shutdown import lifespan

__all__ = ["Server", "create_app", "lifespan", "serve"]
