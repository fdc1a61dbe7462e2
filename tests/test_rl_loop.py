"""What an RL loop asks of generation, on an `Engine` and on a `RolloutPool` alike."""

import asyncio
import dataclasses
import pickle
import re
import signal
import threading

import pytest
import torch

from rollout import Engine, InvalidRequestError, RolloutError, RolloutPool, to_tensors
from rollout.engine.client import progress_bar
from rollout.engine.client.prompts import Encoder

from .models import (
    assert_matches_oracle,
    assert_top_k_matches_oracle,
    fixed,
    oracle_logprobs,
    random_prompts,
    tiny_model,
    tokens_of,
)
from .streams import assert_add_up
from .waiting import under_way, wait_for

pytestmark = pytest.mark.any_device
ON_GPU = torch.cuda.is_available()
PROMPT, OTHER = random_prompts(40, 21)
LONG = 900


@pytest.fixture(scope="module", params=["engine", "pool"])
def shared(request, checkpoint):
    if request.param == "pool":
        request.getfixturevalue("local_ray")
    kind = {"engine": Engine, "pool": RolloutPool}[request.param]
    with kind(checkpoint()[1], max_num_seqs=64, max_prefill_tokens=300, kv_cache_bytes=1 << 26) as front:
        yield front


@pytest.fixture
def front(shared, model):
    shared.update_weights(model, version=0, running="abort")
    return shared


@pytest.fixture
def sigint_raises():
    """A shell's background jobs ignore SIGINT, and pytest may be one."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def is_idle(front):
    stats = front.stats()
    return stats["kv_used_tokens"] == stats["running_sequences"] == stats["waiting_sequences"] == 0


def assert_same_samples(actual, expected):
    assert tokens_of([actual]) == tokens_of([expected])
    for ours, theirs in zip(actual.outputs, expected.outputs, strict=True):
        assert (ours.index, ours.finish_reason, ours.stop_reason) == (
            theirs.index,
            theirs.finish_reason,
            theirs.stop_reason,
        )
        for name in ("logprobs", "sampler_logprobs"):
            assert getattr(ours, name) == pytest.approx(getattr(theirs, name), rel=0, abs=0 if ON_GPU else 1e-4)


def test_thousands_of_submits_are_awaited_together_and_share_like_one_call(front):
    async def main():
        return await asyncio.gather(*(front.submit(PROMPT[:33], fixed(3, seed=seed)) for seed in range(2000)))

    before = front.stats()["prefill_tokens"]
    outputs = asyncio.run(main())
    assert front.stats()["prefill_tokens"] - before == 32
    assert tokens_of(outputs) == tokens_of(
        front.generate([PROMPT[:33]] * 2000, [fixed(3, seed=s) for s in range(2000)])
    )


def test_awaiting_leaves_the_loop_free_and_a_cancelled_task_frees_its_pages(front, model):
    async def main():
        task = asyncio.ensure_future(under_way(front, PROMPT, fixed(LONG, n=4096)))
        await asyncio.sleep(0.01)
        assert not task.done()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    before = front.stats()["generated_tokens"]
    asyncio.run(main())
    wait_for(lambda: is_idle(front))
    assert front.stats()["generated_tokens"] - before < 4096 * LONG / 4
    assert_matches_oracle(model, front.generate([PROMPT], fixed(4)))


def test_ctrl_c_frees_the_pages_and_leaves_the_engine_usable(front, model, sigint_raises):
    before = front.stats()["generated_tokens"]

    def interrupt():
        wait_for(lambda: front.stats()["generated_tokens"] > before)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        front.generate([PROMPT, OTHER], fixed(LONG, n=4096))
    wait_for(lambda: is_idle(front))
    assert front.stats()["generated_tokens"] - before < 4096 * LONG / 4
    assert_matches_oracle(model, front.generate([PROMPT], fixed(4)))


def test_an_aborted_and_resumed_request_equals_the_uninterrupted_one(front, folder):
    # On the CPU, rounding decides near-ties (docs/exact-logprobs.md), and these 1,800 tokens often hold one.
    # With this seed they hold none: in fp64, every draw wins by over 1e-4, and no mass is within 2e-6 of `top_p`.
    params = fixed(LONG, n=2, seed=177, top_p=0.9, frequency_penalty=0.05, repetition_penalty=1.1, top_logprobs=2)
    future = under_way(front, PROMPT, params)
    future.abort()
    partial = pickle.loads(pickle.dumps(future.result()))
    assert {sample.finish_reason for sample in partial.outputs} == {"abort"}
    assert 0 < len(partial.outputs[0].token_ids) < LONG

    whole = front.submit(PROMPT, params).result()
    resumed = front.resume(partial).result()
    assert_same_samples(resumed, whole)
    assert len(resumed.outputs[0].top_logprobs) == LONG
    assert resumed.outputs[0].logprobs[: len(partial.outputs[0].logprobs)] == partial.outputs[0].logprobs
    assert front.resume(resumed).result() == resumed
    with Engine(folder, max_num_seqs=2) as another:
        assert_same_samples(another.resume(partial).result(), whole)
    with pytest.raises(InvalidRequestError, match="RequestOutput"):
        front.resume(partial.outputs[0])


def test_a_request_with_no_seed_resumes_with_the_one_that_it_was_given(front):
    future = under_way(front, PROMPT, fixed(LONG, seed=None))
    future.abort()
    partial = future.result()
    length = len(partial.outputs[0].token_ids) + 10
    resumed = front.resume(dataclasses.replace(partial, params=fixed(length, seed=None))).result()
    assert_same_samples(resumed, front.submit(PROMPT, fixed(length, seed=partial.seed)).result())


def test_an_update_that_waits_finishes_earlier_requests_and_queues_later_ones(front, model):
    new, later = tiny_model(seed=1), []

    def source():
        later.append(front.submit(PROMPT, fixed(5)))
        yield from new.named_parameters()

    earlier = front.submit(PROMPT, fixed(100, n=2))
    front.update_weights(source(), running="wait")
    for future, version, weights in ((earlier, 0, model), (later[0], 1, new)):
        assert {v for sample in future.result().outputs for v in sample.weight_versions} == {version}
        assert_matches_oracle(weights, [future.result()])


def test_an_update_that_keeps_labels_each_token_and_shares_no_old_page(front, model):
    new = tiny_model(seed=1)
    future = under_way(front, PROMPT, fixed(LONG))
    front.update_weights(new, running="keep")
    assert_matches_oracle(new, front.generate([PROMPT], fixed(5)))

    (sample,) = future.result().outputs
    old = sample.weight_versions.count(0)
    assert 0 < old < LONG
    assert sample.weight_versions == [0] * old + [1] * (LONG - old)
    ids = torch.tensor([PROMPT + sample.token_ids])
    with torch.no_grad():  # the new weights go on from the old weights' keys and values
        first = model(ids[:, : len(PROMPT) + old - 1], use_cache=True)
        second = new(ids[:, len(PROMPT) + old - 1 : -1], past_key_values=first.past_key_values)
    logits = torch.cat([first.logits, second.logits], dim=1)[0, len(PROMPT) - 1 :]
    expected = logits.log_softmax(-1).gather(1, ids[0, len(PROMPT) :, None])[:, 0]
    assert sample.logprobs == pytest.approx(expected.tolist(), rel=0, abs=1e-4)
    assert_matches_oracle(new, front.generate([ids[0].tolist()], fixed(5)))


def test_an_update_that_aborts_leaves_samples_that_resume_under_the_new_version(front):
    new = tiny_model(seed=1)
    future = under_way(front, PROMPT, fixed(LONG))
    front.update_weights(new, running="abort")
    (cut,) = future.result().outputs
    assert (cut.finish_reason, set(cut.weight_versions)) == ("abort", {0})

    (sample,), old = front.resume(future.result()).result().outputs, len(cut.token_ids)
    assert sample.weight_versions == [0] * old + [1] * (LONG - old)
    assert sample.logprobs[:old] == cut.logprobs
    expected = oracle_logprobs(new, PROMPT + sample.token_ids)[old - LONG :]
    assert sample.logprobs[old:] == pytest.approx(expected.tolist(), rel=0, abs=1e-4)


def test_a_later_turn_prefills_only_what_is_new(front, model):
    ids = list(PROMPT)
    for turn in range(3):
        before = front.stats()["prefill_tokens"]
        (output,) = front.generate([ids], fixed(70))
        assert (
            turn == 0 or front.stats()["prefill_tokens"] - before < len(OTHER) + 16
        )  # a page is cached once it is full
        assert_matches_oracle(model, [output])
        ids += output.outputs[0].token_ids + OTHER


def test_score_gives_the_logprob_of_every_token_but_the_first(front, model):
    sequences = random_prompts(2, 1024, 77)
    for temperature in (1.0, 0.6):
        for ids, scores in zip(sequences, front.score(sequences, temperature=temperature), strict=True):
            assert scores == pytest.approx(
                oracle_logprobs(model, ids, temperature).tolist(), rel=0, abs=1e-4 / temperature
            )
    assert front.score([[7]]) == [[]]
    with pytest.raises(InvalidRequestError, match="sequence 1: it has 1025 tokens, and the limit is 1024"):
        front.score([[7], [7] * 1025])
    with pytest.raises(InvalidRequestError, match="temperature"):
        front.score([[7]], temperature=float("nan"))
    assert is_idle(front)


def test_score_top_k_gives_the_likeliest_tokens_as_arrays(front, model):
    sequences = random_prompts(2, 400, 1)
    results = front.score_top_k(sequences, 20)
    assert [(ids.shape, ids.dtype) for ids, _ in results] == [((rows, 20), "int64") for rows in (1, 399, 0)]
    assert_top_k_matches_oracle(model, sequences, results)


def test_to_tensors_lines_up_with_the_model_s_logits(front, model):
    outputs = front.generate([PROMPT, OTHER, PROMPT], [fixed(3, n=2), fixed(30), fixed(5)])
    batch = to_tensors(outputs, pad_token_id=1)
    assert batch["group_ids"].tolist() == [0, 0, 1, 0]
    assert batch["attention_mask"].sum(1).tolist() == [43, 43, 51, 45]
    assert batch["completion_mask"].sum(1).tolist() == [3, 3, 30, 5]
    assert batch["input_ids"][3].tolist() == PROMPT + outputs[2].outputs[0].token_ids + [1] * 6
    with torch.no_grad():
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
    expected = (
        logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0] * batch["completion_mask"][:, 1:]
    )
    torch.testing.assert_close(batch["logprobs"][:, 1:], expected, rtol=0, atol=1e-4)
    assert to_tensors([])["input_ids"].shape == (0, 0)


def test_stats_are_flat_numbers_and_only_progress_prints(front, capfd):
    before = front.stats()
    capfd.readouterr()
    front.generate([PROMPT], fixed(5, n=2))
    assert capfd.readouterr() == ("", "")
    stats = front.stats()
    assert all(type(value) in (int, float) for value in stats.values())
    changes = {name: stats[name] - before[name] for name in ("generated_tokens", "cached_tokens", "finished_requests")}
    assert changes == {"generated_tokens": 10, "cached_tokens": 32, "finished_requests": 1}
    assert min(stats[name] for name in ("tokens_per_second", "cache_hit_rate", "last_update_seconds")) > 0

    front.generate([PROMPT, OTHER], fixed(2, n=3), progress=True)
    assert re.search(r"6/6 .*sample.* [1-9][\d,]* tokens/s", capfd.readouterr().err)


@pytest.mark.slow
def test_the_progress_bar_counts_the_samples_of_a_request_that_is_under_way(front, capfd, monkeypatch):
    def abort_once_some_have_finished(bar):
        draw(bar)
        if bar._samples:
            front.abort_all()

    draw = progress_bar.ProgressBar._draw
    monkeypatch.setattr(progress_bar.ProgressBar, "_draw", abort_once_some_have_finished)
    front.generate([PROMPT], fixed(20, n=16_384), progress=True)
    counts = re.findall(r"(\d+)/16384 [^\r]*? [1-9][\d,]* tokens/s", shown := capfd.readouterr().err)
    assert any(0 < int(count) < 16_384 for count in counts) and counts[-1] == "16384", shown


def test_a_callback_that_would_deadlock_gets_an_error(front):
    caught = []

    def callback(_):
        try:
            front.generate([PROMPT], fixed(1))
        except RolloutError as error:
            caught.append(str(error))

    future = front.submit(PROMPT, fixed(LONG, n=256))
    future.add_done_callback(callback)
    future.abort()
    wait_for(lambda: caught)
    assert "callback" in caught[0]


def test_asyncio_wait_picks_the_first_groups_and_the_rest_can_be_aborted(front):
    async def main():
        short, long = front.submit(PROMPT, fixed(2)), front.submit(OTHER, fixed(LONG, n=256))
        assert await asyncio.wait([short, long], return_when=asyncio.FIRST_COMPLETED) == ({short}, {long})
        long.abort()
        return await long

    assert asyncio.run(main()).outputs[-1].finish_reason == "abort"


def test_a_stream_s_deltas_add_up_to_what_submit_gives(front):
    async def read():
        async with front.stream(PROMPT, params) as stream:
            return [delta async for delta in stream], await stream

    params = fixed(40, n=3, stop_token_ids=range(10), top_k=50, top_logprobs=2, return_kept_ids=True)
    stream, expected = front.stream(PROMPT, params), front.submit(PROMPT, params).result()
    assert len({len(sample.token_ids) for sample in expected.outputs}) > 1
    for deltas, output in ((list(stream), stream.result()), asyncio.run(read())):
        assert_add_up(deltas, output)
        assert_same_samples(output, expected)
        for ours, theirs in zip(output.outputs, expected.outputs, strict=True):
            assert ours.kept_ids == theirs.kept_ids
            assert list(map(list, ours.top_logprobs)) == list(map(list, theirs.top_logprobs))
    with pytest.raises(InvalidRequestError, match="prompt 0"):
        front.stream([])


def test_a_reader_that_falls_behind_gets_one_delta_for_each_sample(front):
    output = (stream := front.stream(PROMPT, fixed(30, n=2))).result()
    assert_add_up(deltas := list(stream), output)
    assert len(deltas) == 2


def test_a_stream_goes_on_through_an_update_and_gives_its_last_deltas_after_an_abort(front):
    def read_until(version):
        while not deltas or deltas[-1].weight_versions[-1] != version:
            deltas.append(next(stream))

    stream, deltas = front.stream(PROMPT, fixed(LONG, n=256)), []
    read_until(0)
    front.update_weights(tiny_model(seed=1), running="keep")
    read_until(1)
    stream.abort()
    assert_add_up([*deltas, *stream], stream.result())
    assert stream.result().outputs[-1].finish_reason == "abort"


def test_closing_a_stream_aborts_its_request_which_can_be_resumed(front):
    with front.stream(PROMPT, fixed(LONG)) as stream:
        first = next(stream)
    (sample,) = (partial := stream.result()).outputs
    assert list(stream) == [] and is_idle(front)
    assert (sample.finish_reason, sample.token_ids[: len(first.token_ids)]) == ("abort", first.token_ids)
    params = fixed(len(sample.token_ids) + 5)
    resumed = front.resume(dataclasses.replace(partial, params=params)).result()
    assert_same_samples(resumed, front.submit(PROMPT, params).result())


def test_a_stream_whose_reader_is_gone_frees_its_pages(front):
    async def cancel(wait):
        stream = front.stream(PROMPT, params)
        await anext(stream)
        task = asyncio.ensure_future(wait(stream))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return await stream

    async def read(stream):
        return [delta async for delta in stream]

    before, params = front.stats()["generated_tokens"], fixed(LONG, n=1024)
    next(front.stream(PROMPT, params))
    wait_for(lambda: is_idle(front))
    for wait in (read, lambda stream: stream):
        assert asyncio.run(cancel(wait)).outputs[-1].finish_reason == "abort"
    assert front.stats()["generated_tokens"] - before < 1024 * LONG / 4


def test_abort_all_ends_running_and_queued_requests_and_spares_scoring(front, model):
    running, stream = under_way(front, PROMPT, fixed(LONG, n=256)), front.stream(OTHER, fixed(LONG, n=256))
    (scoring,) = front._start_scoring([PROMPT], 1.0)
    front.abort_all()
    later = front.submit(OTHER, fixed(3))
    assert_add_up(list(stream), stream.result())
    assert running.result().outputs[0].token_ids
    assert {output.outputs[-1].finish_reason for output in (running.result(), stream.result())} == {"abort"}
    assert (len(scoring.result()), later.result().outputs[0].finish_reason) == (len(PROMPT) - 1, "length")
    assert is_idle(front)


def test_abort_all_reaches_a_call_that_is_still_connecting(front, monkeypatch):
    def connect_slowly():
        monkeypatch.undo()
        front.abort_all()
        return front._open_connection()

    monkeypatch.setattr(front, "_open_connection", connect_slowly)
    assert front.generate([PROMPT], fixed(1))[0].outputs[0].finish_reason == "abort"


def test_abort_all_reaches_a_call_that_is_still_checking_its_input(front, monkeypatch):
    def encode_slowly(*args):
        front.abort_all()
        return encode(*args)

    encode, params = Encoder.encode, fixed(1, n=2)
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "encode", encode_slowly)
        outputs = [*front.generate([PROMPT, OTHER], params), front.submit(PROMPT, params).result()]
        outputs += [front.stream(PROMPT, params).result(), front.resume(outputs[0]).result()]
        assert len(front.score([PROMPT])[0]) == len(PROMPT) - 1
    assert {(sample.finish_reason, *sample.token_ids) for output in outputs for sample in output.outputs} == {
        ("abort",)
    }
    assert front.resume(outputs[0]).result().outputs[0].finish_reason == "length"


def test_an_update_that_aborts_does_not_cut_a_score_short(front):
    new, sequences = tiny_model(seed=1), random_prompts(*[LONG] * 16)
    scoring = front._start_scoring(sequences, 1.0)
    front.update_weights(new, running="abort")
    assert {len(future.result()) for future in scoring} == {LONG - 1}
