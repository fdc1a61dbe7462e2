"""Who may call the server, what it refuses, and how requests and the server itself end."""

import asyncio
import contextlib
import json
import logging
import resource
import socket
import threading
from pathlib import Path

import httpx2
import psutil
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import rollout
from rollout import ConfigError
from rollout.engine.client.prompts import Encoder
from rollout.server import connections, create_app, serve

from ..processes import run_python
from ..waiting import wait_for
from .client import Client, answer_of, events_of
from .policy import QUESTION

COMPLETE = "/v1/completions"
SHORT = {"prompt": [5], "max_tokens": 1}
ENDLESS = {"prompt": [5], "n": 200, "max_tokens": 1000, "ignore_eos": True}


def is_idle(engine):
    return not any(map(engine.stats().get, ["running_sequences", "waiting_sequences"]))


def in_app(app, talk, url="http://localhost"):
    """Runs `talk` with a client that calls the app directly, as a server at `url` would."""

    async def run():
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url=url) as client:
            return await talk(client)

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"host": "0.0.0.0"}, "give an api_key, or trusted_network=True"),
        ({"host": ""}, "host must be"),
        ({"port": 70_000}, "port must be"),
        ({"api_key": ""}, "api_key must be"),
        ({"max_body_byte": 5}, "did you mean 'max_body_bytes'"),
        ({"response_template": "herms"}, "did you mean 'hermes'"),
        ({"response_template": {"fields": {}}}, "response template is not valid"),
        ({"enable_return_routed_experts": True}, "needs a model with experts"),
    ],
)
def test_a_bad_or_unsafe_option_is_refused(engine, options, cause):
    with pytest.raises(ConfigError, match=cause):
        serve(engine, **options)


def test_a_port_in_use_is_named(engine, client):
    with pytest.raises(ConfigError, match=f"cannot listen on {client.url.removeprefix('http://')}"):
        serve(engine, port=int(client.url.rpartition(":")[2]))


def test_without_the_extra_the_error_names_it():
    code = "import sys; sys.modules['fastapi'] = None\ntry: import rollout.server\nexcept ImportError as e: print(e)"
    assert "pip install 'rollout-actor[server]'" in run_python("-c", code)


def test_a_key_guards_every_route_but_health(engine):
    with serve(engine, api_key="secret") as server, Client(server.url) as client:
        assert client.ask("/health") is None
        paths = client.ask("/openapi.json", Authorization="Bearer secret")["paths"]
        for path in {*paths, "/openapi.json", "/health/", "/nothing"} - {"/health"}:
            for headers in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer \xe9"}):
                assert "API key" in client.refusal(path, {} if "post" in paths.get(path, ()) else None, 401, **headers)
        assert client.ask(COMPLETE, SHORT, Authorization="Bearer secret", Host="trainer.example.invalid")["choices"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://example.invalid", "Host": "0.0.0.0:8000"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "rebound.example.invalid:8000"}, 403),
        ({"Host": "localhost.example.invalid"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
    ],
)
def test_a_web_page_cannot_drive_a_keyless_server(client, headers, status):
    assert client.refusal(COMPLETE, SHORT, status, **headers)


@pytest.mark.parametrize("host", ["localhost:8000", "[::1]:8000", "127.0.0.1", "0.0.0.0:8000"])
def test_loopback_may_have_any_of_its_names(client, host):
    assert client.ask(COMPLETE, SHORT, Host=host)["choices"]


@pytest.mark.parametrize(("trusted", "statuses"), [(False, [403, 403]), (True, [200, 403])])
def test_an_app_that_is_served_on_another_address_needs_a_trusted_network(engine, trusted, statuses):
    async def talk(client):
        both = [{"Host": "localhost"}, {"Origin": "http://192.0.2.1:8000"}]
        return [(await client.post(COMPLETE, json=SHORT, headers=headers)).status_code for headers in both]

    assert in_app(create_app(engine, trusted_network=trusted), talk, "http://192.0.2.1:8000") == statuses


def test_deep_nesting_is_refused_but_brackets_in_text_are_not(client):
    assert "64 levels" in client.refusal(COMPLETE, b'{"prompt": "\\\\", "user": ' + b"[" * 500_000)
    assert "UTF-8" in client.refusal(COMPLETE, json.dumps(SHORT).encode("utf-16"))
    assert client.ask(COMPLETE, SHORT | {"prompt": '\\"' + "[" * 100, "user": json.loads("[" * 63 + "]" * 63)})


def test_a_body_of_very_many_small_parts_is_refused_before_it_is_parsed(client):
    assert "262144 lists and objects" in client.refusal(COMPLETE, b'{"user": [' + b"[]," * 2**18)
    assert "524288 keys" in client.refusal(COMPLETE, b'{"user": {' + b'"":0,' * 2**19)
    assert client.ask(COMPLETE, SHORT | {"user": "[]:" * 2**20})
    for prompt in ([5], "a"):
        assert "65537 prompts, and the limit is 65536" in client.refusal(COMPLETE, {"prompt": [prompt] * 65_537})
    calls = [{"function": {"name": "f", "arguments": '{"a": [' + "[]," * 2**17 + "0]}"}}] * 2
    assert "lists and objects" in client.refusal(
        "/tokenize", {"messages": [{"role": "assistant", "tool_calls": calls}]}
    )


def test_connections_that_send_no_request_do_not_keep_others_out(engine, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.5, raising=False)
    monkeypatch.setattr(connections, "most_connections", lambda: 3)
    with serve(engine, api_key="secret") as server, contextlib.ExitStack() as stack:
        address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
        silent, slow, bodiless = (stack.enter_context(socket.create_connection(address, 30)) for _ in range(3))
        slow.sendall(b"GET /health HTTP/1.1\r\n")
        bodiless.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nContent-Length: 5\r\n\r\n")
        assert (silent.recv(1), slow.recv(1), bodiless.recv(12)) == (b"", b"", b"HTTP/1.1 200")
        assert stack.enter_context(Client(server.url)).ask("/health") is None


def test_the_limits_on_the_body_and_the_queue(engine):
    with serve(engine, max_body_bytes=1000, max_queued_samples=200) as server, Client(server.url) as client:
        assert "max_body_bytes=1000" in client.refusal(COMPLETE, {"prompt": "x" * 5_000_000}, 413)
        assert "max_body_bytes=1000" in client.refusal(COMPLETE, iter([b" " * 600] * 3), 413)
        assert client.refusal(COMPLETE, b"", 413, **{"Content-Length": "1001"})
        assert "max_queued_samples is 200" in client.refusal(COMPLETE, SHORT | {"n": 201})
        with client.sent(COMPLETE, ENDLESS):
            wait_for(lambda: not is_idle(engine))
            assert "the queue is full" in client.refusal(COMPLETE, SHORT, 429)
        wait_for(lambda: is_idle(engine))
        assert len(client.ask(COMPLETE, SHORT | {"n": 200})["choices"]) == 200


@pytest.mark.slow
def test_a_burst_beyond_the_limit_on_open_files_is_answered_and_leaves_the_limit(engine):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    low = (4 * psutil.Process().num_fds() + 64, limits[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, low)
    try:
        with serve(engine) as server:
            assert resource.getrlimit(resource.RLIMIT_NOFILE) == low
            burst = low[0] + 20
            assert int(run_python(Path(__file__).with_name("load.py"), server.url, burst, burst)) == burst
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_its_request(engine, client, stream):
    before = engine.stats()["generated_tokens"]
    with client.sent(COMPLETE, ENDLESS | {"stream": stream}):
        wait_for(lambda: engine.stats()["generated_tokens"] > before)
    wait_for(lambda: is_idle(engine))
    assert engine.stats()["generated_tokens"] - before < 200 * 1000


@pytest.mark.parametrize("path", [COMPLETE, "/tokenize"])
def test_other_requests_are_answered_while_one_is_tokenised(client, monkeypatch, path):
    began, may_end, tokenise = threading.Event(), threading.Event(), Encoder._tokenise

    def slowly(*arguments):
        began.set()
        assert may_end.wait(120)
        return tokenise(*arguments)

    monkeypatch.setattr(Encoder, "_tokenise", slowly)
    with client.sent(path, {"prompt": "x"}) as connection:
        assert began.wait(120) and client.ask(COMPLETE, SHORT)["choices"]
        may_end.set()
        assert answer_of(connection)


@pytest.mark.parametrize(
    ("path", "body"), [(COMPLETE, {"prompt": "x"}), ("/v1/chat/completions", {"messages": QUESTION})]
)
def test_token_ids_do_not_queue_behind_texts(engine, path, body):
    """More texts than asyncio's executor ever has threads wait for the tokenizer."""
    state = (app := create_app(engine)).state.server

    async def talk(client):
        with state.encoder._plain[False]._lock:
            texts = [asyncio.create_task(client.post(path, json=body | {"max_tokens": 1})) for _ in range(33)]
            while state.gate.queued_samples < len(texts):
                await asyncio.sleep(0.001)
            ids = {"token_ids": [5], "sampling_params": {"max_tokens": 1}}
            first = await asyncio.wait_for(client.post("/inference/v1/generate", json=ids), 30)
        return {answer.status_code for answer in (first, *await asyncio.gather(*texts))}

    assert in_app(app, talk) == {200}


def test_a_closed_gate_holds_new_requests_and_spares_the_trainer_s_own(engine):
    gate = (app := create_app(engine)).state.server.gate

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.001)

    async def talk(client):
        running = asyncio.create_task(client.post(COMPLETE, json=ENDLESS | {"prompt": [5, 6], "prompt_logprobs": 1}))
        await until(lambda: not is_idle(engine))
        own = engine.submit([5], {"max_tokens": 30, "ignore_eos": True})
        await gate.close()
        held = asyncio.create_task(client.post(COMPLETE, json=SHORT))
        await until(lambda: gate.held_requests)
        gate.abort_all()
        await gate.drain()
        aborted = (await running).json()["choices"][0]
        assert (aborted["finish_reason"], len(aborted["prompt_logprobs"])) == ("abort", 2)
        assert (await own).outputs[0].finish_reason == "length" and not held.done()
        gate.open()
        assert (await held).status_code == 200 and gate.queued_samples == 0

    in_app(app, talk)


def test_closing_answers_what_is_under_way_and_leaves_the_process_as_it_was(engine, caplog):
    caplog.set_level(logging.INFO)
    threads, handlers = set(threading.enumerate()), logging.getLogger("uvicorn.access").handlers[:]
    server = serve(engine)
    with Client(server.url) as client, client.sent(COMPLETE, ENDLESS | {"n": 20, "stream": True}) as connection:
        response = connection.getresponse()
        server.close()
        assert events_of(response)[-1]["choices"][0]["finish_reason"] == "abort"
    server.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    wait_for(lambda: all(each.name == "rollout-call" for each in set(threading.enumerate()) - threads))  # the engine's
    assert COMPLETE not in caplog.text and logging.getLogger("uvicorn.access").handlers == handlers
    assert engine.generate([5], {"max_tokens": 1})


def test_requests_stay_out_of_the_trainer_s_traces(engine, monkeypatch):
    (provider := TracerProvider()).add_span_processor(SimpleSpanProcessor(spans := InMemorySpanExporter()))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # the public setter cannot be undone
    assert in_app(create_app(engine), lambda client: client.post(COMPLETE, json=SHORT)).status_code == 200
    assert not spans.get_finished_spans()


def test_a_sleeping_engine_is_healthy_but_not_ready_and_a_closed_one_is_neither(folder):
    with (
        rollout.Engine(folder, device="cpu", max_model_len=32) as engine,
        serve(engine) as server,
        Client(server.url) as client,
    ):
        engine.sleep()
        assert client.ask("/health") is None
        for stream in (False, True):
            assert "asleep" in client.refusal(COMPLETE, SHORT | {"stream": stream}, 503)
        engine.close()
        assert "closed" in client.refusal("/health", status=503)
        assert "closed" in client.refusal(COMPLETE, SHORT, 503)


def test_a_program_that_does_not_close_its_server_still_exits(folder):
    code = "import sys, rollout.server; print(rollout.server.serve(rollout.Engine(sys.argv[1], device='cpu')).url)"
    assert run_python("-c", code, folder).startswith("http://127.0.0.1:")
