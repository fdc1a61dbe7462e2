"""GRPO on the examples' sums: in bf16, in FP8, and in FP8 with `align`. docs/benchmarks.md has the method."""

import argparse
import itertools
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import rollout

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from sums import MAX_TOKENS, new_problem, reward

ARMS = ("bf16", "fp8", "fp8-aligned")
PROMPTS, SAMPLES, LEARNING_RATE = 2, 8, 2e-5


def backward(policy: Any, groups: list[rollout.RequestOutput], rewards: list[list[float]]) -> float:
    """For the loss of examples/grpo.py. Returns the mean gap between the trainer's logprobs and the engine's."""
    batch, scores = rollout.to_tensors(groups, device=policy.device), torch.tensor(rewards, device=policy.device)
    advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    with torch.autocast(policy.device.type, torch.bfloat16):
        logprobs = rollout.token_logprobs(policy, batch["input_ids"], batch["attention_mask"])
    mask = batch["completion_mask"][:, 1:]
    gaps = (logprobs - batch["logprobs"][:, 1:]) * mask
    objective = torch.minimum(gaps.exp() * advantages, gaps.exp().clamp(0.8, 1.2) * advantages)
    (-((objective * mask).sum(1) / mask.sum(1)).mean()).backward()
    return (gaps.abs().sum() / mask.sum()).item()


def train(model: str, arm: str, seed: int) -> Iterator[tuple[float, float]]:
    """Each step's mean reward and mean gap."""
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    policy.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(policy.parameters(), lr=LEARNING_RATE, weight_decay=0.0, fused=True)
    options = {"dtype": "bfloat16", "max_model_len": 256, "max_num_seqs": PROMPTS * SAMPLES, "seed": seed}
    options |= {} if arm == "bf16" else {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    with rollout.Engine(model, **options) as engine:
        if arm == "fp8-aligned":
            rollout.align(policy, like=engine)
        rng = random.Random(seed)
        while True:
            prompts, answers = zip(*(new_problem(rng) for _ in range(PROMPTS)), strict=True)
            groups = engine.generate(prompts, rollout.SamplingParams(n=SAMPLES, max_tokens=MAX_TOKENS))
            pairs = zip(groups, answers, strict=True)
            rewards = [[reward(sample, answer) for sample in group.outputs] for group, answer in pairs]
            yield mean(map(mean, rewards)), backward(policy, groups, rewards)
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            engine.update_weights(policy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    for seed, arm in itertools.product(args.seeds, args.arms):
        rewards, gaps = zip(*itertools.islice(train(args.model, arm, seed), args.steps), strict=True)
        curves = {"rewards": [round(value, 4) for value in rewards], "gaps": [round(value, 5) for value in gaps]}
        print(json.dumps({"arm": arm, "seed": seed, **curves}), flush=True)


if __name__ == "__main__":
    main()
