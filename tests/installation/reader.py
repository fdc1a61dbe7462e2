"""Runs the README's snippet unchanged, with the names that it leaves to the reader. Saves what each step saw.

It is copied beside snippet.py and run in the clean environment, so it imports nothing of the tests.
"""

import copy
import json
import runpy

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("Qwen/Qwen3-8B")
untrained, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), lr=1e-2)
# The two prompts of a step go to the two replicas.
batches = [["w3 w4 w5", [{"role": "user", "content": "w6 w7"}]]] * 3
steps = []


def logprobs_of(model, batch):
    ids = batch["input_ids"]
    logprobs = model(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    return logprobs[batch["completion_mask"][:, 1:].bool()]


def train_step(model, batch):
    mask = batch["completion_mask"].bool()
    logprobs, sampled = logprobs_of(model, batch), batch["logprobs"][mask]
    steps.append(
        {
            "samples": len(mask),
            "versions": batch["weight_versions"][mask].unique().tolist(),
            "gap to the trainer": (logprobs - sampled).abs().max().item(),
            "gap to the checkpoint": (logprobs_of(untrained, batch) - sampled).abs().max().item(),
        }
    )
    (-logprobs.mean()).backward()
    optimizer.step()
    optimizer.zero_grad()


runpy.run_path("snippet.py", {"batches": batches, "model": model, "train_step": train_step}, "__main__")
with open("steps.json", "w") as file:
    json.dump(steps, file)
