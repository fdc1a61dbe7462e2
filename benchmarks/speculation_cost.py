"""What speculation="auto" costs on the CPU where no draft is accepted, which random weights see to."""

import argparse
import json
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import rollout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WITH_A_HEAD = {
    "model_type": "qwen3_5_text",
    "vocab_size": 49_152,
    "num_hidden_layers": 24,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
}
"""About as large as `MODEL`."""
BATCHES = {"one sample": (1, 1, 32, 32), "a group": (1, 8, 64, 16), "long prompts": (2, 1, 384, 8)}
"""Prompts, samples of each, and the tokens in a prompt and in a sample."""


def seconds_for(engine: rollout.Engine, prompts: list[list[int]], params: rollout.SamplingParams) -> float:
    start = time.perf_counter()
    engine.generate(prompts, params)
    return time.perf_counter() - start


def compare(model: str, speculation: str, pairs: int, temperature: float) -> None:
    rng = np.random.default_rng(0)
    options = {"device": "cpu", "loader": "dummy", "max_model_len": 1024, "max_num_seqs": 8}
    with (
        rollout.Engine(model, speculation=speculation, **options) as drafting,
        rollout.Engine(model, speculation=None, **options) as plain,
    ):
        for name, (count, n, prompt_tokens, tokens) in BATCHES.items():
            params = rollout.SamplingParams(n=n, max_tokens=tokens, ignore_eos=True, temperature=temperature)
            before, ratios = drafting.stats(), []
            for pair in range(pairs):
                prompts = rng.integers(3, 49_000, size=(count, prompt_tokens)).tolist()
                order = (drafting, plain) if pair % 2 else (plain, drafting)
                seconds = {engine: seconds_for(engine, prompts, params) for engine in order}
                ratios.append(seconds[drafting] / seconds[plain])
            figures = {"ratio": statistics.geometric_mean(ratios), "error": statistics.stdev(ratios) / pairs**0.5}
            after = drafting.stats()
            drafts, accepted = (after[key] - before[key] for key in ("draft_tokens", "accepted_draft_tokens"))
            case = {"batch": name, "drafts": drafts, "accepted": accepted}
            print(json.dumps(case | {label: round(value, 3) for label, value in figures.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=30, help="of short runs, since the machine's speed drifts")
    parser.add_argument("--head", action="store_true", help="time a small Qwen3.5 with its MTP head")
    args = parser.parse_args()
    if not args.head:
        return compare(MODEL, "auto", args.pairs, temperature=1.0)
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(WITH_A_HEAD))
        # "auto" leaves a random head out, and the shared noise would make its drafts right.
        compare(folder, "mtp", args.pairs, temperature=0.0)


if __name__ == "__main__":
    main()
