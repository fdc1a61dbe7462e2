"""What the rest of the engine knows of a model."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from ...distributed.tensor_parallel import TPGroup
from ...kernels.attention_plan import AttentionMetadata
from ...kernels.kv_layout import PAGE, LayerCache
from ...weights.store import Layout


class Dimensions(NamedTuple):
    """Heads and activations are those of one rank."""

    vocab_size: int
    context_limit: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    activations: int
    """The most elements per token that a forward pass holds at once."""
    routed_layers: int = 0
    experts_per_token: int = 0


class Cache(NamedTuple):
    layers: list[LayerCache]
    routes: torch.Tensor
    """`[routed_layers, pages * PAGE, experts_per_token]`, int16: the experts that each cached token went to."""

    @classmethod
    def within(cls, memory: torch.Tensor, model: Dimensions, pages: int, dtype: torch.dtype) -> "Cache":
        shape = (model.layers, 2, pages, model.kv_heads, PAGE, model.head_dim)
        kv, routes = memory.tensor_split([math.prod(shape) * dtype.itemsize])
        layers = [LayerCache(*layer) for layer in kv.view(dtype).view(shape)]
        return cls(layers, routes.view(torch.int16).view(model.routed_layers, pages * PAGE, model.experts_per_token))


class Model(ABC):
    """It is made from a config, and holds no memory until `attach`."""

    dimensions: Dimensions
    layout: Layout
    tp_group: TPGroup
    fingerprint = ""
    """If it can have several ranks: all that decides its maths, which they must agree on."""
    capturable = True
    """Whether a CUDA graph can hold a decode step. `attach` may decide it."""

    @abstractmethod
    def attach(self, weights: dict[str, torch.Tensor], max_length: int) -> None:
        """Take the tensors of `layout.stored`. Their values may come later, and change in place."""

    @abstractmethod
    def forward(
        self, tokens: torch.Tensor, cache: Cache, batch: AttentionMetadata, cache_only: bool = False
    ) -> torch.Tensor:
        """Cache the tokens, and return their final hidden states, which nobody reads if `cache_only`."""

    @abstractmethod
    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Fill `out`, and return it."""

    def compile_matmuls(self, most_tokens: int, most_logits: int) -> None:  # noqa: B027
        """Compile the kernels that are picked by the number of rows."""
