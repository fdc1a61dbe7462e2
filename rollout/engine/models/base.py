"""What the rest of the engine knows of a model."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from ...distributed.tensor_parallel import TPGroup
from ...kernels.attention_plan import AttentionMetadata
from ...kernels.kv_layout import KVSpec
from ...kernels.state_layout import StateSpec
from ...weights.store import Layout


class Dimensions(NamedTuple):
    """Heads and activations are those of one rank."""

    vocab_size: int
    context_limit: int
    layers: tuple[KVSpec | StateSpec, ...]
    """Those that keep something in the cache. Each declares its kind: full attention, a window, or a state."""
    activations: int
    """The most elements per token that a forward pass holds at once."""
    routed_layers: int = 0
    experts_per_token: int = 0


class Cache(NamedTuple):
    layers: list[Any]
    """A `LayerCache` or a `StateCache` for each of `Dimensions.layers`."""
    routes: torch.Tensor
    """`[routed_layers, pages * PAGE, experts_per_token]`, int16: the experts that each cached token went to."""


class Batch(NamedTuple):
    """Where the rows of a forward pass stand."""

    rows: AttentionMetadata
    """With the page table by which routes are kept."""
    layers: list[Any]
    """For each of `Cache.layers`: an `AttentionMetadata`, or pairs of `StateMetadata` and `Wave` to run in turn."""

    @property
    def positions(self) -> torch.Tensor:
        return self.rows.positions


class Model(ABC):
    """It is made from a config, and holds no memory until `attach`."""

    dimensions: Dimensions
    layout: Layout
    tp_group: TPGroup
    fingerprint = ""
    """If it can have several ranks: all that decides its maths, which they must agree on."""
    capturable = True
    """Whether a CUDA graph can hold a decode step. `attach` may decide it."""
    read_as: tuple[tuple[int, int], ...] = ()
    """Pairs of a token and the one that `forward` must get in its place."""

    @abstractmethod
    def attach(self, weights: dict[str, Any], max_length: int) -> None:
        """Take the tensors of `layout.stored`. Their values may come later, and change in place."""

    @abstractmethod
    def forward(self, tokens: torch.Tensor, cache: Cache, batch: Batch, cache_only: bool = False) -> torch.Tensor:
        """Cache the tokens, and return their final hidden states: if `cache_only`, at least those that decode."""

    @abstractmethod
    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Fill `out`, and return it."""

    def compile_matmuls(self, most_tokens: int, most_logits: int) -> None:  # noqa: B027
        """Compile the kernels that are picked by the number of rows."""
