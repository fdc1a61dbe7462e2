"""Episodes of several turns: the model calls a calculator, and only the model's own tokens count in the loss.

The model's turn ends when it writes `=`, and the tool appends the value of the sum before it. Ids are appended and
never re-encoded, so the trainer sees exactly what was sampled, and each turn finds the earlier ones in the cache.
"""

import argparse
import asyncio
import random
import re
from dataclasses import dataclass, field

import torch
from sums import add_model_arguments, model_from
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import rollout

EPISODES, TURNS = 8, 3
TURN = rollout.SamplingParams(max_tokens=24, stop="=")


@dataclass
class Episode:
    ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    tool_calls: int = 0
    reward: float = 0.0

    def append(self, ids: list[int], logprobs: list[float] | None = None) -> None:
        """Tokens with no logprobs were given to the model, and stay out of the loss."""
        self.ids += ids
        self.loss_mask += [int(logprobs is not None)] * len(ids)
        self.logprobs += logprobs or [0.0] * len(ids)


async def calculator(text: str) -> str:
    """A stand-in for a sandbox or a search. Other episodes keep generating while it is awaited."""
    expression = re.search(r"[\d\s+]*(?==)", text).group()
    return f" {sum(map(int, re.findall('[0-9]+', expression)))}."


async def play(engine: rollout.Engine, numbers: list[int]) -> Episode:
    episode, tokenizer = Episode(), engine.tokenizer
    question = f"Work out {' + '.join(map(str, numbers))}. Write the sum and then '='."
    prompt = [{"role": "user", "content": question}]
    episode.append(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False))
    for _ in range(TURNS):
        (sample,) = (await engine.submit(episode.ids, TURN)).outputs
        episode.append(sample.token_ids, sample.logprobs)
        if sample.stop_reason != "=":
            break
        result = await calculator(sample.text)
        episode.append(tokenizer.encode(result, add_special_tokens=False))
        episode.tool_calls += 1
        episode.reward = max(episode.reward, 1.0 if result == f" {sum(numbers)}." else 0.2)
    return episode


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, episodes: list[Episode]) -> float:
    """Returns the largest gap between the trainer's logprobs and the engine's, over the tokens in the loss."""
    ids, mask, sampled = (
        pad_sequence([torch.tensor(getattr(episode, name)) for episode in episodes], batch_first=True)
        for name in ("ids", "loss_mask", "logprobs")
    )
    rewards = torch.tensor([episode.reward for episode in episodes])
    logprobs = model(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    (-((rewards - rewards.mean())[:, None] * logprobs * mask[:, 1:]).sum() / mask.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return ((logprobs - sampled[:, 1:]) * mask[:, 1:]).abs().max().item()


async def train(engine: rollout.Engine, name: str, learning_rate: float, args: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    rng = random.Random(args.seed)
    for step in range(1, args.steps + 1):
        numbers = [rng.randint(10, 99) for _ in range(3)]
        episodes = await asyncio.gather(*(play(engine, numbers) for _ in range(EPISODES)))
        gap = train_step(model, optimizer, episodes)
        engine.update_weights(model)
        print(
            f"step {step:3}  reward {sum(episode.reward for episode in episodes) / EPISODES:.3f}  "
            f"tool calls {sum(episode.tool_calls for episode in episodes):2}  logprob gap {gap:.1e}  "
            f"cache hit rate {engine.stats()['cache_hit_rate']:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    args = parser.parse_args()
    with (
        model_from(args) as (name, learning_rate),
        rollout.Engine(name, max_model_len=512, max_num_seqs=EPISODES, seed=args.seed) as engine,
    ):
        asyncio.run(train(engine, name, learning_rate, args))


if __name__ == "__main__":
    main()
