"""Asynchronous RL: the pool keeps generating while the trainer trains.

A group is the samples of one prompt. Twice as many groups are being generated as a training step uses, and the rest
carry over to the next step. Updates are applied between two tokens (`running="keep"`), so a sample may come from
several weight versions. The loss corrects for that with the recorded logprobs. With `--partial`, unfinished groups are
instead aborted before the update and resumed after it, as a trainer that shares its GPU with the engine would do.
"""

import argparse
import asyncio
import random
from statistics import mean

import torch
from sums import MAX_TOKENS, add_model_arguments, model_from, new_problem, reward
from transformers import AutoModelForCausalLM

import rollout

GROUPS, SAMPLES = 2, 8
Group = tuple[rollout.RequestOutput, int]
"""A prompt's samples, and the right answer."""


class Rollouts:
    """Keeps a number of groups generating, and returns them as they finish."""

    def __init__(self, pool: rollout.RolloutPool, seed: int) -> None:
        self.pool, self.rng = pool, random.Random(seed)
        self.flying: dict = {}

    def top_up(self) -> None:
        while len(self.flying) < 2 * GROUPS:
            prompt, answer = new_problem(self.rng)
            budget = self.rng.randint(MAX_TOKENS // 2, 4 * MAX_TOKENS)  # so that some groups finish late
            self.flying[self.pool.submit(prompt, rollout.SamplingParams(n=SAMPLES, max_tokens=budget))] = answer

    async def take(self) -> list[Group]:
        self.top_up()
        while len(done := [future for future in self.flying if future.done()]) < GROUPS:
            await asyncio.wait(self.flying.keys() - done, return_when=asyncio.FIRST_COMPLETED)
        return [(future.result(), self.flying.pop(future)) for future in done[:GROUPS]]

    async def pause(self) -> list[Group]:
        flying, self.flying = self.flying, {}
        for future in flying:
            future.abort()
        return [(await future, answer) for future, answer in flying.items()]

    def carry_on(self, groups: list[Group]) -> None:
        self.flying |= {self.pool.resume(output): answer for output, answer in groups}


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, groups: list[Group]) -> float:
    scores = torch.tensor([[reward(sample, answer) for sample in output.outputs] for output, answer in groups])
    advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    batch = rollout.to_tensors([output for output, _ in groups])
    ids, mask, sampled = (batch[name][:, 1:] for name in ("input_ids", "completion_mask", "logprobs"))
    logprobs = model(batch["input_ids"]).logits[:, :-1].log_softmax(-1).gather(-1, ids[..., None])[..., 0]

    weights = (logprobs.detach() - sampled).exp().clamp(max=2.0)  # truncated importance sampling
    (-(weights * advantages * logprobs * mask).sum() / mask.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return scores.mean().item()


async def train(pool: rollout.RolloutPool, name: str, learning_rate: float, args: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    rollouts = Rollouts(pool, args.seed)
    for step in range(1, args.steps + 1):
        groups = await rollouts.take()
        if args.partial:
            carried = await rollouts.pause()
        else:
            carried = []
            rollouts.top_up()
        score = await asyncio.to_thread(train_step, model, optimizer, groups)
        await asyncio.to_thread(pool.update_weights, model, running="keep")
        rollouts.carry_on(carried)

        versions = [sample.weight_versions for output, _ in groups for sample in output.outputs]
        lag, mixed = step - 1 - mean(v for own in versions for v in own), sum(own[0] != own[-1] for own in versions)
        cut = [sample for output, _ in carried for sample in output.outputs if sample.finish_reason == "abort"]
        print(
            f"step {step:3}  reward {score:6.3f}  lag {lag:.2f} versions  mixed {mixed} samples  "
            f"carried {sum(len(sample.token_ids) for sample in cut)} tokens"
        )
    await rollouts.pause()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--partial", action="store_true", help="abort and resume around each update")
    args = parser.parse_args()
    rollout.start_local_ray(log_to_driver=False)
    with (
        model_from(args) as (name, learning_rate),
        rollout.RolloutPool(name, max_model_len=256, max_num_seqs=2 * GROUPS * SAMPLES, seed=args.seed) as pool,
    ):
        asyncio.run(train(pool, name, learning_rate, args))


if __name__ == "__main__":
    main()
