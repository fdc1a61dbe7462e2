"""A FastAPI app of your own that owns a pool, with rollout's server mounted in it. It works under `uvicorn --reload`.

    curl localhost:8000/v1/chat/completions --json '{"messages": [{"role": "user", "content": "What is 3 + 4?"}]}'

It answers only on loopback, unless it has `--api-key` or `--trusted-network`. docs/server.md lists the routes.
"""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI
from sums import add_model_arguments, device, model_from

import rollout
import rollout.server


def create_app(model: str, *, api_key: str | None = None, trusted_network: bool = False, **options: Any) -> FastAPI:
    """The pool lasts from start-up to shutdown, so a process that only imports the app starts no workers."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with rollout.RolloutPool(model, **options) as app.state.pool:
            routes = rollout.server.create_app(app.state.pool, api_key=api_key, trusted_network=trusted_network)
            app.mount("/", routes)
            async with rollout.server.lifespan(routes):  # FastAPI does not run that of a mounted app
                yield

    return FastAPI(lifespan=lifespan, openapi_url=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_arguments(parser, trains=False)
    parser.add_argument("--devices", type=device, nargs="+", help="default: one replica, on GPUs that Ray picks")
    parser.add_argument("--tensor-parallel-size", type=int, default=1, help="devices per replica")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--api-key", help="what clients must send as their bearer token")
    parser.add_argument("--trusted-network", action="store_true", help="answer other machines without a key")
    args = parser.parse_args()

    rollout.start_local_ray(log_to_driver=False)  # if it started later, it would take SIGTERM from uvicorn
    options = {"devices": args.devices, "tensor_parallel_size": args.tensor_parallel_size, "seed": args.seed}
    with model_from(args) as (model, _):
        app = create_app(model, api_key=args.api_key, trusted_network=args.trusted_network, max_num_seqs=64, **options)
        uvicorn.run(app, host=args.host, port=args.port, timeout_graceful_shutdown=5)


if __name__ == "__main__":
    main()
