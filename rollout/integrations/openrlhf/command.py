"""`rollout openrlhf`: OpenRLHF's own command line, in a Ray job whose processes have the stand-in for vLLM."""

import importlib
import json
import runpy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ...errors import ConfigError, RolloutError
from . import stand_in
from .refusals import check_flags, check_release, read_flags

_NAME = "rollout openrlhf"
_OF_THE_REPLICA = ("timeout", "share_gpus_for_tests")


def run(words: list[str], engine_options: dict[str, Any]) -> int:
    try:
        flags = read_flags(words)
        if not flags.help:
            check_flags(flags)
        check_release()
        # OpenRLHF always asks vLLM for bf16, also where the trainer computes in fp16.
        options = ({"dtype": "float16"} if flags.dtype == "fp16" else {}) | engine_options
        _check_options(options)
        _train(words, options)
    except RolloutError as error:
        print(f"{_NAME}: {error}", file=sys.stderr)
        return 1
    return 0


def _check_options(options: dict[str, Any]) -> None:
    from ...engine.options import Options

    if "model" in options:
        raise ConfigError("--engine-options cannot name a model; the engine runs that of --actor.model_name_or_path")
    Options.parse("model", {name: value for name, value in options.items() if name not in _OF_THE_REPLICA})


def _train(words: list[str], options: dict[str, Any]) -> None:
    """This process is the command's own, so what is replaced in it is not put back."""
    import ray

    stand_in.install()
    engines: Any = importlib.import_module("openrlhf.trainer.ray")
    engines.create_vllm_engines = partial(_create_and_wait, engines.create_vllm_engines)
    ray.init = partial(_start_job, ray.init, options)  # type: ignore[assignment]
    sys.argv = [_NAME, *words]
    runpy.run_module("openrlhf.cli.train_ppo_ray", run_name="__main__")


def _start_job(ray_init: Any, options: dict[str, Any], *, runtime_env: dict[str, Any]) -> None:
    """In place of OpenRLHF's `ray.init`, which comes after it has checked its flags."""
    import ray

    from ...cluster.connect import ensure_ray

    ray.init = ray_init
    variables = runtime_env["env_vars"] | {stand_in.OPTIONS_VARIABLE: json.dumps(options)}
    hook = f"{stand_in.__name__}.install"
    ensure_ray(runtime_env=runtime_env | {"env_vars": variables, "worker_process_setup_hook": hook})


def _create_and_wait(create: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
    """OpenRLHF would not notice that an engine has failed to start until its trainer had timed out waiting for it."""
    from ...cluster.rpc import as_future
    from ...cluster.startup import START_SECONDS
    from ...common.deadline import Deadline

    engines = create(*args, **kwargs)
    calls = [as_future(engine.get_num_unfinished_requests.remote) for engine in engines]
    Deadline(START_SECONDS).results(calls, "the engines to start")
    return engines
