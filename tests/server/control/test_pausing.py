import pytest

import rollout
from rollout.common.deadline import in_thread
from rollout.server import serve

from ...models import fixed, random_prompts
from ...waiting import wait_for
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
