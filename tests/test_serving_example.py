"""The FastAPI app of examples/serve.py."""

import asyncio
import importlib
import socket

import pytest

from rollout import NotReadyError

from .models import fixed
from .processes import LOOPBACK, ROOT, addresses, family, free_port, python, wait_until_gone
from .server.client import Client
from .waiting import wait_for

CHAT = [{"role": "user", "content": "3 + 4"}]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_it_serves_on_loopback_and_sigterm_leaves_none_of_its_processes():
    port = free_port()
    with python("examples/serve.py", "--tiny", "--port", port, HF_HUB_OFFLINE="1") as process:
        wait_for(lambda: process.poll() is not None or listens(port))
        with Client(f"http://127.0.0.1:{port}") as client:
            answer = client.openai.chat.completions.create(
                model="any", messages=CHAT, n=2, max_tokens=6, extra_body={"ignore_eos": True}
            )
            assert (len(answer.choices), answer.usage.completion_tokens) == (2, 12)
            assert "/v1/completions" in client.ask("/openapi.json")["paths"]
            assert "web pages" in client.refusal("/v1/models", status=403, Origin="https://example.invalid")
        members = family(process.pid)
        assert {"127.0.0.1"} <= addresses(members) <= LOOPBACK
        process.terminate()
        wait_until_gone(*(member.pid for member in members))


def test_shutdown_closes_the_pool_though_the_process_and_its_ray_go_on(local_ray, folder, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    app = importlib.import_module("serve").create_app(folder, devices="cpu")

    async def start_and_stop():
        async with app.router.lifespan_context(app):
            return app.state.pool.workers()

    (worker,) = asyncio.run(start_and_stop())
    with pytest.raises(NotReadyError, match="closed"):
        app.state.pool.generate([[5]], fixed(1))
    wait_until_gone(worker.pid)
