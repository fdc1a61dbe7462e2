"""Submit, abort, cancel, resume and update in any order, on a cache so small that preemption is the rule."""

from collections import Counter
from concurrent import futures

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from rollout import Engine

from ..models import cache_bytes, fixed, oracle_logprobs, random_prompts, tiny_model

STEMS = random_prompts(50, 50)
PICK = st.integers(0, 99)


class Calls(RuleBasedStateMachine):
    def __init__(self, folder, models, totals):
        super().__init__()
        self.engine = Engine(
            folder, max_num_seqs=5, max_prefill_tokens=24, kv_cache_bytes=cache_bytes(models[0].config, 112)
        )
        self.core, self.models, self.totals = self.engine._parts[0].core, models, totals
        self.collector = self.engine._parts[1].roster.links[0].collector
        self.futures, self.endings, self.answers = [], Counter(), Counter()
        self.exact = True  # whether no sample has gone on from another version's keys and values

        deliver = self.core._deliver

        def counting(outcomes):
            self.answers.update(outcome.id for outcome in outcomes)
            deliver(outcomes)

        self.core._deliver = counting

    def track(self, future):
        self.futures.append(future)
        future.add_done_callback(lambda done: self.endings.update([done]))

    @rule(stem=st.sampled_from(STEMS), length=st.integers(1, 50), tokens=st.integers(1, 50), n=st.integers(1, 4))
    def submit(self, stem, length, tokens, n):
        self.track(self.engine.submit(stem[:length], fixed(tokens, n=n, stop_token_ids=range(4))))

    @precondition(lambda self: self.futures)
    @rule(pick=PICK, how=st.sampled_from(["abort", "cancel"]))
    def end_early(self, pick, how):
        getattr(self.futures[pick % len(self.futures)], how)()

    @precondition(lambda self: self.futures)
    @rule(pick=PICK)
    def abort_and_resume(self, pick):
        future = self.futures[pick % len(self.futures)]
        future.abort()
        if not future.cancelled():
            self.track(self.engine.resume(future.result(timeout=60)))

    @rule(running=st.sampled_from(["wait", "keep", "abort"]))
    def update(self, running):
        self.exact &= running != "keep"
        self.engine.update_weights(self.models[(self.engine.weight_version + 1) % 2], running=running, timeout=60)

    @rule(seconds=st.sampled_from([0.002, 0.02, 0.1]))
    def let_it_run(self, seconds):
        futures.wait(self.futures, seconds)

    def teardown(self):
        try:
            assert not futures.wait(self.futures, 120).not_done
            self.engine.update_weights(self.models[0], running="wait")  # returns once cancellations have been obeyed
            assert self.engine.stats()["finished_requests"] == len(self.answers)
            assert set(self.answers.values()) <= {1}
            assert not self.core._ledger.open
            self.core.scheduler.pages.audit([])
            self.totals["preemptions"] += self.engine.stats()["preemptions"]
        finally:
            self.engine.close()
        self.collector.join(60)
        assert self.endings == Counter(self.futures)
        for future in self.futures:
            if not future.cancelled():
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


def test_no_page_leaks_and_every_request_ends_exactly_once(folder, model, several_steps):
    models, totals = [model, tiny_model(seed=1)], Counter()
    chosen = settings(max_examples=25, stateful_step_count=25, deadline=None, derandomize=True)
    run_state_machine_as_test(lambda: Calls(folder, models, totals), settings=chosen)
    assert all(totals[what] for what in ("preemptions", "stop", "length", "abort"))
