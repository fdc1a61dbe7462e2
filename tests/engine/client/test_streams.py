"""The parts of a stream. tests/test_rl_loop.py has streams as a whole, on an engine and on a pool."""

import threading
from array import array

import pytest

from rollout import Engine, NotReadyError, RolloutError
from rollout.engine.client.stream_buffer import StreamBuffer
from rollout.engine.protocol import Outcome, Progress, Sample, Start
from rollout.engine.worker.output_queues import OutputQueues

from ...marks import slow_except
from ...models import (
    FAMILIES,
    VOCAB,
    assert_matches_oracle,
    assert_routes_match,
    cache_bytes,
    fixed,
    random_prompts,
    tokens_of,
)
from ...streams import assert_add_up
from ...waiting import wait_for

(PROMPT,) = random_prompts(40)


def part(*tokens, routes=(), routed_tokens=0, finish_reason=""):
    arrays = {"tokens": array("i", tokens), "routes": array("h", routes)}
    return Sample(**arrays, routed_tokens=routed_tokens, route_width=2 if routes else 0, finish_reason=finish_reason)


@pytest.mark.parametrize("family", slow_except(FAMILIES, "qwen3_5_moe"))
def test_every_family_streams_in_a_small_cache(checkpoint, device, several_steps, family):
    model, folder = checkpoint(family)
    routed = family in ("qwen3_moe", "mixtral", "qwen3_5_moe")
    room, params = cache_bytes(model.config, 160, states=4), fixed(60, n=4, return_routed_experts=routed)
    with Engine(folder, device=device, max_num_seqs=4, kv_cache_bytes=room, max_model_len=100) as engine:
        deltas = list(stream := engine.stream(PROMPT, params))
        assert_add_up(deltas, stream.result())
        assert_matches_oracle(model, [stream.result()])
        assert tokens_of([stream.result()]) == tokens_of(engine.generate([PROMPT], params))
    if routed:
        assert_routes_match(model, [stream.result()])


def test_a_client_that_stays_away_has_one_report_waiting_for_each_request():
    (queues := OutputQueues()).open("client")
    for token in range(100):
        queues.deliver([Progress(("client", 0), {token % 2: part(token)})])
    queues.deliver([end := Outcome(("client", 0), [part(), part()])])
    progress = Progress(("client", 0), {0: part(*range(0, 100, 2)), 1: part(*range(1, 100, 2))})
    assert queues.take("client", 0, 0, lambda: False) == [progress, end]
    assert queues.take("client", 0, 0, lambda: False) == []


def test_the_routes_are_whole_if_the_client_falls_behind_in_the_middle_of_a_stream(checkpoint, monkeypatch):
    deliver, reports = OutputQueues.deliver, []

    def deliver_the_first_at_once_and_the_rest_at_the_end(queues, new):
        collected.wait(60 if reports else 0)
        first = not reports
        reports.extend(new)
        deliver(queues, new if first else reports[1:] if any(isinstance(each, Outcome) for each in new) else [])

    collected, params = threading.Event(), fixed(12, return_routed_experts=True)
    model, folder = checkpoint("qwen3_moe")
    monkeypatch.setattr(OutputQueues, "deliver", deliver_the_first_at_once_and_the_rest_at_the_end)
    with Engine(folder, device="cpu", max_model_len=64) as engine:
        next(stream := engine.stream(PROMPT, params))
        collected.set()
        assert_routes_match(model, [stream.result()])
        assert stream.result().outputs[0].routed_experts.shape[0] == len(PROMPT) + 11


def test_a_moved_request_has_only_its_unfinished_samples_and_old_tokens_keep_their_routes():
    buffer, starts = StreamBuffer(3), [Start(key, array("i")) for key in (10, 11, 12)]
    assert buffer.remaining(starts) == starts
    buffer.add([(0, part(5, finish_reason="stop")), (1, part(6, routes=[1, 2, 3, 4], routed_tokens=2))])
    assert buffer.remaining(starts) == [Start(11, array("i", [6])), starts[2]]
    buffer.add([(0, part(7, routes=[0, 0, 0, 0, 5, 6], routed_tokens=3)), (1, part(8))])
    buffer.add([(0, part(9, routes=[7, 8], routed_tokens=4))])
    assert buffer.samples[1] == part(6, 7, 9, routes=range(1, 9), routed_tokens=4)
    unread = [(index, sample.tokens.tolist()) for index, sample in iter(buffer.take, None)]
    assert unread == [(0, [5]), (1, [6, 7, 9]), (2, [8])]


def test_a_failed_request_raises_in_its_reader(engine):
    stream = engine.stream(PROMPT, fixed(5, logit_bias=dict.fromkeys(range(VOCAB), -float("inf"))))
    assert next(stream).finish_reason == "error"
    for read in (lambda: next(stream), stream.result):
        with pytest.raises(RolloutError, match="every token was excluded"):
            read()


def test_closing_the_engine_ends_a_stream_with_an_error(engine):
    stream = engine.stream(PROMPT, fixed(900, n=256))
    next(stream)
    engine.close()
    with pytest.raises(NotReadyError, match="closed"):
        list(stream)


def test_closing_a_stream_wakes_its_reader_in_another_thread(engine):
    engine.submit(PROMPT, fixed(900, n=4096))
    stream, deltas = engine.stream(PROMPT[::-1], fixed(5)), []
    (reader := threading.Thread(target=deltas.extend, args=[stream])).start()
    wait_for(lambda: stream._buffer._news)
    stream.close()
    reader.join()
    assert deltas == [] and tokens_of([stream.result()]) == [[[]]]


def test_a_callback_that_would_wait_for_a_stream_gets_an_error(engine):
    def callback(_):
        with engine.stream(PROMPT, fixed(1)) as stream:
            for wait in (lambda: next(stream), stream.result):
                with pytest.raises(RolloutError, match="callback"):
                    wait()
        checked.append(True)

    checked, future = [], engine.submit(PROMPT, fixed(900, n=256))
    future.add_done_callback(callback)
    future.abort()
    wait_for(lambda: checked)
