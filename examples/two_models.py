"""On-policy distillation, with two models on the devices that you choose: a student samples, and a teacher scores.

At each sampled position the teacher gives its 20 likeliest tokens. The loss is KL(teacher || student) over those, with
all other tokens counted as one. The reward is only printed. Each model has its own pool, and only the student's is
updated. The trainer runs in this process, on the CPU. Naming a device as `cuda:N`, as the defaults do, also initialises
CUDA in this process, and updates then pass through the first GPU.

    python examples/two_models.py --student-devices 0 --teacher-devices 2 3
"""

import argparse
import random
from contextlib import AbstractContextManager, nullcontext
from statistics import mean

import numpy as np
import torch
from sums import MAX_TOKENS, add_model_arguments, device, model_from, new_problem, reward, saved, tiny_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import rollout

PROMPTS, SAMPLES, TOP_K = 4, 2, 20


def teacher_from(args: argparse.Namespace) -> AbstractContextManager[str]:
    """The teacher's name or folder. A tiny one is first taught some sums, so that it has something to pass on."""
    if not args.tiny:
        return nullcontext(args.teacher)
    model, tokenizer = tiny_model(args.seed, hidden_size=96)
    optimizer, rng = torch.optim.AdamW(model.parameters(), lr=3e-3), random.Random(args.seed)
    for _ in range(40):
        texts = [
            f"{tokenizer.apply_chat_template(prompt, tokenize=False)}{answer}{tokenizer.eos_token}"
            for prompt, answer in (new_problem(rng) for _ in range(16))
        ]
        rows = [torch.tensor(tokenizer.encode(text)) for text in texts]
        ids = pad_sequence(rows, batch_first=True, padding_value=tokenizer.eos_token_id)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return saved(model, tokenizer)


def with_the_rest(logprobs: torch.Tensor) -> torch.Tensor:
    """Adds a column for all the tokens that have none."""
    rest = (1 - logprobs.exp().sum(dim=1, keepdim=True)).clamp(min=1e-6)
    return torch.cat([logprobs, rest.log()], dim=1)


def train_step(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    groups: list[rollout.RequestOutput],
    scores: list[tuple[np.ndarray, np.ndarray]],
) -> float:
    """Returns the KL divergence per sampled token."""
    batch = rollout.to_tensors(groups)
    mask = batch["completion_mask"][:, 1:].bool()
    ids, teacher = (
        pad_sequence(list(map(torch.from_numpy, arrays)), batch_first=True)[mask]
        for arrays in zip(*scores, strict=True)
    )
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1][mask]
    student, teacher = with_the_rest(logits.log_softmax(dim=1).gather(1, ids)), with_the_rest(teacher)
    divergence = (teacher.exp() * (teacher - student)).sum(dim=1).mean()
    divergence.backward()
    optimizer.step()
    optimizer.zero_grad()
    return divergence.item()


def distil(
    student: rollout.RolloutPool,
    teacher: rollout.RolloutPool,
    name: str,
    learning_rate: float,
    args: argparse.Namespace,
) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer, rng = torch.optim.AdamW(model.parameters(), lr=learning_rate), random.Random(args.seed)
    for step in range(1, args.steps + 1):
        prompts, answers = zip(*(new_problem(rng) for _ in range(PROMPTS)), strict=True)
        groups = student.generate(prompts, rollout.SamplingParams(n=SAMPLES, max_tokens=MAX_TOKENS))
        sequences = [group.prompt_token_ids + own.token_ids for group in groups for own in group.outputs]
        divergence = train_step(model, optimizer, groups, teacher.score_top_k(sequences, TOP_K))
        student.update_weights(model)

        score = mean(
            reward(own, answer) for group, answer in zip(groups, answers, strict=True) for own in group.outputs
        )
        print(f"step {step:3}  KL {divergence:6.3f}  reward {score:.3f}", flush=True)


def main() -> None:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_arguments(parser)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="with the student's tokens")
    parser.add_argument("--student-devices", type=device, nargs="+", default=gpus[:1], help="default: the first GPU")
    parser.add_argument("--teacher-devices", type=device, nargs="+", default=gpus[-1:], help="default: the last GPU")
    parser.add_argument("--teacher-tensor-parallel-size", type=int, default=1, help="devices per replica")
    args = parser.parse_args()

    rollout.start_local_ray(log_to_driver=False)
    # These limits keep the caches small, so both fit on one GPU. Larger ones would need gpu_memory_utilization.
    options = {"max_model_len": 256, "max_num_seqs": 32, "seed": args.seed}
    with (
        model_from(args) as (name, learning_rate),
        teacher_from(args) as teacher_name,
        rollout.RolloutPool(name, devices=args.student_devices, **options) as student,
        rollout.RolloutPool(
            teacher_name,
            devices=args.teacher_devices,
            tensor_parallel_size=args.teacher_tensor_parallel_size,
            **options,
        ) as teacher,
    ):
        if student.tokenizer.get_vocab() != teacher.tokenizer.get_vocab():
            parser.error("the teacher scores the student's token ids, so both need the same vocabulary")
        for role, pool in (("student", student), ("teacher", teacher)):
            print(f"{role} on {', '.join(worker.uuid or 'cpu' for worker in pool.workers())}")
        distil(student, teacher, name, learning_rate, args)


if __name__ == "__main__":
    main()
