"""Requests, updates that succeed or fail, and sleep in any order, on a cache so small that preemption is the rule."""

import time
from collections import Counter
from concurrent import futures
from itertools import islice

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from rollout import Engine, NotReadyError, WeightSyncError

from ...marks import slow_except
from ...models import cache_bytes, fixed, oracle_logprobs, random_prompts, tiny_model
from .pages import audit

STEMS = random_prompts(50, 50)
PICK = st.integers(0, 99)
RUNNING = st.sampled_from(["wait", "keep", "abort"])


class Calls(RuleBasedStateMachine):
    def __init__(self, folder, models, totals, staged, speculation):
        super().__init__()
        sizes = {
            "max_num_seqs": 5,
            "max_prefill_tokens": 24,
            "kv_cache_bytes": cache_bytes(models[0].config, 224 if speculation else 112),
        }
        self.engine, self.staged = Engine(folder, stage_updates=staged, speculation=speculation, **sizes), staged
        self.asleep, self.has_weights, self.on_device = False, True, True
        self.may_be_refused = set()
        self.core, self.models, self.totals = self.engine._parts[0].core, models, totals
        self.collector = self.engine._parts[1].replicas.clients[0].collector
        self.futures, self.endings, self.answers = [], Counter(), Counter()
        self.exact = True  # whether no sample has gone on from another version's keys and values

        deliver = self.core._deliver

        def counting(outcomes):
            self.answers.update(outcome.id for outcome in outcomes)
            deliver(outcomes)

        self.core._deliver = counting
        if self.core._stream.device.type == "cuda":
            self.slow_down()

    def slow_down(self):
        """A GPU would end nearly every request before the next call came."""
        launch = self.core.runner.launch

        def slowly(*arguments):
            time.sleep(0.01)
            return launch(*arguments)

        self.core.runner.launch = slowly

    def track(self, future, has_work=True):
        self.futures.append(future)
        future.add_done_callback(lambda done: self.endings.update([done]))
        if has_work and (self.asleep or not self.has_weights):
            assert isinstance(future.exception(timeout=60), NotReadyError)
            self.may_be_refused.add(future)

    @rule(stem=st.integers(0, 1), length=st.integers(1, 50), tokens=st.integers(1, 50), n=st.integers(1, 4))
    def submit(self, stem, length, tokens, n):
        self.track(self.engine.submit(STEMS[stem][:length], fixed(tokens, n=n, stop_token_ids=range(4))))

    @precondition(lambda self: self.futures)
    @rule(pick=PICK, how=st.sampled_from(["abort", "cancel"]))
    def end_early(self, pick, how):
        getattr(self.futures[pick % len(self.futures)], how)()

    @precondition(lambda self: self.futures)
    @rule(pick=PICK)
    def abort_and_resume(self, pick):
        future = self.futures[pick % len(self.futures)]
        future.abort()
        if not future.cancelled() and not future.exception(timeout=60):
            output = future.result()
            self.track(self.engine.resume(output), any(own.finish_reason == "abort" for own in output.outputs))

    def next_model(self):
        return self.models[(self.engine.weight_version + 1) % 2]

    @rule(running=RUNNING)
    def update(self, running):
        self.exact &= running != "keep"
        self.engine.update_weights(self.next_model(), running=running, timeout=60)
        self.has_weights = self.on_device = True

    @rule(running=RUNNING, tensors=st.sampled_from([0, 20]))
    def fail_an_update(self, running, tensors):
        with pytest.raises(WeightSyncError, match="missing"):
            self.engine.update_weights(islice(self.next_model().named_parameters(), tensors), running=running)
        if tensors and self.on_device and (self.asleep or not self.staged):
            self.has_weights = False
            self.totals["torn while awake"] += not self.asleep
        if not self.has_weights:
            self.may_be_refused.update(self.futures)

    @rule(keep_weights=st.booleans(), running=RUNNING)
    def sleep(self, keep_weights, running):
        self.engine.sleep(keep_weights, running=running, timeout=60)
        self.asleep, self.has_weights, self.on_device = True, self.has_weights and keep_weights, False
        self.totals["kept through a sleep"] += bool(self.core._tracker.open)

    @precondition(lambda self: self.has_weights and not self.asleep)
    @rule(keep_weights=st.booleans())
    def sleep_amid_a_request(self, keep_weights):
        self.submit(stem=0, length=30, tokens=50, n=2)
        self.sleep(keep_weights, "keep")

    @precondition(lambda self: self.asleep or not self.has_weights)
    @rule(update=st.booleans())
    def recover(self, update):
        self.wake_up()
        if update or not self.has_weights:
            self.update("wait")

    @rule()
    def wake_up(self):
        self.engine.wake_up(timeout=60)
        self.asleep, self.on_device = False, True

    @invariant()
    def says_whether_it_serves(self):
        stats = self.engine.stats()
        assert (stats["serving_replicas"], stats["sleeping_replicas"]) == (
            self.has_weights and not self.asleep,
            self.asleep,
        )

    @rule(seconds=st.sampled_from([0.002, 0.02, 0.1]))
    def let_it_run(self, seconds):
        futures.wait(self.futures, seconds)

    def teardown(self):
        try:
            self.recover(update=False)
            assert not futures.wait(self.futures, 120).not_done
            self.engine.update_weights(self.models[0], running="wait")  # returns once cancellations have been obeyed
            assert self.engine.stats()["finished_requests"] == len(self.answers)
            assert set(self.answers.values()) <= {1}
            assert not self.core._tracker.open
            audit(self.core.scheduler.cache, [])
            self.totals["preemptions"] += self.engine.stats()["preemptions"]
            self.totals["accepted drafts"] += self.engine.stats()["accepted_draft_tokens"]
        finally:
            self.engine.close()
        self.collector.join(60)
        assert self.endings == Counter(self.futures)
        for future in self.futures:
            if future.cancelled():
                continue
            if future in self.may_be_refused and future.exception():
                assert isinstance(future.exception(), NotReadyError)
            else:
                self.check(future.result())

    def check(self, output):
        prompt = output.prompt_token_ids
        for sample in output.outputs:
            ids, versions = sample.token_ids, sample.weight_versions
            self.totals[sample.finish_reason] += 1
            assert len(ids) == len(sample.logprobs) == len(versions) <= output.params.max_tokens
            assert versions == sorted(versions)
            assert (sample.finish_reason == "stop") == any(token < 4 for token in ids)
            assert sample.finish_reason != "length" or len(ids) == output.params.max_tokens
            if ids and self.exact:
                under = [oracle_logprobs(model, prompt + ids)[len(prompt) - 1 :] for model in self.models]
                expected = [under[version % 2][at].item() for at, version in enumerate(versions)]
                assert sample.logprobs == pytest.approx(expected, rel=0, abs=1e-4)


@pytest.mark.parametrize("case", slow_except(["in-place", "staged", "with a draft model"], "staged"))
def test_no_page_leaks_and_every_request_ends_exactly_once(
    folder, model, several_steps, small_buckets, always_drafting, case
):
    models, totals = [model, tiny_model(seed=1)], Counter()
    staged, speculation = case == "staged", folder if case == "with a draft model" else None
    chosen = settings(max_examples=40, stateful_step_count=30, deadline=None, derandomize=True, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Calls(folder, models, totals, staged, speculation), settings=chosen)
    assert all(totals[what] for what in ("preemptions", "stop", "length", "abort", "kept through a sleep")), totals
    assert bool(totals["torn while awake"]) != staged
    assert bool(totals["accepted drafts"]) == bool(speculation)
