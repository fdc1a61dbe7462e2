"""The names that OpenRLHF imports from vLLM. They exist only in a process that has called `install`.

No file is called `vllm`, so any other process, a child of these included, imports the real one or none.
"""

import importlib
import json
import os
import sys
import uuid
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

VLLM_RELEASE = "0.29.0"
"""The one that OpenRLHF pins, and chooses its behaviour by."""
OPTIONS_VARIABLE = "ROLLOUT_OPENRLHF_OPTIONS"
"""It carries the command's engine options to its Ray workers, as JSON."""

_MODULES: dict[str, dict[str, str]] = {
    "vllm": {"AsyncEngineArgs": "async_engine", "AsyncLLMEngine": "async_engine", "SamplingParams": "requests"},
    "vllm.inputs": {"TokensPrompt": "stand_in"},
    "vllm.utils": {"random_uuid": "stand_in"},
    "vllm.distributed": {},
    "vllm.distributed.utils": {"StatelessProcessGroup": "communicator"},
    "vllm.distributed.device_communicators": {},
    "vllm.distributed.device_communicators.pynccl": {"PyNcclCommunicator": "communicator"},
}
"""For each module its names, and for each name the file beside this one that has it. It is imported on first use."""

TokensPrompt = dict


def random_uuid() -> str:
    return uuid.uuid4().hex


def engine_options() -> dict[str, Any]:
    return json.loads(os.environ.get(OPTIONS_VARIABLE, "{}"))


def install() -> None:
    """The command calls this, and Ray calls it as each worker of the command's job starts."""
    for path in _MODULES:
        module = sys.modules[path] = module_from_spec(ModuleSpec(path, None, is_package=True))
        vars(module).update(__file__=__file__, __version__=VLLM_RELEASE, __getattr__=partial(_look_up, path))
        parent, _, name = path.rpartition(".")
        if parent:
            setattr(sys.modules[parent], name, module)


def _look_up(path: str, name: str) -> Any:
    if name not in _MODULES[path]:
        raise AttributeError(f"`rollout openrlhf` stands in for only a few of vLLM's names, and not for {path}.{name}")
    return getattr(importlib.import_module(f".{_MODULES[path][name]}", __package__), name)
