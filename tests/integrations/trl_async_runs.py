"""A real `AsyncGRPOTrainer` on a tiny model. Only its FlashAttention and its look-up of the GPU are replaced."""

import contextlib

import datasets
import transformers
import trl

from examples.trl_stand_ins import install_stand_ins
from rollout.integrations.trl import async_trainer

from ..models import fixed, oracle_errors
from .trl_runs import CHATS, SETTINGS, policy, tiny_tokenizer

ASYNC_SETTINGS = SETTINGS | {"max_steps": 4, "token_budget": 64, "max_concurrent_rollouts": 8, "max_staleness": 1}


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


class Oracle(transformers.TrainerCallback):
    """After each step's update, the engine's version and its largest error against the trainer's weights."""

    def __init__(self, engine):
        self.engine, self.versions, self.errors = engine, [], []

    def on_log(self, *_, model, logs, **__):
        if "loss" in logs:
            attention = model.config._attn_implementation
            model.set_attn_implementation("sdpa")
            outputs = [self.engine.submit([5, 6, 7], fixed(4)).result()]
            self.versions.append(outputs[0].outputs[0].weight_versions[0])
            self.errors.append(oracle_errors(model, outputs).max().item())
            model.set_attn_implementation(attention)


@contextlib.contextmanager
def new_async_trainer(engine, output_dir, extras=(), **settings):
    install_stand_ins()
    args = trl.AsyncGRPOConfig(str(output_dir), **ASYNC_SETTINGS | {"num_generations": 4} | settings)
    arguments = {"processing_class": tiny_tokenizer(), "train_dataset": datasets.Dataset.from_dict({"prompt": CHATS})}
    arguments |= {"reward_funcs": reward, "callbacks": [oracle := Oracle(engine)], **dict(extras)}
    with async_trainer(engine, trl.AsyncGRPOTrainer, policy(seed=1), args=args, **arguments) as trainer:
        trainer.oracle = oracle
        yield trainer
