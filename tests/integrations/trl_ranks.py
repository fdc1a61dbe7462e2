"""What each of two trainer processes runs: the scenarios that it is named. It saves what they gave or raised."""

import os
import pickle
import sys
from datetime import timedelta
from pathlib import Path

import accelerate
import peft
import torch
from torch import distributed as dist
from transformers import AutoModelForCausalLM

from rollout import align
from rollout.integrations.trl import attach

from . import test_trl_other_trainers as other
from .trl_async_runs import new_async_trainer
from .trl_runs import (
    CHATS,
    PICTURES,
    PLAIN,
    TOOL_USE,
    RecordingEngine,
    RecordingPool,
    gaps,
    new_trainer,
    policy,
    tiny_tokenizer,
)

backend, folder, results, *scenarios = sys.argv[1:]
rank, ON_GPU = int(os.environ["RANK"]), torch.cuda.is_available()


def trainer_for(engine, prompts=PLAIN, **settings):
    """Each rank has half of a group."""
    return new_trainer(engine, results, prompts, **{"per_device_train_batch_size": 2, "use_cpu": not ON_GPU} | settings)


def train(engine, *arguments, checkpoint=None, **settings):
    """Returns this rank's batches, TRL's gaps over both ranks, and the name of the model's wrapper."""
    trainer = trainer_for(engine, *arguments, **settings)
    attach(trainer, engine)
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer.batches, gaps(trainer), type(trainer.model_wrapped).__name__


def shared_pool():
    return RecordingPool(folder, devices=[0 if ON_GPU else "cpu"], group=dist.group.WORLD)


def one_prompt(engine):
    return train(engine, [PLAIN[0]] * 8, generation_kwargs={"ignore_eos": True})


def resumed_lora(engine):
    def run(**settings):
        lora = peft.LoraConfig(r=4, target_modules="all-linear")
        return train(engine, extras={"peft_config": lora}, learning_rate=2e-2, max_steps=3, **settings)[0]

    return run(save_strategy="steps", save_steps=1), run(checkpoint=f"{results}/checkpoint-1")


def sleeping_pool(_):
    with shared_pool() as pool:
        return train(pool, CHATS, vllm_enable_sleep_mode=True, max_steps=4, **TOOL_USE)


def asynchronous(_):
    with shared_pool() as pool:
        with new_async_trainer(pool, results, save_strategy="steps", save_steps=3) as trainer:
            trainer.train()
        with new_async_trainer(pool, results) as resumed:
            resumed.train(resume_from_checkpoint=f"{results}/checkpoint-3")
    versions = trainer.oracle.versions + resumed.oracle.versions
    return versions, trainer.oracle.errors, gaps(trainer), type(trainer.model_wrapped).__name__


def distillation(engine):
    def build(seed):
        model = AutoModelForCausalLM.from_pretrained(folder)  # only rank 0 could save one
        model.load_state_dict(policy(seed).state_dict())
        return model

    extras = {"processing_class": tiny_tokenizer()}
    return other.train(other.new_trainer("IWOPD", results, build, extras, per_device_train_batch_size=2), engine)


def zero3(engine, **others):
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerate.PartialState(backend="gloo")  # on the CPU, it would not choose a backend for DeepSpeed
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1 << 20}
    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    settings = {"accelerator_config": {"use_configured_state": True}, "use_cpu": False, "optim": "adamw_torch"}
    return train(engine, deepspeed=config | {"zero_optimization": zero}, oracle=False, **settings | others)


def aligned_zero3(engine):
    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    return zero3(engine, model=align(policy()), extras={"peft_config": lora})


def long_prompt(engine):
    train(engine, ["1" * 64] * 8 if rank else PLAIN)


def failing_template(engine):
    tokenizer = tiny_tokenizer()
    if rank:
        tokenizer.chat_template = "{{ raise_exception('no such role') if shout }}" + tokenizer.chat_template
    train(engine, CHATS, extras={"processing_class": tokenizer}, chat_template_kwargs={"shout": True})


def image_from_a_tool(engine):
    train(engine, CHATS, **PICTURES if rank else TOOL_USE)


def closed_engine(engine):
    trainer = trainer_for(engine)
    attach(trainer, engine)
    if rank:
        engine.close()
    trainer.train()


def no_engine(engine):
    attach(trainer_for(engine), None if rank else engine)


def attach_on_one_rank(engine):
    trainer = trainer_for(engine, ddp_timeout=1)
    try:
        if not rank:
            attach(trainer, engine)
    finally:
        dist.barrier()


def lagging_rank(engine, prompts=PLAIN):
    """Rank 1 does not generate until rank 0 has given up."""
    trainer = trainer_for(engine, prompts, ddp_timeout=5)
    dist.barrier()
    attach(trainer, engine)
    if rank:
        generate = engine.generate
        engine.generate = lambda *arguments: (dist.barrier(), generate(*arguments))[1]
    try:
        trainer.train()
    finally:
        if not rank:
            dist.barrier()


def failure_beside_a_lagging_rank(engine):
    lagging_rank(engine, PLAIN if rank else ["1" * 64] * 8)


def tensor_parallel_trainer(engine):
    trainer = trainer_for(engine)  # on the CPU, accelerate would not build one around such a model
    trainer.model = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    attach(trainer, engine)


def death(_):
    def reward(**_):
        save("workers", [worker.pid for worker in pool.workers()])
        if rank:
            os._exit(9)
        return [0.0, 1.0]

    with shared_pool() as pool:
        trainer = trainer_for(pool)
        trainer.reward_funcs = [reward]
        attach(trainer, pool)
        trainer.train()


def save(name, value):
    Path(results, f"{name}-{rank}").write_bytes(pickle.dumps(value))


if __name__ == "__main__":  # an asynchronous trainer's child process imports this module
    sys.stdout = sys.stderr  # TRL's logs would fill the pipe
    store = dist.FileStore(f"{results}/store", 2)
    dist.init_process_group(backend, store=store, rank=rank, world_size=2, timeout=timedelta(minutes=3))
    for name in scenarios:
        with RecordingEngine(folder, max_model_len=64) as own:
            try:
                save(name, globals()[name](own))
            except Exception as error:
                save(name, f"{type(error).__name__}: {error}")
