"""What runs before each forward pass of an aligned model, since a trainer may change the model after `align`."""

from typing import Any

import torch
from torch import nn

from ..errors import ConfigError
from .adapters import take_over_adapters
from .wrappers import inside, is_aligned, place_of_head


class Watch:
    def __init__(self, causal_lm: Any, body: Any) -> None:
        """The head is looked up among the submodules, where it stays while `token_logprobs` stands in for it."""
        self._body, (self._owner, self._head) = body, place_of_head(causal_lm)
        self._aligned: list[nn.Module] = list(filter(is_aligned, body.modules()))

    @torch.compiler.disable
    def __call__(self, *_: Any) -> None:
        head: Any = self._owner._modules[self._head]
        take_over_adapters([self._body, head])
        if not all(map(is_aligned, inside(head))):
            raise ConfigError("the head of this model has been replaced since align; call align again")
        for module in self._aligned:
            if not is_aligned(module):
                raise ConfigError(
                    f"the forward pass of this model's {type(module).__name__} has been replaced since align, so its "
                    "logprobs would not be the engine's; leave use_kernels, use_liger_kernel and device_map off"
                )
        for module in self._body.embed_tokens.modules():
            if module.training and (alpha := vars(module).get("neftune_noise_alpha")):
                raise ConfigError(
                    f"neftune_noise_alpha={alpha} adds noise that the engine lacks, so the logprobs would differ; "
                    "leave it unset"
                )
