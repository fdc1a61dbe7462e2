"""A FastAPI app around a pool. Concurrent requests run in one batch, and equal prompts are computed once.

    curl localhost:8000/generate --json '{"prompt": [{"role": "user", "content": "What is 3 + 4?"}], "n": 2}'

`prompt` is a string, token ids or chat messages, and the other keys are those of `SamplingParams`. There is no
authentication, so it listens on loopback unless `--host` says otherwise.
"""

import argparse
import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import to_json
from sums import add_model_arguments, device, model_from

import rollout

STATUS = {rollout.InvalidRequestError: 422, rollout.NotReadyError: 503, rollout.WorkerDiedError: 503}
routes = APIRouter()


@routes.post("/generate")
async def generate(body: dict[str, Any], request: Request) -> Response:
    future = request.app.state.pool.submit(body.pop("prompt", None), body)
    watcher = asyncio.create_task(on_disconnect(request, future.abort))
    try:
        output = await future
    finally:
        watcher.cancel()
    # JSON has no -inf, which a logprob may be, and no NumPy arrays, such as `routed_experts`.
    return Response(to_json(output, inf_nan_mode="null", fallback=np.ndarray.tolist), media_type="application/json")


async def on_disconnect(request: Request, callback: Callable[[], None]) -> None:
    """The server does not stop a handler whose client has gone."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    callback()


# These two wait for the workers. As they are not coroutines, FastAPI runs them off the event loop.
@routes.get("/stats")
def stats(request: Request) -> dict[str, float]:
    return request.app.state.pool.stats()


@routes.get("/workers")
def workers(request: Request) -> list[rollout.WorkerInfo]:
    return request.app.state.pool.workers()


async def explain(request: Request, error: rollout.RolloutError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, STATUS.get(type(error), 500))


def create_app(model: str, **options: Any) -> FastAPI:
    """The pool lasts from start-up to shutdown, so a process that only imports the app starts no workers."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with rollout.RolloutPool(model, **options) as app.state.pool:
            yield

    app = FastAPI(lifespan=lifespan, exception_handlers={rollout.RolloutError: explain})
    app.include_router(routes)
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_arguments(parser, trains=False)
    parser.add_argument("--devices", type=device, nargs="+", help="default: one replica, on GPUs that Ray picks")
    parser.add_argument("--tensor-parallel-size", type=int, default=1, help="devices per replica")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    rollout.start_local_ray(log_to_driver=False)  # if it started later, it would take SIGTERM from uvicorn
    options = {"devices": args.devices, "tensor_parallel_size": args.tensor_parallel_size, "seed": args.seed}
    with model_from(args) as (model, _):
        uvicorn.run(create_app(model, max_num_seqs=64, **options), host=args.host, port=args.port)


if __name__ == "__main__":
    main()
