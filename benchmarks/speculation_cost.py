"""What speculation="auto" costs on the CPU where no draft is accepted, which random weights see to."""

import argparse
import json
import statistics
import time

import numpy as np

import rollout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHES = {"one sample": (1, 1, 32, 32), "a group": (1, 8, 64, 16), "long prompts": (2, 1, 384, 8)}
"""Prompts, samples of each, and the tokens in a prompt and in a sample."""


def seconds_for(engine: rollout.Engine, prompts: list[list[int]], params: rollout.SamplingParams) -> float:
    start = time.perf_counter()
    engine.generate(prompts, params)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=30, help="of short runs, since the machine's speed drifts")
    pairs, rng = parser.parse_args().pairs, np.random.default_rng(0)
    options = {"device": "cpu", "loader": "dummy", "max_model_len": 1024, "max_num_seqs": 8}
    with rollout.Engine(MODEL, **options) as auto, rollout.Engine(MODEL, speculation=None, **options) as plain:
        for name, (count, n, prompt_tokens, tokens) in BATCHES.items():
            params, ratios = rollout.SamplingParams(n=n, max_tokens=tokens, ignore_eos=True), []
            before = auto.stats()["draft_tokens"]
            for pair in range(pairs):
                prompts = rng.integers(3, 49_000, size=(count, prompt_tokens)).tolist()
                order = (auto, plain) if pair % 2 else (plain, auto)
                seconds = {engine: seconds_for(engine, prompts, params) for engine in order}
                ratios.append(seconds[auto] / seconds[plain])
            figures = {"ratio": statistics.geometric_mean(ratios), "error": statistics.stdev(ratios) / pairs**0.5}
            case = {"batch": name, "drafts": auto.stats()["draft_tokens"] - before}
            print(json.dumps(case | {label: round(value, 3) for label, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
