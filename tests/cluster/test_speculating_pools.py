"""Drafters in a pool: under tensor parallelism, and after a replica has been lost."""

import os
import signal

import pytest

from rollout import RolloutPool

from ..drafters import family_that_drafts_always, save_a_likeness, save_with_a_head
from ..marks import slow_except
from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model
from .test_losing_workers import wait_for_restart
from .test_tensor_parallelism import start

pytestmark = pytest.mark.any_device
OPTIONS = {"family": family_that_drafts_always, "max_num_seqs": 8, "kv_cache_bytes": 1 << 24}
PROMPTS, PARAMS = random_prompts(40, 7), fixed(40, n=2, allowed_token_ids=[3, 4, 5])


def assert_accepts_drafts(pool, model):
    before = pool.stats()["accepted_draft_tokens"]
    assert_matches_oracle(model, pool.generate(PROMPTS, PARAMS))
    assert pool.stats()["accepted_draft_tokens"] > before + 10


@pytest.mark.parametrize("kind", slow_except(["ngram", "mtp", "model"], "mtp"))
def test_the_ranks_verify_the_same_drafts(local_ray, tmp_path, kind):
    save_with_a_head(model := tiny_model("qwen3_5_moe"), tmp_path)
    speculation = save_a_likeness(model, tmp_path / "likeness") if kind == "model" else kind
    with start(tmp_path, 2, speculation=speculation, **OPTIONS) as pool:
        assert_accepts_drafts(pool, model)


@pytest.mark.slow
def test_a_replica_that_restarts_after_an_update_has_its_head_again_and_can_do_without(local_ray, tmp_path):
    head, model = save_with_a_head(tiny_model("qwen3_5"), tmp_path), tiny_model("qwen3_5", seed=1)
    with start(tmp_path, 1, speculation="mtp", **OPTIONS) as pool:
        pool.update_weights(dict(model.named_parameters()) | head.named())
        os.kill(pid := pool.workers()[0].pid, signal.SIGKILL)
        wait_for_restart(pool, pid, 1)
        pool.update_weights(model)
        assert_accepts_drafts(pool, model)

        (tmp_path / "model.safetensors").unlink()
        os.kill(pid := pool.workers()[0].pid, signal.SIGKILL)
        wait_for_restart(pool, pid, 1)
        pool.update_weights(model)
        assert_matches_oracle(model, pool.generate(PROMPTS, PARAMS))


@pytest.mark.slow
def test_replicas_may_differ_in_their_drafter(local_ray, tmp_path):
    head, model = save_with_a_head(tiny_model("qwen3_5"), tmp_path), tiny_model("qwen3_5", seed=1)
    body, extra = tiny_model("qwen3_5").state_dict(), head.named()

    def head_for_one(_):
        try:
            (tmp_path / "taken").mkdir()
        except FileExistsError:
            return body
        return body | extra

    with RolloutPool(tmp_path, devices=["cpu"] * 2, loader=head_for_one, **OPTIONS) as pool:
        pool.update_weights(extra | dict(model.named_parameters()))
        assert_matches_oracle(model, pool.generate(random_prompts(40, 7, 9, 30), PARAMS))
        assert all(replica["generated_tokens"] for replica in pool.replica_stats().values())
