"""Splits GRPO steps over 64 simulated replicas with the pool's router, and compares the busiest with an even split."""

import argparse
import json
from array import array
from pathlib import Path

import numpy as np

from rollout.engine.client.input_processor import Job
from rollout.engine.client.router import Router

GROUPS = json.loads((Path(__file__).parent / "workloads.json").read_text())["grpo"]
LONGEST = max(length for group in GROUPS for length in group["output_lens"])


def excess(rng: np.random.Generator, replicas: int, prompts: int, known: bool) -> float:
    """By how much the busiest replica's tokens exceed the mean. Each prompt is a random one of the grpo workload's."""
    jobs, tokens = [], []
    for group in rng.choice(GROUPS, prompts):
        prompt = array("i", rng.integers(100_000, size=group["prompt_len"]).tolist())
        for length in group["output_lens"]:
            limit = len(prompt) + (length if known else LONGEST)
            jobs.append(
                Job(prompt, prompt.tobytes(), params=None, max_length=limit, starts=[None], scoring=False, finish=None)
            )
            tokens.append(length + len(prompt) / len(group["output_lens"]))
    places = Router(replicas).place(jobs, dict.fromkeys(range(replicas), 0))
    loads = np.bincount(places, tokens, replicas)
    return loads.max() / loads.mean() - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--prompts-per-replica", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--runs", type=int, default=20)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    for each in args.prompts_per_replica:
        for known, label in ((True, "each sample's length given"), (False, "one max_tokens for all")):
            found = [excess(rng, args.replicas, each * args.replicas, known) for _ in range(args.runs)]
            print(f"{each} prompts per replica, {label}: +{np.mean(found):.1%} on average, +{max(found):.1%} at worst")


if __name__ == "__main__":
    main()
