"""Concurrent episodes of several turns: the model calls a calculator, and only its own tokens count in the loss.

The model's turn ends when it writes `=`, and the tool appends the value of the sum before it. Ids are appended and
never re-encoded, so the trainer sees exactly what was sampled, and each turn finds the earlier ones in the cache.
Each episode is a coroutine, so one that waits for its tool holds no other up.
"""

import argparse
import asyncio
import random
import re
from typing import NamedTuple

import torch
from sums import add_model_arguments, model_from
from transformers import AutoModelForCausalLM

import rollout

PROBLEMS, ATTEMPTS, TURNS = 2, 6, 3
TURN = rollout.SamplingParams(max_tokens=16, stop="=")


class Episode(NamedTuple):
    turns: list[rollout.RequestOutput]
    tool_calls: int
    reward: float


async def calculator(text: str) -> int:
    """A stand-in for a sandbox or a search, which takes its time."""
    await asyncio.sleep(0.05)
    expression = re.search(r"[\d\s+]*(?==)", text).group()
    return sum(map(int, re.findall("[0-9]+", expression)))


async def play(engine: rollout.Engine, a: int, b: int) -> Episode:
    """A third of the reward is for calling the tool, a third for getting the answer from it, and a third for ending."""
    prompt, turns, results = [{"role": "user", "content": f"What is {a} + {b}?"}], [], []
    for _ in range(TURNS):
        turns.append(turn := await engine.submit(prompt, TURN))
        (sample,) = turn.outputs
        if sample.stop_reason != "=":
            break
        results.append(await calculator(sample.text))
        reply = engine.tokenizer.encode(f" {results[-1]}", add_special_tokens=False)
        prompt = turn.prompt_token_ids + sample.token_ids + reply
    ended = sample.finish_reason == "stop" and sample.stop_reason != "="
    return Episode(turns, len(results), (1 + (a + b in results) + ended) / 3 if results else 0.0)


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, episodes: list[Episode]) -> float:
    """Returns the largest gap between the trainer's logprobs and the engine's, over the tokens in the loss."""
    batch = rollout.episodes_to_tensors([episode.turns for episode in episodes])
    rewards = torch.tensor([episode.reward for episode in episodes])[batch["episode_ids"]]
    same_problem = (batch["group_ids"][:, None] == batch["group_ids"]).float()
    advantages = rewards - same_problem @ rewards / same_problem.sum(dim=1)
    mask = batch["completion_mask"][:, 1:]
    logprobs = rollout.token_logprobs(model, batch["input_ids"], batch["attention_mask"])
    (-(advantages[:, None] * logprobs * mask).sum() / mask.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return ((logprobs - batch["logprobs"][:, 1:]) * mask).abs().max().item()


async def train(engine: rollout.Engine, name: str, learning_rate: float, args: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer, rng = torch.optim.AdamW(model.parameters(), lr=learning_rate), random.Random(args.seed)
    for step in range(1, args.steps + 1):
        problems = [(rng.randint(10, 99), rng.randint(10, 99)) for _ in range(PROBLEMS)]
        episodes = await asyncio.gather(*(play(engine, a, b) for a, b in problems for _ in range(ATTEMPTS)))
        gap = train_step(model, optimizer, episodes)
        engine.update_weights(model)
        print(
            f"step {step:3}  reward {sum(episode.reward for episode in episodes) / len(episodes):.3f}  "
            f"tool calls {sum(episode.tool_calls for episode in episodes):2}  logprob gap {gap:.1e}  "
            f"cache hit rate {engine.stats()['cache_hit_rate']:.2f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    args = parser.parse_args()
    with (
        model_from(args) as (name, learning_rate),
        rollout.Engine(name, max_model_len=256, max_num_seqs=PROBLEMS * ATTEMPTS, seed=args.seed) as engine,
    ):
        asyncio.run(train(engine, name, learning_rate, args))


if __name__ == "__main__":
    main()
