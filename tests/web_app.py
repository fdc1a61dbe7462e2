"""An app that holds a pool of two ranks, for `uvicorn --reload`."""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI

from rollout import RolloutPool, SamplingParams


@asynccontextmanager
async def lifespan(app):
    with RolloutPool(os.environ["MODEL"], devices=["cpu", "cpu"], tensor_parallel_size=2) as app.state.pool:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/")
async def complete(prompt: list[int]):
    output = await app.state.pool.submit(prompt, SamplingParams(max_tokens=4, ignore_eos=True, seed=0))
    return {"tokens": output.outputs[0].token_ids, "pids": [worker.pid for worker in app.state.pool.workers()]}
