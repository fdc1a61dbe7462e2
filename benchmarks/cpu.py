"""Times a small GRPO batch on the CPU, against transformers' `generate`. Both run in fp32 and return logprobs."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM

import rollout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_LENGTHS = (96, 160)
OUTPUT_LENGTHS = (12, 18, 24, 28, 32, 40, 52, 64)


def with_transformers(model: torch.nn.Module, prompts: list[list[int]], lengths: list[int]) -> None:
    width, limits = max(map(len, prompts)), torch.tensor(lengths)
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    output = model.generate(
        ids,
        attention_mask=ids != 0,
        do_sample=True,
        top_k=0,
        max_new_tokens=max(lengths),
        eos_token_id=None,
        stopping_criteria=[lambda so_far, *_, **__: so_far.shape[1] - width >= limits],
        return_dict_in_generate=True,
        output_scores=True,
    )
    model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)


def with_rollout(engine: rollout.Engine, prompts: list[list[int]], lengths: list[int]) -> None:
    engine.generate(prompts, [rollout.SamplingParams(max_tokens=length, ignore_eos=True) for length in lengths])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with rollout.Engine(MODEL, device="cpu") as engine:
        for label, lengths in (("uneven lengths", OUTPUT_LENGTHS), ("equal lengths", [32] * len(OUTPUT_LENGTHS))):
            times = {with_transformers: [], with_rollout: []}
            for _ in range(runs):
                groups = [torch.randint(3, 49_000, (length,)).tolist() for length in PROMPT_LENGTHS]
                prompts = [prompt for prompt in groups for _ in lengths]
                for run, subject in ((with_transformers, model), (with_rollout, engine)):
                    start = time.perf_counter()
                    run(subject, prompts, list(lengths) * len(groups))
                    times[run].append(time.perf_counter() - start)
            theirs, ours = map(min, times.values())
            print(f"{label}: transformers {theirs:.1f} s, rollout {ours:.1f} s, {theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
