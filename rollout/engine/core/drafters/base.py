"""What the model runner knows of a drafter."""

from typing import Any, NamedTuple

import torch

from ....device.arena import Arena
from ....device.stream import Stream
from ....kernels.logits_processing import ProcessedLogits
from ..cache_layout import CacheLayout
from ..input_batch import InputBatch
from ..scheduler import PrefillChunk, RunningSequence, SchedulerConfig
from ..shapes import Shape


class Workspace(NamedTuple):
    """What the runner shares with a drafter. The scratch is the drafter's until the target's forward pass begins."""

    inputs: InputBatch
    layout: CacheLayout
    limits: SchedulerConfig
    stream: Stream
    layers: list[Any]
    """The last of the cache's, which are the drafter's."""
    partials: torch.Tensor
    logits: torch.Tensor
    scores: ProcessedLogits


class Drafter:
    """This one drafts nothing. `propose`, `follow` and `settle` run inside graphs, and cannot ask the host."""

    reads_hidden_states = False
    """Whether `follow` needs them for the rows that prefill."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.state = workspace, workspace.inputs.state
        self.arenas: list[Arena] = []
        """Memory of its own that a sleep may drop."""

    def admit(self, seqs: list[RunningSequence], slots: torch.Tensor) -> list[int]:
        """For sequences that have just got their `slots`. Says from where on it needs their tokens on the device."""
        return [len(seq.sequence.tokens) - 1 for seq in seqs]

    def plan_decode(self, seqs: list[RunningSequence], shape: Shape) -> bool:
        """Says whether its attention has wide items."""
        return False

    def plan_prefill(self, chunks: list[PrefillChunk], first: int, shape: Shape) -> None:
        """With no chunks, for rows that take no part."""

    def propose(self, shape: Shape, slots: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The tokens at `positions`, `[sequences, width]`, after the first. Where that is -1, any will do.

        A draft of -1 stands for none.
        """
        raise NotImplementedError

    def follow(self, shape: Shape, slots: torch.Tensor, hidden: torch.Tensor, positions: torch.Tensor | None) -> None:
        """After each of the target's forward passes. `positions` are those of its rows, if it has verified drafts."""

    def settle(self, shape: Shape, slots: torch.Tensor, draws: torch.Tensor) -> None:
        """After the sequences have advanced. `draws` has each row's token, which may be anything if not kept."""

    def compile_matmuls(self, most_tokens: int) -> None:
        """As a model has it."""
