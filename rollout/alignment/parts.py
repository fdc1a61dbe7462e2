"""Which modules of a transformers model get which forward pass, as follows from its family's description."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from ..engine.models.sharding import input_splits, quantised_weights
from ..engine.models.spec import ModelSpec
from ..errors import ConfigError
from ..kernels.kv_layout import KVSpec
from ..weights.arithmetic import Arithmetic
from . import forwards, leaves
from .matmul import Form
from .wrappers import inside, is_aligned

_FLA_NORM = "FusedRMSNormGated"

Replacements = Iterator[tuple[nn.Module, Callable[..., Any]]]


class Parts:
    """Paths are the names of the engine's weights. Each module must still compute what the engine was built from."""

    def __init__(self, spec: ModelSpec, arithmetic: Arithmetic, body: nn.Module) -> None:
        self._spec, self._family, self._dtype, self._body = spec, spec.family, arithmetic.dtype, body
        size = arithmetic.tensor_parallel_size
        self._splits = input_splits(spec, size) if size > 1 else {}
        self._quantised = quantised_weights(spec) if arithmetic.quantization else set()
        self._home = _code_of(type(body)).__module__

    def replacements(self, head: nn.Module) -> Replacements:
        self._check("model", self._body)
        for module in inside(head):
            self._check("lm_head", module, nn.Linear)
            yield module, partial(leaves.linear, module, self._dtype, Form())
        yield from self._replace("model.embed_tokens", leaves.embedding, self._dtype, kind=nn.Embedding)
        yield from self._replace("model.norm", leaves.norm, self._dtype, self._spec, False)
        for index, mixer in enumerate(self._spec.mixers):
            path = f"model.layers.{index}"
            self._find(path)  # only checked, since it keeps its forward pass
            yield from self._norms(path, *self._family.norms)
            if isinstance(mixer, KVSpec):
                yield from self._attention(f"{path}.self_attn", index)
            else:
                yield from self._delta_net(f"{path}.linear_attn", index)
            yield from (self._mixture if index in self._spec.routed else self._mlp)(f"{path}.mlp")

    def _attention(self, path: str, index: int) -> Replacements:
        yield from self._replace(path, forwards.attention, self._spec, index)
        yield from self._linears(path, "q_proj", "k_proj", "v_proj", "o_proj")
        for name in ("q_norm", "k_norm") if self._family.head_norm else ():
            yield from self._replace(f"{path}.{name}", leaves.lender)

    def _delta_net(self, path: str, index: int) -> Replacements:
        yield from self._replace(path, forwards.delta_net, self._spec, index)
        yield from self._linears(path, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
        yield from self._replace(f"{path}.conv1d", leaves.lender, kind=nn.Conv1d)
        yield from self._replace(f"{path}.norm", leaves.lender)

    def _mlp(self, path: str) -> Replacements:
        yield from self._replace(path, forwards.mlp)
        yield from self._linears(path, "gate_proj", "up_proj", "down_proj")

    def _mixture(self, path: str) -> Replacements:
        has_shared, form = bool(self._family.shared_expert_size), self._form(f"{path}.experts.down_proj")
        yield from self._replace(path, forwards.mixture, has_shared)
        yield from self._replace(f"{path}.gate", leaves.linear, self._dtype, Form())
        yield from self._replace(f"{path}.experts", leaves.experts, self._family, form)
        if has_shared:
            yield from self._mlp(f"{path}.shared_expert")
            yield from self._linears(path, "shared_expert_gate")

    def _norms(self, path: str, *names: str) -> Replacements:
        for name in names:
            yield from self._replace(f"{path}.{name}", leaves.norm, self._dtype, self._spec, bool(self._quantised))

    def _linears(self, path: str, *names: str) -> Replacements:
        for name in names:
            form = self._form(f"{path}.{name}.weight")
            yield from self._replace(f"{path}.{name}", leaves.linear, self._dtype, form, kind=nn.Linear)

    def _form(self, weight: str) -> Form:
        return Form(self._splits.get(weight, ()), weight in self._quantised)

    def _replace(self, path: str, forward: Callable[..., Any], *bound: Any, kind: type | None = None) -> Replacements:
        for module in self._find(path, kind):
            yield module, partial(forward, module, *bound)

    def _find(self, path: str, kind: type | None = None) -> list[nn.Module]:
        """There are several modules at a path if PEFT trains a copy of it."""
        found = [self._body]
        for name in path.split(".")[1:]:
            if not all(module._modules.get(name) is not None for module in found):
                raise ConfigError(f"it has no {path}")
            found = [inner for module in found for inner in inside(module._modules[name])]
        for module in found:
            self._check(path, module, kind)
        return found

    def _check(self, path: str, module: nn.Module, kind: type | None = None) -> None:
        """A module that is of no `kind` of torch's must come from the same file as the model."""
        name, code = type(module).__name__, _code_of(type(module))
        if kind and not isinstance(module, kind):
            raise ConfigError(f"its {path} is a {name}, not a {kind.__name__}")
        # With flash-linear-attention installed, transformers 5.9 takes the same gated norm from there.
        is_known = code.__module__ == self._home or (code.__module__.startswith("fla.") and name == _FLA_NORM)
        if not (code is _code_of(kind) if kind else is_known):
            raise ConfigError(f"its {path} is a {name}, which has a forward pass of its own")
        if "forward" in vars(module) and not is_aligned(module):
            raise ConfigError(f"the forward pass of its {name} has been replaced, as by device_map or a kernel library")


def _code_of(kind: Any) -> Any:
    """FSDP2 makes a subclass for each module that it shards, and transformers may wrap the inherited method."""
    return inspect.unwrap(kind.forward)
