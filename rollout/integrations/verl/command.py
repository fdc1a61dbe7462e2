"""`rollout verl`: verl's own command line, on a Ray that keeps to loopback unless the user names a cluster."""

import importlib.util
import runpy
import sys
from functools import partial
from typing import Any

import ray

from ...cluster.connect import ensure_ray

_DEFAULTS = ("actor_rollout_ref.rollout.name=rollout", "trainer.logger=[console]")
"""verl's own default also reports to wandb."""


def run(words: list[str]) -> int:
    """This process is the command's own, so what is replaced in it is not put back."""
    if importlib.util.find_spec("verl") is None:
        print("rollout verl: verl is not installed", file=sys.stderr)
        return 1
    ray.init = partial(_start_job, ray.init)  # type: ignore[assignment]
    # Hydra takes its overrides in one unbroken run, before or after its flags, and the last for a key wins.
    first = next((i for i, word in enumerate(words) if "=" in word and not word.startswith("-")), len(words))
    sys.argv[1:] = [*words[:first], *_DEFAULTS, *words[first:]]
    runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
    return 0


def _start_job(ray_init: Any, **options: Any) -> None:
    ray.init = ray_init
    ensure_ray(**{name: value for name, value in options.items() if value is not None})
