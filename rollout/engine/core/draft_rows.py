"""The rows of a step that verifies drafts: each sequence's last token, and then those that a drafter expects."""

from collections.abc import Callable

import numpy as np
import torch

from ...distributed.tensor_parallel import TPGroup
from ...kernels.kv_layout import PAGE
from ...kernels.slots import SlotState
from .draft_policy import Verdicts
from .drafters.base import Drafter
from .scheduler import SchedulerConfig
from .shapes import Shape

Download = Callable[[], list[np.ndarray]]


class DraftRows:
    """They lie at fixed addresses, where the graphs of the forward pass and of sampling read them."""

    def __init__(self, state: SlotState, limits: SchedulerConfig, tp_group: TPGroup) -> None:
        self._state, self._tp_group, self._has_states = state, tp_group, bool(limits.needs.state_pages)
        self._positions, self._drafts = (state.position.new_full((limits.draft_rows,), -1) for _ in range(2))

    def positions(self, shape: Shape) -> torch.Tensor | None:
        """Of each row, and -1 where there is no draft."""
        return self._positions[: shape.rows] if shape.width > 1 else None

    def drafts(self, shape: Shape) -> torch.Tensor | None:
        """`[sequences, width - 1]`, with -1 for none."""
        return self._drafts[: shape.rows - shape.decoding].view(shape.decoding, -1) if shape.width > 1 else None

    def fill(self, shape: Shape, slots: torch.Tensor, drafter: Drafter) -> None:
        state, drafts = self._state, self.drafts(shape)
        assert drafts is not None
        first, last = state.position[slots, None], state.max_length[slots, None] - 2
        if self._has_states:  # the token that ends a block changes a recurrent state for good
            last = last.minimum(first.maximum((first | PAGE - 1) - 1))
        positions = first + torch.arange(shape.width, dtype=first.dtype, device=first.device)
        positions.masked_fill_((first < 0) | (positions > last), -1)
        drafts.copy_(drafter.propose(shape, slots, positions))
        self._tp_group.broadcast(drafts)
        lacking = ((drafts < 0) | (positions[:, 1:] < 0)).cumsum(dim=1) > 0
        state.tokens[slots[:, None], positions[:, 1:].masked_fill_(lacking, -1)] = drafts.masked_fill_(lacking, -1)
        self._positions[: shape.rows] = positions.flatten()


def judge(steps: list[Download]) -> tuple[np.ndarray, Verdicts]:
    """From each step's drafts, and the sequences' counts of tokens after it. Also gives each step's new tokens."""
    drafts, counts = (np.stack(each) for each in zip(*(wait() for wait in steps), strict=True))
    taken = np.diff(counts, axis=0, prepend=0)
    return taken, Verdicts(int((drafts >= 0).sum()), [int((taken > nth).sum()) for nth in range(drafts.shape[2] + 1)])
