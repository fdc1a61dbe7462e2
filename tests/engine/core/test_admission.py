"""Which sequence is admitted first, what that costs, and which parked pages make room for others. No model runs."""

from array import array

import pytest

from rollout import SamplingParams
from rollout.engine.core.cache_manager import CacheManager, PageNeeds
from rollout.engine.core.host_pool import HostPages
from rollout.engine.core.scheduler import Scheduler, SchedulerConfig, Sequence
from rollout.engine.protocol import Request
from rollout.kernels.kv_layout import PAGE


def new_scheduler(pages, needs, host_pages=0):
    return Scheduler(SchedulerConfig(pages, 4, 1024, 1024, 1, 1024, needs, HostPages(host_pages)))


def add(scheduler, prompt, new_tokens):
    request = Request(("", 0), array("i", prompt), SamplingParams(), len(prompt) + new_tokens, [])
    scheduler.add(Sequence(request, 0, request.prompt[:], frozenset()))


def run(scheduler):
    """Until all have ended. Every sampled token is 0. Gives how many tokens were prefilled."""
    before = scheduler.prefilled_tokens
    while step := scheduler.schedule():
        for seq in step.seqs:
            seq.sequence.tokens.append(0)
            seq.sequence.sample.tokens.append(0)
            scheduler.recorded(seq)
            if len(seq.sequence.tokens) == seq.sequence.request.max_length:
                scheduler.finish(seq.sequence)
    assert not (scheduler.running or scheduler.waiting)
    return scheduler.prefilled_tokens - before


def test_a_sequence_that_waits_for_room_is_not_looked_up_at_every_step(monkeypatch):
    lookups, longest_hit = [], CacheManager._longest_hit
    monkeypatch.setattr(CacheManager, "_longest_hit", lambda *args: lookups.append(1) or longest_hit(*args))
    scheduler = new_scheduler(20, PageNeeds())
    for token in (1, 2):
        add(scheduler, [token] * 10 * PAGE, 100)
    run(scheduler)
    assert len(lookups) == 3  # the first is admitted, the second refused, and then admitted


@pytest.mark.parametrize(
    ("needs", "pages", "host_pages"), [(PageNeeds(state_pages=10), 90, 80), (PageNeeds((PAGE,)), 8, 16)]
)
def test_what_an_episode_has_left_behind_is_dropped_before_the_pages_of_a_slow_one(needs, pages, host_pages):
    scheduler, slow, busy = new_scheduler(pages, needs, host_pages), [1] * 2 * PAGE, [2] * PAGE
    add(scheduler, slow, PAGE + 1)
    run(scheduler)
    for _ in range(12):
        add(scheduler, busy, PAGE + 1)
        run(scheduler)
        busy += [0] * (PAGE + 1) + [2] * (2 * PAGE - 1)
    add(scheduler, slow + [0] * (PAGE + 1), 1)
    assert run(scheduler) == 0 and scheduler.cache.host.loaded_pages


SYSTEM, ANSWER_NOW = [9] * 4 * PAGE, [8] * 5


def test_a_short_prompt_does_not_make_one_episode_of_all_with_its_system_prompt():
    scheduler = new_scheduler(100, PageNeeds())
    add(scheduler, [*SYSTEM, 1, *ANSWER_NOW], 1)
    run(scheduler)
    prompts = [SYSTEM + [token] * 2 * PAGE + ANSWER_NOW for token in range(2, 8)]
    for prompt in prompts[:3]:
        add(scheduler, prompt, PAGE)
    run(scheduler)
    for prompt in [*prompts[3:], *[prompts[2] + [0] * 2 * PAGE] * 2]:
        add(scheduler, prompt, 1)
    scheduler.schedule()
    assert [seq.sequence.tokens[len(SYSTEM)] for seq in scheduler.running] == [4, 4, 5, 6]


def test_a_longer_question_after_the_same_system_prompt_is_no_later_turn():
    scheduler = new_scheduler(100, PageNeeds())
    for question in ([1] * 12, [2] * 50):
        add(scheduler, SYSTEM + question + ANSWER_NOW, 2 * PAGE)
        run(scheduler)
    assert scheduler.cache.recognise(array("i", SYSTEM + [4] * 90))[0] is None
    # Its template has dropped the sample, and the end of the prompt.
    assert scheduler.cache.recognise(array("i", SYSTEM + [1] * 12 + [3] * 50))[0] == 0
