"""A data-parallel trainer and the pool's workers take turns on the same GPUs, through a placement group.

Each bundle is one GPU, of which a trainer rank and a worker each reserve half. Ray does not enforce those halves. The
memory suffices because the workers sleep while the ranks train. Without a GPU, two CPU bundles are used instead.
"""

import argparse
import random
import tempfile
from statistics import mean

import ray
import torch
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from sums import MAX_TOKENS, add_model_arguments, model_from, new_problem, reward
from torch import distributed as dist
from transformers import AutoModelForCausalLM

import rollout

PROMPTS_PER_RANK, SAMPLES = 2, 8


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, rank: int, ranks: int, store: str, model: str, learning_rate: float) -> None:
        has_gpu = ray.get_gpu_ids() and torch.cuda.is_available()
        self.device, backend = ("cuda", "nccl") if has_gpu else ("cpu", "gloo")
        dist.init_process_group(backend, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
        policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(self.device)
        self.policy = torch.nn.parallel.DistributedDataParallel(policy)
        self.optimizer = torch.optim.AdamW(policy.parameters(), lr=learning_rate, weight_decay=0.0)

    def join(self, pool: rollout.RolloutPool) -> list[int | str]:
        """Returns the ids of this rank's GPUs."""
        self.pool = pool
        return ray.get_gpu_ids()

    def step(self, groups: list[rollout.RequestOutput], rewards: list[list[float]]) -> float:
        """One policy-gradient step. Returns the mean gap between this rank's logprobs and the engine's."""
        batch, scores = rollout.to_tensors(groups, device=self.device), torch.tensor(rewards, device=self.device)
        advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        mask, sampled = batch["completion_mask"][:, 1:], batch["logprobs"][:, 1:]
        logprobs = rollout.token_logprobs(self.policy, batch["input_ids"], batch["attention_mask"])
        (-((advantages * logprobs * mask).sum(1) / mask.sum(1)).mean()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return ((logprobs - sampled).abs() * mask).sum().item() / mask.sum().item()

    def sync(self) -> rollout.UpdateReport:
        """All ranks call it together: a DDP module implies its process group."""
        torch.cuda.empty_cache()  # else torch would keep the memory that the workers are about to take
        return self.pool.update_weights(self.policy)


def start_trainers(group: PlacementGroup, store: str, model: str, learning_rate: float) -> list[ray.actor.ActorHandle]:
    return [
        Trainer.options(
            num_gpus=bundle.get("GPU", 0) / 2, scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank)
        ).remote(rank, group.bundle_count, store, model, learning_rate)
        for rank, bundle in enumerate(group.bundle_specs)
    ]


def train(pool: rollout.RolloutPool, trainers: list[ray.actor.ActorHandle], args: argparse.Namespace) -> None:
    rng, ranks = random.Random(args.seed), len(trainers)
    for step in range(1, args.steps + 1):
        prompts, answers = zip(*(new_problem(rng) for _ in range(PROMPTS_PER_RANK * ranks)), strict=True)
        groups = pool.generate(prompts, rollout.SamplingParams(n=SAMPLES, max_tokens=MAX_TOKENS))
        rewards = [
            [reward(sample, answer) for sample in group.outputs] for group, answer in zip(groups, answers, strict=True)
        ]

        pool.sleep(keep_weights=False)  # the next update replaces the weights
        gaps = ray.get([own.step.remote(groups[i::ranks], rewards[i::ranks]) for i, own in enumerate(trainers)])
        asleep = pool.stats()["sleeping_replicas"]
        report, *_ = ray.get([trainer.sync.remote() for trainer in trainers])
        pool.wake_up()

        print(
            f"step {step:3}  reward {mean(map(mean, rewards)):.3f}  logprob gap {max(gaps):.1e}  "
            f"workers asleep {asleep}  sync {report.seconds:.2f} s ({report.transport})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--gpus", type=int, default=torch.cuda.device_count(), help="how many to use (default: all)")
    args = parser.parse_args()

    rollout.start_local_ray(num_gpus=args.gpus, log_to_driver=False)
    group = placement_group([{"GPU": 1}] * args.gpus or [{"CPU": 0.5}] * 2)
    options = {"gpu_memory_utilization": 0.5, "max_model_len": 256, "max_num_seqs": 32, "seed": args.seed}
    with model_from(args) as (model, learning_rate), tempfile.TemporaryDirectory() as folder:
        trainers = start_trainers(group, f"{folder}/store", model, learning_rate)  # on one node, a file needs no port
        with rollout.RolloutPool(model, placement_group=group, gpus_per_worker=0.5, **options) as pool:
            gpu_ids = ray.get([trainer.join.remote(pool) for trainer in trainers])
            for bundle, (ids, worker) in enumerate(zip(gpu_ids, pool.workers(), strict=True)):
                print(
                    f"bundle {bundle}: trainer on {f'GPU {ids[0]}' if ids else 'cpu'}, worker on {worker.uuid or 'cpu'}"
                )
            train(pool, trainers, args)


if __name__ == "__main__":
    main()
