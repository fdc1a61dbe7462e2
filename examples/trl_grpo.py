"""TRL's `GRPOTrainer` or `AsyncGRPOTrainer` on this engine: a small model learns to answer sums briefly.

Each step prints TRL's own figures: the mean reward, and the mean gap between the engine's logprobs and the trainer's.
An asynchronous trainer's gap includes the updates since a sample was drawn, so only its first step's is rounding alone.
"""

import argparse
import random
import tempfile
from statistics import mean
from types import SimpleNamespace
from typing import Any

import huggingface_hub.constants
import torch
import transformers
import trl
from datasets import Dataset
from sums import MAX_TOKENS, add_model_arguments, model_from, new_problem, reward

import rollout
from rollout.integrations.trl import async_trainer, attach

SAMPLES = 8
ON_GPU = torch.cuda.is_available()


def rewards(completions: list, completion_ids: list[list[int]], answer: list[int], **_: Any) -> list[float]:
    return [
        reward(SimpleNamespace(text=messages[-1]["content"], token_ids=ids), expected)
        for messages, ids, expected in zip(completions, completion_ids, answer, strict=True)
    ]


class Progress(transformers.TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        # An asynchronous trainer's closing log may have rewards of samples that no step has used.
        if "reward" in logs and "sampling/sampling_logp_difference/mean" in logs:
            print(
                f"step {state.global_step:3}  reward {logs['reward']:.3f}  "
                f"logprob gap {logs['sampling/sampling_logp_difference/mean']:.1e}  "
                f"lag {logs.get('sample/staleness_mean', 0):.1f}  "
                f"{logs['engine/recent_tokens_per_second']:6.0f} tokens/s",
                flush=True,
            )


def train(trainer: transformers.Trainer) -> None:
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Progress())
    trainer.train()
    history = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    print(f"reward went from {mean(history[:3]):.3f} to {mean(history[-3:]):.3f}")


def start_engine(model: str, pool: bool) -> rollout.Engine | rollout.RolloutPool:
    """It has no weights until the trainer sends them."""
    options = {"loader": "empty", "max_model_len": 256, "max_num_seqs": 64, "kv_cache_bytes": 1 << 29}
    options["dtype"] = "bfloat16" if ON_GPU else "float32"
    if pool:
        return rollout.RolloutPool(model, devices=[0 if ON_GPU else "cpu"], **options)
    return rollout.Engine(model, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--prompts", type=int, default=2, help="how many a step of GRPOTrainer has")
    parser.add_argument("--pool", action="store_true", help="generate in a Ray actor, and not in this process")
    parser.add_argument("--asynchronous", action="store_true", help="use AsyncGRPOTrainer")
    parser.add_argument("--sdpa", action="store_true", help="give AsyncGRPOTrainer torch's attention, as on the CPU")
    args = parser.parse_args()
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

    rng = random.Random(args.seed)
    prompts, answers = zip(*(new_problem(rng) for _ in range(1000)), strict=True)
    task = {"reward_funcs": rewards, "train_dataset": Dataset.from_dict({"prompt": prompts, "answer": answers})}
    with (
        model_from(args) as (model, learning_rate),
        tempfile.TemporaryDirectory() as output_dir,
        start_engine(model, args.pool) as engine,
    ):
        settings = {
            "output_dir": output_dir,
            "model_init_kwargs": {"dtype": "float32"},
            "use_cpu": not ON_GPU,
            "bf16": ON_GPU,
            "gradient_checkpointing": False,
            "num_generations": SAMPLES,
            "max_completion_length": MAX_TOKENS,
            "learning_rate": learning_rate,
            "lr_scheduler_type": "constant",
            "max_steps": args.steps,
            "seed": args.seed,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        if args.asynchronous:
            if args.sdpa or not ON_GPU:
                from trl_stand_ins import install_stand_ins

                install_stand_ins()
            config = trl.AsyncGRPOConfig(token_budget=256, max_staleness=2, **settings)
            with async_trainer(engine, trl.AsyncGRPOTrainer, model, args=config, **task) as trainer:
                train(trainer)
        else:
            config = trl.GRPOConfig(per_device_train_batch_size=args.prompts * SAMPLES, **settings)
            trainer = trl.GRPOTrainer(model, args=config, **task)
            attach(trainer, engine)
            train(trainer)


if __name__ == "__main__":
    main()
