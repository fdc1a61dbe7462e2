"""Times speculation at a set number of tokens a step, on one GPU. Random weights accept no real draft.

For rollout, the drafter replays a plain run's tokens, with errors at the rate at which three drafts give so many.
vLLM gets the drafts of a very small EAGLE-3 head, and `synthetic_acceptance_length` makes it accept as many of them.
"""

import argparse
import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import kernel_times
import numpy as np
from engines import SETTINGS, Vllm
from throughput import HERE, WORKLOADS, timed

import rollout
from rollout.engine.core.drafters.base import Drafter
from rollout.kernels.slots import MAX_DRAFTS

WARM_UP = [{"prompt_len": 64, "output_lens": [8] * 4}]


class Replay(Drafter):
    texts: dict[int, np.ndarray] = {}  # noqa: RUF012
    """By seed, with the prompt."""

    def __init__(self, workspace: Any) -> None:
        super().__init__(workspace)
        self._tokens = self.state.tokens.clone()

    def admit(self, seqs: list[Any], slots: Any) -> list[int]:
        for seq in seqs:
            if (text := self.texts.get(seq.sequence.request.params.seed)) is not None:
                self.workspace.stream.upload_into(self._tokens[seq.slot], text)
        return super().admit(seqs, slots)

    def propose(self, shape: Any, slots: Any, positions: Any) -> Any:
        return self._tokens[slots[:, None], positions[:, 1:]]


def acceptance_rate(tokens_a_step: float) -> float:
    """How often a draft must be right, for the most drafts to give so many tokens."""
    return float(max(np.roots([1] * MAX_DRAFTS + [1 - tokens_a_step]).real))


def with_errors(text: list[int], tokens_a_step: float) -> np.ndarray:
    wrong = np.random.default_rng(len(text)).random(len(text)) > acceptance_rate(tokens_a_step)
    return np.array(text, dtype=np.int32) ^ wrong


def run(
    folder: Path, speculation: str | None, groups: list[dict], profile: bool = False
) -> tuple[dict[str, float], list[list[int]]]:
    """On an engine of its own, so that it has cached nothing."""
    rng, prompts, params = np.random.default_rng(0), [], []
    for group in groups:
        prompts += [rng.integers(100_000, size=group["prompt_len"]).tolist()] * len(group["output_lens"])
        for length in group["output_lens"]:
            params.append(rollout.SamplingParams(max_tokens=length, ignore_eos=True, seed=len(params)))
    with rollout.Engine(folder, loader="dummy", speculation=speculation, **SETTINGS) as engine:
        engine.generate([[1] * 64], rollout.SamplingParams(max_tokens=1, n=4))
        if profile:
            kernel_times.start(holder := SimpleNamespace())
        start, outputs = time.perf_counter(), engine.generate(prompts, params)
        seconds, stats = time.perf_counter() - start, engine.stats()
        on_gpu = kernel_times.stop(holder) if profile else {}
    steps = stats["generated_tokens"] - stats["accepted_draft_tokens"]
    texts = [output.prompt_token_ids + output.outputs[0].token_ids for output in outputs]
    return {"seconds": seconds, "tokens_a_step": stats["generated_tokens"] / steps, **on_gpu}, texts


def with_rollout(folder: Path, workloads: list[str], lengths: list[float], profile: bool) -> Iterator[dict[str, Any]]:
    for name in workloads:
        plain, texts = run(folder, None, WORKLOADS[name])
        yield {"workload": name, "replayed_at": None, **plain}
        for length in lengths:
            Replay.texts = {seed: with_errors(text, length) for seed, text in enumerate(texts)}
            with patch("rollout.engine.worker.speculation.NgramDrafter", Replay):
                figures, again = run(folder, "ngram", WORKLOADS[name], profile)
            figures |= {} if profile else {"speed": plain["seconds"] / figures["seconds"]}  # the profiler slows a run
            yield {"workload": name, "replayed_at": length, **figures, "same_tokens": again == texts}


def drafter_for_vllm(target: Path, folder: str, tokens_a_step: float, drafts: int) -> dict[str, Any]:
    """One layer with almost no MLP or vocabulary. Its drafts give as many tokens as that many of the replay's.

    A proposer that returns constants would cost less, but would turn vLLM's async scheduling off.
    """
    length = sum(acceptance_rate(tokens_a_step) ** nth for nth in range(drafts + 1))
    config = json.loads((target / "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
    Path(folder, "config.json").write_text(json.dumps(config | {"intermediate_size": 64, "draft_vocab_size": 64}))
    return {
        "method": "eagle3",
        "model": folder,
        "num_speculative_tokens": drafts,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": round(length, 6),
    }


def with_vllm(folder: Path, workloads: list[str], lengths: list[float], drafts: int) -> Iterator[dict[str, Any]]:
    (length,), engine = lengths, Vllm()
    with (
        TemporaryDirectory() as head,
        engine.serving(folder, speculative_config=drafter_for_vllm(folder, head, length, drafts)),
    ):
        timed(engine, WARM_UP)
        for name in workloads:
            yield {"workload": name, "replayed_at": length, "seconds": timed(engine, WORKLOADS[name])[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder under shapes/")
    parser.add_argument("--engine", choices=["rollout", "vllm"], default="rollout")
    parser.add_argument(
        "--workloads", nargs="*", choices=WORKLOADS.keys() - {"agent"}, default=["grpo", "tail", "reasoning"]
    )
    parser.add_argument("--tokens-a-step", nargs="*", type=float, default=[1.5, 3.0], help="only one for vLLM")
    parser.add_argument("--drafts", type=int, default=MAX_DRAFTS, help="for vLLM: how many it verifies in each step")
    parser.add_argument("--profile", action="store_true", help="for rollout: break the runs with drafts down by kernel")
    args = parser.parse_args()
    measures = {"rollout": partial(with_rollout, profile=args.profile), "vllm": partial(with_vllm, drafts=args.drafts)}
    for figures in measures[args.engine](HERE / "shapes" / args.shape, args.workloads, args.tokens_a_step):
        rounded = {name: round(x, 3) if isinstance(x, float) else x for name, x in figures.items()}
        print(json.dumps({"engine": args.engine, "shape": args.shape, **rounded}), flush=True)


if __name__ == "__main__":
    main()
