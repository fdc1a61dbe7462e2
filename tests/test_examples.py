import re
from statistics import mean, median

import pytest
import torch

from .processes import ROOT, run_python

pytestmark = pytest.mark.any_device
ON_GPU = torch.cuda.is_available()
fake_gpus = pytest.mark.skipif(ON_GPU, reason="needs a machine whose only GPUs are fake")


def run(example, *arguments, **variables):
    return run_python(ROOT / "examples" / example, "--tiny", *arguments, HF_HUB_OFFLINE="1", **variables)


def column(output, label):
    return [float(value) for value in re.findall(rf"^step.* {label} +([-+.e\d]+)", output, re.MULTILINE)]


def rise(output):
    rewards = column(output, "reward")
    return mean(rewards[-3:]) - mean(rewards[:3])


def test_grpo_learns_through_its_updates(tmp_path):
    output = run("grpo.py", "--plot", tmp_path / "reward.png")
    assert rise(output) > 0.15
    assert max(column(output, "gap")) < (0.05 if ON_GPU else 1e-4)  # on a GPU the trainer runs in bf16
    assert output.count("(nccl)" if ON_GPU else "(gloo)") == 12
    assert (tmp_path / "reward.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_grpo_with_an_aligned_trainer_is_on_policy_at_every_step(tmp_path):
    output = run("grpo.py", "--align", "--steps", "20", "--plot", tmp_path / "reward.png")
    gaps = column(output, "gap")
    assert rise(output) > 0.15
    assert len(gaps) == 20 and max(gaps) <= (0 if ON_GPU else 1e-4)


@pytest.mark.slow
def test_grpo_in_fp8_is_on_policy_only_with_an_aligned_trainer(tmp_path):
    """On the CPU, noise now and then tips a rounding, so a single step's gap can be large. Late gaps are all small."""
    command = ["grpo.py", "--fp8", "--plot", tmp_path / "reward.png"]
    assert column(run(*command, "--steps", "1"), "gap")[0] > 1e-3
    gaps = column(output := run(*command, "--align"), "gap")
    assert rise(output) > 0.15
    assert max(gaps) == 0 if ON_GPU else median(gaps[:5]) <= 1e-4


@pytest.mark.slow
def test_grpo_does_not_learn_without_them(tmp_path):
    output = run("grpo.py", "--no-update", "--plot", tmp_path / "reward.png")
    assert abs(rise(output)) < 0.08
    assert column(output, "gap")[-1] > 0.1


@pytest.mark.slow
def test_trl_s_trainer_learns():
    output = run("trl_grpo.py")
    assert rise(output) > 0.15
    assert max(column(output, "gap")) < (0.05 if ON_GPU else 1e-4)


@pytest.mark.slow
def test_trl_s_asynchronous_trainer_learns_against_a_pool():
    output = run("trl_grpo.py", "--asynchronous", "--sdpa", "--pool", "--steps", "10")
    assert rise(output) > 0.15
    assert column(output, "gap")[0] < (0.05 if ON_GPU else 1e-4) and max(column(output, "lag")) > 0


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [(), ("--partial",)])
def test_async_rl_learns_from_samples_of_older_versions(arguments):
    on_the_cpu = {"CUDA_VISIBLE_DEVICES": ""} if arguments else {}  # a GPU may end every sample before the abort
    output = run("async_rl.py", "--steps", "20", *arguments, **on_the_cpu)
    assert rise(output) > 0.15
    assert max(column(output, "lag")) > 0
    assert (max(column(output, "carried")) > 0) == bool(arguments)
    if arguments:
        assert max(column(output, "mixed")) > 0


@pytest.mark.slow
def test_tool_use_trains_on_exactly_the_sampled_tokens():
    output = run("tool_use.py", "--steps", "24")
    assert rise(output) > 0.15
    assert max(column(output, "gap")) < 1e-4
    assert column(output, "rate")[-1] > 0.7


def assert_learns_while_the_workers_sleep(output, workers):
    assert rise(output) > 0.15
    assert column(output, "asleep") == [workers] * 12
    assert max(column(output, "gap")) < 1e-4  # the workers have rank 0's weights, and the gap is that of all ranks


@pytest.mark.slow
def test_trainer_ranks_and_workers_take_turns_in_a_placement_group():
    assert_learns_while_the_workers_sleep(run("shared_gpus.py"), torch.cuda.device_count() or 2)


@pytest.mark.slow
@fake_gpus
def test_each_trainer_rank_shares_its_gpu_with_a_worker():
    output = run("shared_gpus.py", "--gpus", "2", ROLLOUT_FAKE_GPUS="GPU-0,GPU-1,GPU-2")
    assert sorted(re.findall(r"trainer on GPU (\d), worker on GPU-(\d)", output)) == [("0", "0"), ("1", "1")]
    assert_learns_while_the_workers_sleep(output, 2)


def assert_learns_from_the_teacher(output):
    divergences = column(output, "KL")
    assert 0 < mean(divergences[-3:]) < 0.75 * mean(divergences[:3])
    assert rise(output) > 0.15


@pytest.mark.slow
def test_a_student_learns_from_a_teacher_in_another_pool():
    assert_learns_from_the_teacher(run("two_models.py"))


@pytest.mark.slow
@fake_gpus
def test_the_student_and_the_teacher_run_on_the_chosen_gpus():
    flags = ["--student-devices", "2", "--teacher-devices", "GPU-3", "0", "--teacher-tensor-parallel-size", "2"]
    output = run("two_models.py", *flags, ROLLOUT_FAKE_GPUS="GPU-0,GPU-1,GPU-2,GPU-3")
    assert "student on GPU-2\nteacher on GPU-3, GPU-0\n" in output
    assert_learns_from_the_teacher(output)
