"""How far each number format moves a real model's predictions from bf16's. docs/benchmarks.md has the method."""

import argparse
import json
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoTokenizer

import rollout

FORMATS = {
    "bf16": {},
    "fp32": {"dtype": "float32"},
    "fp8 weights": {"quantization": "fp8"},
    "fp8 cache": {"kv_cache_dtype": "fp8"},
    "fp8 both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}
PIECES, TOP = 16, 512


class Scores(NamedTuple):
    """A row for each position: the logprob of the text's token, and the likeliest tokens with theirs."""

    logprobs: torch.Tensor
    top_ids: torch.Tensor
    top_logprobs: torch.Tensor


def scores_of(model: str, number_format: str, sequences: list[list[int]], first: int) -> Scores:
    """For each sequence's tokens from position `first` on."""
    options = {"dtype": "bfloat16", "max_model_len": len(sequences[0]) + 1, "max_num_seqs": PIECES}
    with rollout.Engine(model, **options | FORMATS[number_format]) as engine:
        parts = engine.score(sequences), *zip(*engine.score_top_k(sequences, TOP), strict=True)
    return Scores(*(torch.from_numpy(np.concatenate([rows[first - 1 :] for rows in part])) for part in parts))


def divergence(base: Scores, other: Scores) -> dict[str, float]:
    """KL(base, other), with all tokens that are not among the likeliest of both as one outcome. That can only lower it.

    `covered` is the probability that `base` gives to the rest, which are told apart.
    """
    ids, order = other.top_ids.sort()
    places = torch.searchsorted(ids, base.top_ids).clamp(max=TOP - 1)
    in_both = ids.gather(1, places) == base.top_ids
    sides = base.top_logprobs, other.top_logprobs.gather(1, order.gather(1, places))
    apart = [logprobs.double().exp() * in_both for logprobs in sides]
    p, q = (torch.cat([each, 1 - each.sum(1, keepdim=True)], dim=1).clamp(min=1e-12) for each in apart)
    return {"kl": (p * (p / q).log()).sum(1).mean().item(), "covered": apart[0].sum(1).mean().item()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--length", type=int, default=8000, help="of the text, in tokens; its second half is judged")
    args = parser.parse_args()
    text = "\n".join(topics[name] for name in sorted(topics))
    ids = AutoTokenizer.from_pretrained(args.model)(text, truncation=True, max_length=args.length)["input_ids"]
    half = len(ids) // 2
    pieces = np.reshape(ids[half:][: half // PIECES * PIECES], (PIECES, -1)).tolist()

    for sequences, first in ((pieces, 1), ([ids], half)):
        base = scores_of(args.model, "bf16", sequences, first)
        for name in FORMATS:
            scores = base if name == "bf16" else scores_of(args.model, name, sequences, first)
            figures = {
                "perplexity": (-scores.logprobs.double().mean()).exp().item(),
                **divergence(base, scores),
                "same_likeliest": (scores.top_ids[:, 0] == base.top_ids[:, 0]).double().mean().item(),
            }
            rounded = {key: round(value, 5) for key, value in figures.items()}
            print(json.dumps({"context": len(sequences[0]), "format": name, **rounded}), flush=True)


if __name__ == "__main__":
    main()
