"""The example's app with a pool of two ranks, for `uvicorn --reload --app-dir examples`."""

import os

from serve import create_app

app = create_app(os.environ["MODEL"], devices=["cpu", "cpu"], tensor_parallel_size=2)


@app.get("/pids")
def pids():
    return [worker.pid for worker in app.state.pool.workers()]
