"""GRPO with a DeepSpeed ZeRO-3 trainer and a rollout pool: a small model learns to answer sums briefly.

The trainer and the pool's worker are separate Ray processes. After each step the trainer broadcasts its weights
into the worker, over NCCL on GPUs and over gloo on the CPU.
"""

import argparse
import os
import random
import sys
import time
from statistics import mean

import ray
import torch
from matplotlib.figure import Figure
from sums import MAX_TOKENS, add_model_arguments, model_from, new_problem, reward
from transformers import AutoModelForCausalLM

import rollout

PROMPTS, SAMPLES = 2, 8


@ray.remote
class Trainer:
    def __init__(self, model: str, learning_rate: float, align: bool, pool: rollout.RolloutPool) -> None:
        # On the CPU, DeepSpeed builds an op with ninja, which is installed beside this interpreter.
        os.environ.update(LOCAL_RANK="0", PATH=os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
        import deepspeed

        on_gpu = torch.cuda.is_available()
        store = torch.distributed.HashStore()  # one rank needs no port
        torch.distributed.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=0, world_size=1)
        policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        if align:
            rollout.align(policy, like=pool)
        config = {
            "train_batch_size": PROMPTS * SAMPLES,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": on_gpu},
            "zero_optimization": {"stage": 3, "reduce_bucket_size": 2**24},
        }
        optimizer = torch.optim.AdamW(policy.parameters(), lr=learning_rate, weight_decay=0.0, fused=True)
        self.engine, *_ = deepspeed.initialize(model=policy, optimizer=optimizer, config=config)
        self.pool = pool

    def step(self, groups: list[rollout.RequestOutput], rewards: list[list[float]]) -> float:
        """One policy-gradient step. Returns the mean gap between the trainer's logprobs and the engine's."""
        batch = rollout.to_tensors(groups, device=self.engine.device)
        scores = torch.tensor(rewards, device=self.engine.device)
        advantages = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)

        logprobs = rollout.token_logprobs(self.engine, batch["input_ids"], batch["attention_mask"])
        mask, sampled = batch["completion_mask"][:, 1:], batch["logprobs"][:, 1:]
        ratio, advantages = ((logprobs - sampled) * mask).exp(), advantages.view(-1, 1)
        objective = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        self.engine.backward(-((objective * mask).sum(1) / mask.sum(1)).mean())
        self.engine.step()
        return ((logprobs - sampled).abs() * mask).sum().item() / mask.sum().item()

    def sync(self) -> rollout.UpdateReport:
        return self.pool.update_weights(self.engine)


def train(pool: rollout.RolloutPool, trainer: ray.actor.ActorHandle, args: argparse.Namespace) -> list[float]:
    rng, history = random.Random(args.seed), []
    for step in range(1, args.steps + 1):
        prompts, answers = zip(*(new_problem(rng) for _ in range(PROMPTS)), strict=True)
        start = time.perf_counter()
        groups = pool.generate(prompts, rollout.SamplingParams(n=SAMPLES, max_tokens=MAX_TOKENS))
        speed = sum(len(sample.token_ids) for group in groups for sample in group.outputs) / (
            time.perf_counter() - start
        )

        rewards = [
            [reward(sample, answer) for sample in group.outputs] for group, answer in zip(groups, answers, strict=True)
        ]
        gap = ray.get(trainer.step.remote(groups, rewards))
        report = None if args.no_update else ray.get(trainer.sync.remote())

        history.append(mean(map(mean, rewards)))
        sync = f"{report.seconds:.2f} s ({report.transport})" if report else "off"
        print(
            f"step {step:3}  reward {history[-1]:.3f}  {speed:6.0f} tokens/s  logprob gap {gap:.1e}  sync {sync}",
            flush=True,
        )
    return history


def plot(history: list[float], path: str) -> None:
    figure = Figure(figsize=(6, 3.5), layout="tight")
    axes = figure.subplots()
    axes.plot(range(1, len(history) + 1), history, marker="o")
    axes.set(xlabel="step", ylabel="mean reward", ylim=(0, 1))
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument(
        "--align", action="store_true", help="train with the engine's arithmetic: on a GPU the gap is 0"
    )
    parser.add_argument("--fp8", action="store_true", help="generate with the weights and the KV cache in FP8")
    parser.add_argument("--no-update", action="store_true", help="train, but never send the weights to the pool")
    parser.add_argument("--plot", default="reward.png", help="where to save the reward plot")
    args = parser.parse_args()

    rollout.start_local_ray(log_to_driver=False)
    gpus = torch.cuda.device_count()
    environment = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    if gpus == 1:  # NCCL takes two processes on one GPU only if it believes them to be on different hosts
        environment |= {"NCCL_HOSTID": "trainer", "NCCL_IB_DISABLE": "1"}
    devices = [f"cuda:{gpus - 1}" if gpus else "cpu"]  # the trainer takes the first GPU
    options = {"dtype": "bfloat16" if gpus else "float32", "max_model_len": 256, "max_num_seqs": 32, "seed": args.seed}
    options |= {"quantization": "fp8", "kv_cache_dtype": "fp8"} if args.fp8 else {}
    with (
        model_from(args) as (model, learning_rate),
        rollout.RolloutPool(model, devices=devices, **options) as pool,
    ):
        trainer = Trainer.options(runtime_env={"env_vars": environment}).remote(model, learning_rate, args.align, pool)
        history = train(pool, trainer, args)
    plot(history, args.plot)
    print(f"reward went from {mean(history[:3]):.3f} to {mean(history[-3:]):.3f}; the plot is in {args.plot}")


if __name__ == "__main__":
    main()
