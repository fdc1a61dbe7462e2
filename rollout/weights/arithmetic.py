"""What decides a native model's bits besides its weights, and whether an aligned trainer and an engine agree on it."""

from typing import NamedTuple

import torch
from torch import nn

from ..common.failures import BadWeightError
from ..errors import ConfigError
from ..kernels.fp8 import require_fp8
from .names import unwrapped
from .peft_layers import TUNER_LAYER, class_names

_OR_ALLOW = "or pass allow_inexact=True to update_weights"


class Arithmetic(NamedTuple):
    dtype: torch.dtype | None = None
    """An aligned model may have none, and then computes in that of autocast or else of its weights."""
    tensor_parallel_size: int = 1
    quantization: str | None = None
    kv_cache_dtype: str = "auto"

    def check_for(self, device: torch.device) -> None:
        for name in ("quantization", "kv_cache_dtype"):
            if getattr(self, name) == "fp8":
                require_fp8(device, name)


class Alignment:
    """Stays with an aligned model, and remembers the dtype of the engine that it last updated."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        self._engine_dtype: torch.dtype | None = None

    def check_pass(self, dtype: torch.dtype) -> None:
        """Without a dtype of its own, a model computes in another one whenever autocast is switched."""
        if self._engine_dtype not in (None, dtype):
            raise ConfigError(
                f"this aligned model computes in {dtype}, but has updated an engine that computes in "
                f"{self._engine_dtype}; call align(model, like=engine), {_OR_ALLOW}"
            )

    def check_update(self, root: nn.Module, stored: torch.dtype, engine: Arithmetic | None) -> None:
        """`stored` is the dtype of the weights. If it is fp32, only a pass shows whether autocast is on."""
        if engine is None:
            raise _inexact("the engine runs transformers' modules; start it with its native family")
        dtype = self.arithmetic.dtype or (stored if stored.itemsize == 2 else engine.dtype)
        for name, ours, theirs in zip(engine._fields, self.arithmetic._replace(dtype=dtype), engine, strict=True):
            if ours != theirs:
                raise _inexact(f"it has {name}={ours} and the engine {name}={theirs}; call align(model, like=engine)")
        for module in root.modules():
            if TUNER_LAYER in class_names(module) and module.merged:
                raise _inexact("PEFT has merged its adapter, and unmerging rounds again; leave merge_adapter out")
            cast = getattr(vars(module).get("mixed_precision"), "param_dtype", None)  # FSDP1's
            if cast not in (None, stored, dtype):
                raise _inexact(f"FSDP first rounds its weights to {cast}; set param_dtype={dtype}")
        self._engine_dtype = dtype

    def waive(self) -> None:
        self._engine_dtype = None


def _inexact(cause: str) -> BadWeightError:
    return BadWeightError(f"the logprobs of this aligned model would not be the engine's: {cause}, {_OR_ALLOW}")


def alignment_of(root: nn.Module, path: str = "") -> Alignment | None:
    """That of the model at `path` in `root`, if it is aligned."""
    for name, module in root.named_modules():
        alignment = getattr(vars(module).get("forward"), "alignment", None)
        if isinstance(alignment, Alignment) and unwrapped(f"{name}.").startswith(unwrapped(path)):
            return alignment
    return None
