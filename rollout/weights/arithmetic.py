"""What decides a native model's bits besides its weights, and whether an aligned trainer and an engine agree on it."""

from typing import NamedTuple

import torch
from torch import nn

from ..common.failures import BadWeightError
from ..errors import ConfigError
from .names import unwrapped

_REMEDY = "call align(model, like=engine), or pass allow_inexact=True to update_weights"


class Arithmetic(NamedTuple):
    dtype: torch.dtype | None = None
    """An aligned model may have none, and then computes in that of autocast or else of its weights."""
    tensor_parallel_size: int = 1


class Alignment:
    """Stays with an aligned model. One that has no dtype of its own shows it only by running."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic, self._dtype = arithmetic, arithmetic.dtype
        self._promised: torch.dtype | None = None

    def record_pass(self, dtype: torch.dtype) -> None:
        """A pass with gradients counts for more than one without, which may be a mere evaluation."""
        if self._promised not in (None, dtype):
            raise ConfigError(
                f"this aligned model computes in {dtype}, but has updated an engine that computes in "
                f"{self._promised}; {_REMEDY}"
            )
        self._promised = None
        if self._dtype is None or torch.is_grad_enabled():
            self._dtype = dtype

    def require(self, engine: Arithmetic | None, stored: torch.dtype) -> None:
        """`stored` is the dtype of the weights. If it is fp32, only the first pass shows whether autocast is on."""
        if engine is None:
            raise BadWeightError(
                "the model is aligned, but the engine runs transformers' modules, whose logprobs differ; "
                "start the engine with its native family, or pass allow_inexact=True to update_weights"
            )
        dtype = self._dtype or (stored if stored.itemsize == 2 else engine.dtype)
        for name, ours, theirs in zip(engine._fields, self.arithmetic._replace(dtype=dtype), engine, strict=True):
            if ours != theirs:
                raise BadWeightError(
                    f"the model is aligned for {name}={ours}, but the engine has {name}={theirs}, "
                    f"so their logprobs would differ; {_REMEDY}"
                )
        self._promised = None if self._dtype else dtype

    def waive(self) -> None:
        self._promised = None


def alignment_of(root: nn.Module, path: str = "") -> Alignment | None:
    """That of the model at `path` in `root`, if it is aligned."""
    for name, module in root.named_modules():
        alignment = getattr(vars(module).get("forward"), "alignment", None)
        if isinstance(alignment, Alignment) and unwrapped(f"{name}.").startswith(unwrapped(path)):
            return alignment
    return None
