"""For `--reward.remote_url`. A random model can learn it in a few steps."""

import torch


def reward_func(queries, prompts, labels):
    answers = [query.removeprefix(prompt) for query, prompt in zip(queries, prompts, strict=True)]
    rewards = torch.tensor([sum(map(str.isdigit, answer)) / 8 for answer in answers])
    return {"rewards": rewards, "scores": rewards}
