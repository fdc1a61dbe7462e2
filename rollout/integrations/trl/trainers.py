"""The releases and the trainers of TRL that the adapter knows, and the private methods that it replaces in each."""

import sys
from collections.abc import Collection
from typing import Any

from ...errors import ConfigError

RELEASES = ("1.20", "1.21")
BATCH_METHODS = {
    "GRPOTrainer": ("_generate",),
    "RLOOTrainer": ("_generate",),
    "DistillationTrainer": ("_generate",),
    "SDFTTrainer": ("_generate",),
    "SDPOTrainer": ("_generate",),
    "GOLDTrainer": ("_generate_on_policy_for_slices", "_generate_on_policy_vlm_raw"),
    "IWOPDTrainer": ("_generate_student_completions",),
}
"""The trainers that have a vLLM backend, and their methods that all ranks call together to generate one batch."""
TOOL_LOOP = "_tool_call_loop"
ASYNC_TRAINERS = ("AsyncGRPOTrainer", "AsyncDistillationTrainer")


def trl_base(trainer_class: type, names: Collection[str]) -> type | None:
    """TRL's own class of one of these names that this one is, or derives from. It is never a deprecated alias."""
    bases = reversed(trainer_class.__mro__)
    return next((base for base in bases if base.__name__ in names and base.__module__.startswith("trl.")), None)


def batch_methods(trainer: Any) -> tuple[str, ...]:
    if base := trl_base(type(trainer), BATCH_METHODS):
        return BATCH_METHODS[base.__name__]
    if trl_base(trainer if isinstance(trainer, type) else type(trainer), ASYNC_TRAINERS):
        raise ConfigError("an asynchronous trainer generates over HTTP; build it with async_trainer in place of attach")
    raise ConfigError(
        f"trainer must be an instance of trl.GRPOTrainer or of another trainer with TRL's vLLM backend "
        f"({', '.join(list(BATCH_METHODS)[1:])}), but is {trainer!r:.100}"
    )


def check_release() -> None:
    version = sys.modules["trl"].__version__
    if ".".join(version.split(".")[:2]) not in RELEASES:
        raise ConfigError(
            f"TRL {version} is not supported, as the adapter replaces private parts of TRL and knows only those of "
            f"{' and '.join(RELEASES)}; install trl=={RELEASES[-1]}.*, or upgrade rollout"
        )
