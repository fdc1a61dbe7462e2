"""Drafts from what a sample and its group have written so far, and from their prompt."""

import hashlib
import itertools

import numpy as np
import torch

from ....device.arena import Arena
from ....kernels.backend import power_of_two
from ....kernels.kv_layout import PAGE
from ....kernels.ngrams import LONGEST, MOST_ENTRIES, index_tokens, look_up, new_index
from ..scheduler import RunningSequence
from ..shapes import Shape
from .base import Drafter, Workspace

_ENTRIES_PER_TOKEN = 16
_CPU_STEPS_APART = 16


class NgramDrafter(Drafter):
    """A group is all samples with one prompt, of whichever request. Its n-grams outlast them."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        entries = min(power_of_two(workspace.limits.pages * PAGE * _ENTRIES_PER_TOKEN), MOST_ENTRIES)
        self.arenas = [Arena(entries * torch.int64.itemsize, workspace.stream.device)]
        self._index = new_index(self.arenas[0].bytes.view(torch.int64), len(self.state.position))
        self._steps = itertools.count()

    def admit(self, seqs: list[RunningSequence], slots: torch.Tensor) -> list[int]:
        """Of a group's samples that come together, only the first brings the prompt."""
        groups, indexed, brought = [], [], set()
        for sequence in (seq.sequence for seq in seqs):
            prompt, scoring = sequence.request.prompt, sequence.request.scoring
            groups.append(group := int.from_bytes(hashlib.blake2b(prompt, digest_size=8).digest(), signed=True))
            indexed.append(len(prompt) if scoring or group in brought else 0)
            if not scoring:
                brought.add(group)
        self._index.groups.index_copy_(0, slots, self.workspace.stream.upload(groups, np.int64))
        self._index.indexed.index_copy_(0, slots, self.workspace.stream.upload(indexed))
        return [max(count - LONGEST, 0) for count in indexed]

    def propose(self, shape: Shape, slots: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        operands = (self._index, self.state.tokens, slots, self.state.position)
        index_tokens(*operands)
        return look_up(*operands, shape.width - 1, self.workspace.layout.model.vocab_size)

    def follow(self, shape: Shape, slots: torch.Tensor, hidden: torch.Tensor, positions: torch.Tensor | None) -> None:
        """A sample that ends now may serve its group later. On the CPU, a few tokens cost as much as many."""
        if shape.decoding and shape.width == 1 and (slots.is_cuda or not next(self._steps) % _CPU_STEPS_APART):
            index_tokens(self._index, self.state.tokens, slots, self.state.position)
