"""Steps that prefill a little beside their decoding, and are padded to a shape that has a graph."""

from array import array

import pytest

from rollout import Engine, SamplingParams
from rollout.engine.core.memory_plan import DECODE_STEPS, MIXED_ROWS
from rollout.engine.core.scheduler import Scheduler, SchedulerConfig, Sequence
from rollout.engine.core.shapes import Shape, graph_shapes, shape_of
from rollout.engine.protocol import Request

from ...models import assert_matches_oracle, fixed, random_prompts

LIMITS = SchedulerConfig(10_000, 512, 20_000, 8192, 4, 16_384, mixed_rows=(256, 512))


def next_step(scheduler, *lengths):
    for prompt in (array("i", prompt) for prompt in random_prompts(*lengths, seed=scheduler.started_sequences)):
        request = Request(("", 0), prompt, SamplingParams(), len(prompt) + 9, [])
        scheduler.add(Sequence(request, 0, prompt, frozenset()))
    return scheduler.schedule()


def prefilled_in(step):
    return sum(chunk.stop - chunk.start for chunk in step.chunks)


@pytest.mark.parametrize(
    ("decoding", "lengths", "prefilled", "shape"),
    [
        (100, [], 0, Shape(128, 128)),
        (100, [30, 40], 68, Shape(256, 128, False, 16)),
        (100, [600], 156, Shape(256, 128, False, 16)),
        (100, [2000, 2000], 412, Shape(512, 128, False, 16)),
        (300, [600], 212, Shape(512, 384, False, 16)),
        (100, [5000, 5000], 8092, Shape(8192, 100, False, 2)),
        (100, [3] * 17, 34, Shape(134, 100, False, 17)),
        (0, [600], 599, Shape(599, 0, False, 1)),
    ],
)
def test_a_small_prefill_is_spread_over_the_steps_that_decode(decoding, lengths, prefilled, shape):
    next_step(scheduler := Scheduler(LIMITS), *[2] * decoding)
    step = next_step(scheduler, *lengths)
    assert (len(step.seqs), prefilled_in(step)) == (decoding, prefilled)
    assert shape_of(step, graph_shapes(LIMITS)) == shape


def test_the_rest_of_a_large_batch_is_not():
    assert prefilled_in(next_step(scheduler := Scheduler(LIMITS), *[1001] * 10)) == 8192
    assert prefilled_in(next_step(scheduler)) == 1808


def test_prompts_that_have_no_room_yet_do_not_count():
    next_step(scheduler := Scheduler(LIMITS._replace(pages=300)), *[2] * 10)
    assert prefilled_in(next_step(scheduler, *[1000] * 50)) == 246


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_padding_changes_no_result(checkpoint, triton_device, monkeypatch, family):
    (model, folder), used = checkpoint(family), []

    def padded(step, _):
        used.append(shape_of(step, graph_shapes(engine._parts[0].core.runner.limits)))
        return used[-1]

    monkeypatch.setitem(MIXED_ROWS, triton_device.type, (12,))
    monkeypatch.setitem(DECODE_STEPS, triton_device.type, 1)
    monkeypatch.setattr("rollout.engine.core.model_runner.shape_of", padded)
    options = {"max_num_seqs": 3, "max_prefill_tokens": 16, "kv_cache_bytes": 1 << 22, "speculation": None}
    with Engine(folder, device=triton_device, **options) as engine:
        outputs = engine.generate(random_prompts(3, 2, 2, 18), [fixed(5, top_logprobs=2), *map(fixed, (1, 1, 2))])
    assert used.count(Shape(12, 3, False, 16)) == 2
    assert_matches_oracle(model, outputs)
