import os
import pickle
import sys

import pytest

from ..processes import python, wait_until_gone
from .trl_runs import assert_on_policy, save_policy

TOO_LONG = "InvalidRequestError: prompt 0: its 64 tokens leave no room for a new one under max_model_len=64"
FAILURES = {
    "long_prompt": TOO_LONG,
    "image_from_a_tool": "InvalidRequestError: a tool returned an image",
    "closed_engine": "NotReadyError: the engine has been closed",
    "no_engine": "ConfigError: engine must be an Engine or a RolloutPool, but is None",
    "failing_template": "TemplateError: no such role",
}


def launch(results, *scenarios, backend="gloo"):
    """Two processes, with no launcher that would end one when the other fails. Their host ids let them share a GPU."""
    command = ("-m", "tests.integrations.trl_ranks", backend, save_policy(results / "policy"), results, *scenarios)
    gpu = "0" if backend == "nccl" else ""
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": gpu}
    shared["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]  # for ninja
    with (
        python(*command, RANK="0", LOCAL_RANK="0", NCCL_HOSTID="first", **shared) as first,
        python(*command, RANK="1", LOCAL_RANK="0" if gpu else "1", NCCL_HOSTID="second", **shared) as second,
    ):
        first.wait(), second.wait()
    return lambda name, ranks=(0, 1): [pickle.loads((results / f"{name}-{rank}").read_bytes()) for rank in ranks]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """The runs that succeed come after the failures, which must therefore leave the process group usable."""
    failures = (*FAILURES, "attach_on_one_rank", "tensor_parallel_trainer")
    return launch(tmp_path_factory.mktemp("ranks"), *failures, "one_prompt", "resumed_lora", "sleeping_pool", "death")


def test_ranks_with_an_engine_each_split_a_group_and_do_not_repeat_each_other(seen):
    runs = seen("one_prompt")
    for batches, gaps, wrapper in runs:
        assert wrapper == "DistributedDataParallel"
        assert_on_policy(batches)
        assert len(gaps) == 2 and max(gaps) <= 1e-4
    assert len({tuple(ids) for batches, *_ in runs for batch in batches for ids in batch.ids}) == 8


def test_a_resumed_lora_run_samples_what_the_whole_run_did(seen):
    for whole, resumed in seen("resumed_lora"):
        assert_on_policy(whole + resumed)
        assert [(batch.step, batch.ids) for batch in resumed] == [(step, whole[step].ids) for step in (1, 2)]


def test_ranks_share_a_pool_that_sleeps_though_their_tool_turns_differ(seen):
    runs = seen("sleeping_pool")
    for batches, gaps, _ in runs:
        assert_on_policy(batches)
        assert [(batch.stats["weight_updates"], batch.stats["sleeping_replicas"]) for batch in batches] == [
            (count, 1) for count in (1, 2, 3, 4)
        ]
        assert len(gaps) == 4 and max(gaps) <= 1e-4
    first, second = ([len(batch.turns) for batch in batches] for batches, *_ in runs)
    assert first != second


@pytest.mark.parametrize("scenario", FAILURES)
def test_a_failure_on_one_rank_is_raised_on_both(seen, scenario):
    other, own = seen(scenario)
    assert own.startswith(FAILURES[scenario])
    assert other.removeprefix("RolloutError: ").startswith(FAILURES[scenario])
    assert other.endswith("(on trainer rank 1)")


def test_a_rank_that_does_not_attach_is_named(seen):
    assert seen("attach_on_one_rank")[0].startswith("ConfigError: attach timed out waiting for trainer ranks [1]")


def test_a_tensor_parallel_trainer_is_refused(seen):
    for error in seen("tensor_parallel_trainer"):
        assert error.startswith("ConfigError: a tensor-parallel trainer is not supported")


def test_a_rank_that_dies_ends_the_other_and_their_pool(seen):
    (error,) = seen("death", [0])
    assert "by peer" in error
    wait_until_gone(*seen("workers")[0])


@pytest.mark.slow
def test_ranks_that_wait_in_the_store_fail_together_and_name_one_that_lags(tmp_path):
    """They wait there under any backend but plain gloo, so this is NCCL's path."""
    seen = launch(tmp_path, "long_prompt", "lagging_rank", "failure_beside_a_lagging_rank", backend="cpu:gloo")
    assert seen("long_prompt") == [f"{TOO_LONG} (on trainer rank 1)", TOO_LONG]
    for other, error in zip((1, 0), seen("lagging_rank"), strict=True):
        assert f"trainer ranks [{other}], which are dead, have given up, or lag by more than ddp_timeout=5 s" in error
    assert seen("failure_beside_a_lagging_rank")[0] == TOO_LONG


@pytest.mark.gpu
def test_two_ranks_train_and_fail_together_over_nccl(tmp_path):
    seen = launch(tmp_path, "long_prompt", "one_prompt", "sleeping_pool", backend="nccl")
    assert seen("long_prompt") == [f"{TOO_LONG} (on trainer rank 1)", TOO_LONG]
    for batches, gaps, wrapper in seen("one_prompt") + seen("sleeping_pool"):
        assert wrapper == "DistributedDataParallel"
        assert_on_policy(batches)
        assert max(gaps) <= 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["zero3", "aligned_zero3"])
def test_weights_that_zero3_has_split_are_gathered(tmp_path, scenario):
    for batches, gaps, wrapper in launch(tmp_path, scenario)(scenario):
        assert wrapper == "DeepSpeedEngine"
        assert [batch.stats["weight_version"] for batch in batches] == [0, 1]
        assert len(gaps) == 2 and max(gaps) <= 1e-4


@pytest.mark.slow
def test_distillation_and_asynchronous_grpo_run_on_two_ranks(tmp_path):
    seen = launch(tmp_path, "distillation", "asynchronous")
    for calls in seen("distillation"):
        assert [call[:2] for call in calls] == [(0, 0), (1, 1), (2, 2)] and max(error for *_, error in calls) <= 1e-4
    for versions, errors, gaps, wrapper in seen("asynchronous"):
        assert (versions, wrapper) == ([2, 3, 4, 5, 6], "DistributedDataParallel")
        assert max(errors) <= 1e-4 and gaps[0] <= 1e-4
