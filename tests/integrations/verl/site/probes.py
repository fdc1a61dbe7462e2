"""Runs in verl's environment, without Ray. Usage: probes.py FUNCTION JSON. It prints the function's result as JSON."""

import asyncio
import dataclasses
import json
import sys

import verl
from hydra import compose, initialize_config_module
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import RolloutConfig
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.replica import RolloutMode, get_rollout_replica_class

import rollout
from rollout.integrations.verl.sampling import Sampler
from rollout.integrations.verl.settings import pool_options


def configs(overrides):
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", ["actor_rollout_ref.rollout.name=rollout", *overrides]).actor_rollout_ref
    return config.rollout, config.model


def error_of(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except rollout.RolloutError as error:
        return f"{type(error).__name__}: {error}"


def refusals(cases):
    """The error that each list of overrides gives, and those that no override of the policy's settings can."""
    replica = get_rollout_replica_class("rollout")
    found = {name: error_of(replica, 0, *configs(overrides)) for name, overrides in cases.items()}
    found["reward model"] = error_of(replica, 0, *configs([]), is_reward_model=True)
    separate = replica(0, *configs(["actor_rollout_ref.model.lora_rank=4"]))
    separate.rollout_mode = RolloutMode.STANDALONE
    found["separate LoRA"] = error_of(asyncio.run, separate.launch_servers())
    for verl.__version__ in ("0.9.0", "0.9.1", "0.9.2.dev0", "0.10.0"):
        found[verl.__version__] = [error_of(get, "rollout") for get in (get_rollout_class, get_rollout_replica_class)]
    return found | {"fields": [field.name for field in dataclasses.fields(RolloutConfig)]}


def samples(cases):
    """For each list of overrides, the `TokenOutput` or the error of each `(prompt, sampling_params, request_id)`."""
    found = {}
    for name, (overrides, requests) in cases.items():
        config, model_config = map(omega_conf_to_dataclass, configs(overrides))
        options, sampler = pool_options(config, model_config), Sampler(config, model_config, 0)
        options |= {"loader": "auto", "device": "cpu"}
        del options["tensor_parallel_size"]
        with rollout.Engine(model_config.local_path, **options) as engine:
            found[name] = [_sample(engine, sampler, *request) for request in requests]
    return found


def options(overrides):
    found = pool_options(*map(omega_conf_to_dataclass, configs(overrides)))
    return {name: value for name, value in found.items() if name not in ("config", "tokenizer")}


def _sample(engine, sampler, prompt, given, request_id):
    try:
        (output,) = engine.generate([prompt], sampler.params(prompt, given, request_id, 0))
    except rollout.RolloutError as error:
        return str(error)
    return sampler.token_output(output, given.get("logprobs"), 0).model_dump()


if __name__ == "__main__":
    result = globals()[sys.argv[1]](json.loads(sys.argv[2]))
    print("result:", json.dumps(result, default=lambda array: array.tolist()))
