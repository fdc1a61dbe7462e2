"""verl's own entry point, judged by verl's own measure of the gap. `pytest -s` shows the reward and the gap."""

from statistics import mean

import pytest
from huggingface_hub import snapshot_download

from ...models import SMOL
from .runs import ACTOR, IN_FP32, MODEL, ON_GPU, ONE_RANK, ROLLOUT, SITE, save_policy

pytestmark = pytest.mark.install
LORA = {f"{MODEL}.lora_rank": 4, f"{ACTOR}.optim.lr": 1e-3}
FP32_GAP = 1e-4
BF16_GAP = 0.01
"""For the mean, where `FP32_GAP` is for the largest. verl compares probabilities, and bf16 has eight bits."""


def assert_on_policy(run, steps=5):
    """A step moves the probabilities by far more than the bound, so a missed update would show."""
    gaps = run.column("training/rollout_probs_diff_max")
    assert len(gaps) == steps and max(gaps) <= FP32_GAP
    assert min(run.column("actor/grad_norm")) > 0


def engine_column(run, key, replica=0):
    """Before each of the five steps. What a replica prints after the last may not reach the output."""
    return [stats[key] for stats in run.engine_stats(replica)[:5]]


def test_verl_s_defaults_take_turns_on_two_gpus(verl):
    """They are FSDP, two tensor-parallel ranks, dummy loading and bf16."""
    run = verl.train({"trainer.val_before_train": True}, gpus=2)
    gaps = run.column("training/rollout_probs_diff_mean")
    assert len(gaps) == 5 and max(gaps) <= BF16_GAP
    assert engine_column(run, "weight_version") == [0, 1, 2, 3, 4]
    assert engine_column(run, "sleeping_replicas") == [1] * 5
    assert engine_column(run, "finished_requests")[-1] == 4 + 4 * 32


def test_the_agent_loop_calls_a_tool_on_two_replicas_that_stay_awake(verl):
    settings = {
        f"{ROLLOUT}.tensor_model_parallel_size": 1,
        f"{ROLLOUT}.temperature": 0.7,
        f"{ROLLOUT}.free_cache_engine": False,
        f"{ROLLOUT}.agent.default_agent_loop": "tool_agent",
        f"{ROLLOUT}.multi_turn.enable": True,
        f"{ROLLOUT}.multi_turn.function_tool_path": SITE / "sums_tool.py",
        "data.max_response_length": 48,
        "trainer.rollout_data_dir": verl.home / "samples",
    }
    run = verl.train(IN_FP32 | settings, gpus=2)
    assert_on_policy(run)
    assert "+++7+++" in (verl.home / "samples/1.jsonl").read_text()
    assert all(engine_column(run, "cached_tokens", replica)[-1] > 0 for replica in (0, 1))
    assert engine_column(run, "sleeping_replicas") == [0] * 5


def test_lora_is_merged_into_the_base_that_verl_sends(verl):
    """On the CPU, verl's FSDP1 frees the base that it has gathered before it sends it."""
    assert_on_policy(verl.train(IN_FP32 | LORA | {f"{ACTOR}.strategy": "fsdp" if ON_GPU else "fsdp2"}, gpus=2))


def test_lora_is_merged_into_the_checkpoint_for_a_pool_of_two_copies(verl):
    settings = {"load_format": "safetensors", "tensor_model_parallel_size": 1, "data_parallel_size": 2}
    run = verl.train(IN_FP32 | LORA | {f"{ROLLOUT}.{name}": value for name, value in settings.items()}, gpus=2)
    assert_on_policy(run)
    assert engine_column(run, "replicas") == [2] * 5


def test_separate_gpus(verl):
    """Replica 0 sleeps on the trainer's two GPUs, and 1 has two more. No batch is made ahead, so none is stale."""
    settings = {
        "trainer.n_gpus_per_node": 2,
        "trainer.v1.trainer_mode": "separate_async",
        "trainer.v1.separate_async.parameter_sync_step": 1,
        "trainer.v1.separate_async.num_warmup_batches": 0,
        f"{ROLLOUT}.nnodes": 1,
        f"{ROLLOUT}.n_gpus_per_node": 2,
        f"{ROLLOUT}.checkpoint_engine.backend": "nccl" if ON_GPU else "file",
        f"{ROLLOUT}.checkpoint_engine.custom_backend_module": "null" if ON_GPU else "file_checkpoint_engine",
    }
    run = verl.train(IN_FP32 | settings, gpus=4)
    assert_on_policy(run)
    assert engine_column(run, "weight_version", replica=1) == [0, 1, 2, 3, 4]


def test_partial_rollouts_go_on_after_each_update(verl):
    """The weights stay the same, so that the gap shows whether the parts of a sample fit together."""
    settings = {
        "trainer.v1.trainer_mode": "colocate_async",
        "trainer.v1.colocate_async.num_warmup_batches": 3,
        "data.max_response_length": 256,
        f"{ACTOR}.optim.lr": 0,
        f"{ROLLOUT}.ignore_eos": True,
        f"+{ROLLOUT}.engine_kwargs.rollout.timeout": 300,
        f"{ROLLOUT}.max_num_seqs": 2 if ON_GPU else 24,  # so that some are always unfinished
    }
    run = verl.train(IN_FP32 | ONE_RANK | settings, gpus=1, command=("rollout", "verl"))
    gaps = run.column("training/rollout_probs_diff_max")
    assert len(gaps) == 5 and max(gaps) <= FP32_GAP
    assert run.column("response_length/min") == [256] * 5
    assert max(run.column("training/off_policy/trajectory_spans/max")) > 1


def test_a_teacher_scores_the_student_s_samples(verl):
    """The teacher is the student as it starts, so the two agree at the first step and at no later one."""
    teacher, policy = "distillation.teacher_models.teacher_model", save_policy(verl.home / "policy")
    settings = {
        "distillation.enabled": True,
        "distillation.nnodes": 1,
        "distillation.n_gpus_per_node": 1,
        f"{teacher}.model_path": policy,
        f"{teacher}.inference.tensor_model_parallel_size": 1,
    }
    run = verl.train(IN_FP32 | ONE_RANK | settings, gpus=2, model=policy)
    assert_on_policy(run)
    first, *later = run.column("actor/distillation/loss")
    assert abs(first) <= 1e-6 < min(later)


def test_the_reward_of_a_real_model_rises(verl):
    """On a GPU in verl's default of bf16, which is slow on the CPU."""
    steps, prompts = (10, 16) if ON_GPU else (6, 2)
    settings = {
        "trainer.total_training_steps": steps,
        "data.train_batch_size": prompts,
        f"{ACTOR}.ppo_mini_batch_size": prompts,
        f"{ACTOR}.optim.lr": 2e-5,
        f"{MODEL}.enable_gradient_checkpointing": False,
    }
    model = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    run = verl.train(ONE_RANK | settings | ({} if ON_GPU else IN_FP32), gpus=1, model=model)
    rewards = run.column("critic/score/mean")
    assert len(rewards) == steps and mean(rewards[-3:]) > mean(rewards[:3]) + 0.15
    if ON_GPU:
        assert max(run.column("training/rollout_probs_diff_mean")) <= BF16_GAP
    else:
        assert_on_policy(run, steps)
