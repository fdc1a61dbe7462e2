"""Drafters with weights. Their layers lie in the target's pages, and so are shared, cached and parked with them."""

import torch

from ....kernels.kv_layout import PAGE
from ....kernels.sampling import sample
from ....kernels.slots import FIXED_MASK
from ...models.base import Batch, Cache
from ...models.decoder import Decoder
from ...models.mtp import MtpHead
from ..batch_planner import BatchPlanner
from ..scheduler import PrefillChunk, RunningSequence
from ..shapes import Shape
from .base import Drafter, Workspace

_NO_SUCH_TOKEN = -1e4


class NeuralDrafter(Drafter):
    """It draws with the target's settings and noise, so it agrees with the target nearly as often as it can."""

    _shift = 0
    """How far ahead of a row's position its token lies."""

    def __init__(self, model: Decoder, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._model, sizes, own = model, model.dimensions, slice(-len(workspace.layers), None)
        self._planner = BatchPlanner(own, workspace.layout, workspace.limits, workspace.inputs, workspace.stream)
        # Nobody asks for its experts, so all of them go to one page.
        table = workspace.inputs.page_tables[0]
        self._route_table = torch.zeros_like(table[:1]).expand_as(table)
        routes = table.new_empty(sizes.routed_layers, PAGE, sizes.experts_per_token, dtype=torch.int16)
        self._cache = Cache(workspace.layers, routes)

    def plan_decode(self, seqs: list[RunningSequence], shape: Shape) -> bool:
        return self._planner.plan_decode(seqs, shape._replace(width=1))[1].wide

    def plan_prefill(self, chunks: list[PrefillChunk], first: int, shape: Shape) -> None:
        if chunks:
            self._planner.plan_prefill(chunks, first, shape, self._shift)
        else:
            self._planner.plan_idle_prefill(shape)

    def compile_matmuls(self, most_tokens: int) -> None:
        self._model.compile_matmuls(most_tokens, self.workspace.limits.slots)

    def _batch(
        self, shape: Shape, positions: torch.Tensor | None = None, tokens: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, Batch]:
        tokens, batch = self._planner.batch(shape, self.workspace.partials, positions, tokens)
        tokens = tokens.clamp(0, self._model.dimensions.vocab_size - 1)  # two models may pad one vocabulary differently
        return tokens, batch._replace(rows=batch.rows._replace(page_table=self._route_table))

    def _draw(self, hidden: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The tokens at `positions`, which later passes then read. A grammar's masks are not there yet."""
        logits, vocab = self.workspace.logits[: len(hidden)], self._model.dimensions.vocab_size
        if vocab == logits.shape[1]:
            self._model.logits(hidden, logits)
        else:  # the scores have room for twice the rows, at four bytes each
            spare = self.workspace.scores.table.view(hidden.dtype).view(-1)[: len(hidden) * vocab]
            logits[:, :vocab] = self._model.logits(hidden, spare.view(-1, vocab))[:, : logits.shape[1]]
            logits[:, vocab:] = _NO_SUCH_TOKEN
        state = self.state._replace(masked=self.state.masked & FIXED_MASK)
        drafts = sample(logits, state, slots, self.workspace.scores, _previous(positions)).tokens
        self.state.tokens[slots, positions] = drafts.masked_fill_(positions < 0, -1).clamp(min=0)
        return drafts


class DraftModel(NeuralDrafter):
    """A pass for each of the target's rows. The last one draws nothing, and only keeps the cache whole."""

    def propose(self, shape: Shape, slots: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        drafts, columns = [], [column.clone(memory_format=torch.contiguous_format) for column in positions.T]
        for nth, column in enumerate(columns):
            tokens, batch = self._batch(_one_row_each(shape), column)
            hidden = self._model.forward(tokens, self._cache, batch)
            if nth + 1 < shape.width:
                drafts.append(self._draw(hidden, slots, columns[nth + 1]))
        return torch.stack(drafts, dim=1)

    def follow(self, shape: Shape, slots: torch.Tensor, hidden: torch.Tensor, positions: torch.Tensor | None) -> None:
        if shape.width == 1:
            tokens, batch = self._batch(shape)
            self._model.forward(tokens, self._cache, batch, cache_only=True)


class MtpDrafter(NeuralDrafter):
    """The head's row at a position reads the hidden state there and the token after it, and predicts the next one."""

    reads_hidden_states, _shift = True, 1

    def __init__(self, head: MtpHead, workspace: Workspace) -> None:
        super().__init__(head, workspace)
        limits, size, slots = workspace.limits, head.spec.hidden_size, len(self.state.position)
        self._head, rows = head, limits.decode_rows
        self._hidden, self._positions = (
            workspace.logits.new_zeros(rows, size),
            self.state.position.new_full((rows,), -1),
        )
        """Of the target's rows, until their draws are known."""
        self._last_hidden, self._last_drawn = (
            self._hidden.new_zeros(slots, size),
            torch.full_like(self.state.position, -1),
        )
        """For each slot, the hidden state that a token was last drawn from, and that token's position."""

    def admit(self, seqs: list[RunningSequence], slots: torch.Tensor) -> list[int]:
        self._last_drawn.index_fill_(0, slots, -1)
        return super().admit(seqs, slots)

    def propose(self, shape: Shape, slots: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        drafts, hidden = [], self._last_hidden[slots]
        for column in positions.where(self._last_drawn[slots, None] == positions[:, :1], -1).T[1:]:
            last = _previous(column)
            tokens, batch = self._batch(_one_row_each(shape), _previous(last), self.state.tokens[slots, last])
            hidden = self._head.predict(tokens, hidden, self._cache, batch)
            drafts.append(self._draw(hidden, slots, column))
        return torch.stack(drafts, dim=1)

    def follow(self, shape: Shape, slots: torch.Tensor, hidden: torch.Tensor, positions: torch.Tensor | None) -> None:
        rows = shape.sampled.rows
        self._hidden[:rows] = hidden[:rows]
        if positions is None:
            torch.index_select(self.state.position, 0, slots, out=self._positions[:rows])
        else:
            self._positions[:rows] = positions
        if shape.chunks:
            tokens, batch = self._batch(shape, torch.full_like(slots, -1))
            self._head.remember(tokens, hidden, self._cache, batch)

    def settle(self, shape: Shape, slots: torch.Tensor, draws: torch.Tensor) -> None:
        hidden, positions = self._hidden[: shape.rows], self._positions[: shape.rows]
        tokens, batch = self._batch(shape, positions, draws)
        self._head.remember(tokens, hidden, self._cache, batch)
        slots = slots.long()  # once, since every step comes here and each index would take a launch for it
        self._last_drawn[slots] = reached = self.state.position[slots]
        if shape.width > 1:
            last = (reached - 1 - positions[:: shape.width]).clamp(0, shape.width - 1)
            hidden = hidden[torch.arange(0, shape.rows, shape.width, device=slots.device) + last]
        self._last_hidden[slots] = hidden


def _one_row_each(shape: Shape) -> Shape:
    return shape._replace(rows=shape.decoding, width=1)


def _previous(positions: torch.Tensor) -> torch.Tensor:
    return (positions - 1).clamp_(min=-1)
