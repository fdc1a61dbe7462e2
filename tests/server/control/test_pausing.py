import socket

import pytest
import uvicorn
from fastapi import FastAPI

import rollout
from rollout.common.deadline import in_thread
from rollout.server import connections, create_app, serve

from ...models import fixed, random_prompts
from ...waiting import wait_for
from ..client import Client
from .policies import assert_serves, weights_of
from .trainers import Refused, call, get, metric

(PROMPT,) = random_prompts(40)
TOKENS = 300


def complete(url, tokens):
    """A future of the choice."""
    body = {"prompt": PROMPT, "max_tokens": tokens, "ignore_eos": True, "seed": 0, "return_token_ids": True}
    return in_thread(lambda: call(url, "/v1/completions", body)["choices"][0])


def under_way(engine, url):
    choice = complete(url, TOKENS)
    wait_for(lambda: engine.stats()["generated_tokens"])
    return choice


@pytest.mark.parametrize(("mode", "finish_reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_ends_earlier_requests_and_holds_later_ones(engine, url, mode, finish_reason):
    earlier = under_way(engine, url)
    call(url, f"/pause?mode={mode}")
    assert get(url, "/is_paused") == {"is_paused": True} and engine.stats()["running_sequences"] == 0
    assert earlier.result()["finish_reason"] == finish_reason
    later = complete(url, 2)
    wait_for(lambda: metric(url, "vllm:num_requests_waiting") == 1)
    call(url, "/resume")
    assert len(later.result()["token_ids"]) == 2 and get(url, "/is_paused") == {"is_paused": False}


@pytest.mark.parametrize("clear_cache", [False, True])
def test_kept_requests_stand_still_and_go_on_under_the_new_weights(engine, url, connect, clear_cache):
    trainer, future = connect(url), engine.submit(PROMPT, fixed(TOKENS))
    wait_for(lambda: engine.stats()["generated_tokens"])
    call(url, f"/pause?mode=keep&clear_cache={clear_cache}")
    before = engine.stats()
    trainer.update(weights_of(1))
    assert engine.stats()["generated_tokens"] == (old := before["generated_tokens"]) < TOKENS
    call(url, "/resume")
    assert list(future.result().outputs[0].weight_versions) == [0] * old + [1] * (TOKENS - old)
    assert (engine.stats()["prefill_tokens"] > before["prefill_tokens"]) == clear_cache


def test_an_abort_ends_what_an_earlier_pause_has_kept(engine, url):
    choice = under_way(engine, url)
    call(url, "/pause?mode=keep")
    call(url, "/pause")
    assert choice.result()["finish_reason"] == "abort"


def test_closing_the_server_ends_its_pause(engine):
    with serve(engine, control=True) as server:
        call(server.url, "/pause?mode=keep")
    assert len(engine.submit(PROMPT, fixed(2)).result(60).outputs[0].token_ids) == 2


def test_an_app_that_mounts_the_routes_can_end_their_pause(engine):
    routes = create_app(engine, control=True)
    (outer := FastAPI(lifespan=lambda _: rollout.server.lifespan(routes))).mount("/llm", routes)
    server = uvicorn.Server(uvicorn.Config(outer, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = in_thread(server.run, [listener])
        try:
            wait_for(lambda: server.started or running.done())
            call(f"http://127.0.0.1:{listener.getsockname()[1]}/llm", "/pause?mode=keep")
        finally:
            server.should_exit = True
            running.result(60)
    assert len(engine.submit(PROMPT, fixed(2)).result(60).outputs[0].token_ids) == 2


@pytest.mark.parametrize("by_update", [False, True])
def test_waiting_requests_leave_room_for_the_call_that_they_wait_for(url, connect, stack, monkeypatch, by_update):
    monkeypatch.setattr(connections, "most_connections", lambda: 8)
    if by_update:
        trainer = connect(url)
        call(url, "/start_weight_update")
        trainer.send(weights_of(1))
    else:
        call(url, "/pause?mode=keep")
    client = stack.enter_context(Client(url))
    sent = [stack.enter_context(client.sent("/v1/completions", {"prompt": [5], "max_tokens": 1})) for _ in range(12)]
    call(url, "/finish_weight_update" if by_update else "/resume")
    assert {connection.getresponse().status for connection in sent} == {200, 429}


def test_what_a_route_would_not_read_is_refused_and_changes_nothing(url):
    for route, body in [
        ("/pause", {"mode": "keep"}),
        ("/pause?mod=keep", None),
        ("/sleep", {"level": 2}),
        ("/wake_up?tag=weights", None),
        ("/reset_prefix_cache", {"reset_running": True}),
        ("/finish_weight_update?weight_version=3", None),
    ]:
        with pytest.raises(Refused, match="400"):
            call(url, route, body)
    assert not get(url, "/is_paused")["is_paused"] and not get(url, "/is_sleeping")["is_sleeping"]


def test_the_forms_that_trainers_send_are_accepted(engine, url):
    future = engine.submit(PROMPT, fixed(TOKENS))
    wait_for(lambda: engine.stats()["generated_tokens"])
    call(url, "/pause?mode=keep&clear_cache=false")
    before = engine.stats()["prefill_tokens"]
    call(url, "/reset_prefix_cache?reset_external=false", {"reset_running_requests": True})
    call(url, "/resume", {})
    assert future.result().outputs[0].finish_reason == "length" and engine.stats()["prefill_tokens"] > before
    call(url, "/sleep?level=1&tags=weights")


@pytest.mark.parametrize("level", [0, 1])
def test_kept_requests_outlast_a_sleep(engine, url, level):
    choice = under_way(engine, url)
    for route in ("/pause?mode=keep", f"/sleep?level={level}", "/wake_up"):
        call(url, route)
    assert len(choice.result()["token_ids"]) == TOKENS


@pytest.mark.parametrize("route", ["/pause", "/sleep?level=0"])
def test_waking_only_the_weights_does_not_end_a_pause(url, route):
    call(url, route)
    call(url, "/wake_up?tags=weights")
    assert get(url, "/is_paused")["is_paused"]
    call(url, "/wake_up?tags=kv_cache")
    assert not get(url, "/is_paused")["is_paused"]


def test_sleeping_and_waking(engine, url):
    choice = under_way(engine, url)
    call(url, "/sleep")
    assert choice.result()["finish_reason"] == "abort" and get(url, "/is_sleeping") == {"is_sleeping": True}
    with pytest.raises(Refused, match="503 .*asleep"):
        complete(url, 1).result()
    call(url, "/wake_up")
    assert_serves(engine, 0, version=0)

    call(url, "/sleep?level=0")
    assert get(url, "/is_sleeping")["is_sleeping"] and get(url, "/is_paused")["is_paused"]
    call(url, "/wake_up?tags=scheduling")
    assert not get(url, "/is_sleeping")["is_sleeping"] and not get(url, "/is_paused")["is_paused"]

    call(url, "/sleep?level=2")
    call(url, "/wake_up?tags=weights&tags=kv_cache")
    with pytest.raises(rollout.NotReadyError, match="keep_weights=False"):
        engine.generate([PROMPT], fixed(1))
    for route in ("/sleep?level=3", "/sleep?mode=drop", "/wake_up?tags=all", "/pause?mode=drop"):
        with pytest.raises(Refused, match="400"):
            call(url, route)


def test_the_prefix_cache_can_be_emptied(engine, url):
    def cached_tokens():
        before = engine.stats()["cached_tokens"]
        engine.generate([PROMPT], fixed(1))
        return engine.stats()["cached_tokens"] - before

    assert [cached_tokens(), cached_tokens()] == [0, 32]
    assert call(url, "/reset_prefix_cache") == {"success": True}
    assert cached_tokens() == 0
