"""The FastAPI app of examples/serve.py."""

import asyncio
import importlib
import math
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout import NotReadyError

from .models import fixed
from .processes import LOOPBACK, ROOT, addresses, family, free_port, python, wait_until_gone
from .waiting import wait_for
from .web_client import Client

CHAT = [{"role": "user", "content": "3 + 4"}]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def server():
    """The example as a user starts it. SIGTERM must leave none of its processes."""
    client = Client(free_port())
    with python("examples/serve.py", "--tiny", "--port", client.port, HF_HUB_OFFLINE="1") as process:
        wait_for(lambda: process.poll() is not None or listens(client.port))
        assert process.poll() is None
        yield process, client
        pids = client.pids()
        process.terminate()
        wait_until_gone(process.pid, *pids)


@pytest.fixture
def client(server):
    return server[1]


def test_it_listens_on_loopback_only(server):
    assert {"127.0.0.1"} <= addresses(family(server[0].pid)) <= LOOPBACK


def test_chat_text_and_ids_give_the_same_samples_when_asked_at_once(client):
    params = {"n": 2, "max_tokens": 6, "ignore_eos": True, "seed": 1}
    first = client.generate(CHAT, **params)
    assert [(len(own["token_ids"]), len(own["logprobs"])) for own in first["outputs"]] == [(6, 6)] * 2
    with ThreadPoolExecutor() as threads:
        others = list(
            threads.map(lambda prompt: client.generate(prompt, **params), ["3 + 4=", first["prompt_token_ids"]])
        )
    texts = [[own["text"] for own in output["outputs"]] for output in (first, *others)]
    assert texts[0] == texts[1] == texts[2] and len(set(texts[0])) == 2


def test_an_answer_that_holds_infinity_is_still_json(client):
    assert client.generate(CHAT, max_tokens=1, logit_bias={5: -math.inf})["params"]["logit_bias"] == {"5": None}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "JSON decode error"),
        ([5, 6], "valid dictionary"),
        ({}, "expected a string, token ids or chat messages"),
        ({"prompt": ""}, "it is empty"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": [5, 9999]}, "position 1 holds 9999"),
        ({"prompt": [5] * 3000}, "3000 tokens, and the limit is 2048"),
        ({"prompt": [{"content": "3"}]}, "'role'"),
        ({"prompt": "3", "temperature": -1}, "temperature must be"),
        ({"prompt": "3", "max_token": 4}, "did you mean 'max_tokens'"),
    ],
)
def test_bad_input_gets_a_422_that_names_the_cause(client, body, cause):
    assert cause in str(client.ask("/generate", body, status=422)["detail"])


def test_a_request_is_aborted_when_its_client_goes_away(client):
    before = client.ask("/stats")
    with client.sent("/generate", {"prompt": "3", "n": 256, "max_tokens": 2000, "ignore_eos": True}):
        wait_for(lambda: client.ask("/stats")["running_sequences"])
    wait_for(lambda: not any(map(client.ask("/stats").get, ["running_sequences", "waiting_sequences"])))
    assert client.ask("/stats")["generated_tokens"] - before["generated_tokens"] < 256 * 2000
    assert client.generate("3", max_tokens=1)["outputs"][0]["token_ids"]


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
