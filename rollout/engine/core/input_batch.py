"""Keeps the device's copy of the running sequences, their pages and their settings, in step with the scheduler."""

import itertools
from collections.abc import Callable
from collections.abc import Sequence as Values
from typing import Any

import numpy as np
import torch

from ...device.stream import Stream
from ...kernels.attention_plan import CHUNK, STRIDE
from ...kernels.backend import cdiv
from ...kernels.kv_layout import PAGE
from ...kernels.slots import BAD_WORD_TOKENS, FIXED_MASK, MASK_PER_ROW, MAX_DRAFTS, new_slot_state
from ..params import has_mask, penalises, truncates
from .cache_manager import first_seen
from .constraints import Constraints
from .scheduler import RunningSequence, SchedulerConfig

_NUMPY = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}
_Run = tuple[int, int, Values[Any]]
"""A slot, a first column, and the values to write from there on."""
_Admit = Callable[[list[RunningSequence], torch.Tensor], list[int]]
"""As `Drafter.admit`."""


class InputBatch:
    def __init__(self, limits: SchedulerConfig, constraints: Constraints, stream: Stream) -> None:
        self.empty_slot = limits.slots
        """Never holds a sequence, and so can pad a batch."""
        shape = (limits.slots + 1, cdiv(limits.max_length, CHUNK) * CHUNK // PAGE)
        masks = 1 + MAX_DRAFTS * bool(limits.draft_rows)
        self.state = new_slot_state(shape[0], limits.max_length, constraints.vocab_size, stream.device, masks)
        self._windows, state_pages = limits.needs
        # A row's length is a multiple of 16, so all tables are aligned alike.
        self.page_tables = self.state.tokens.new_zeros(len(self._windows), *shape).unbind()
        self.state_table = self.state.tokens.new_zeros(shape[0], 2, state_pages)
        self._host_table = np.full(shape, -1, dtype=np.int32)
        self._seqs: list[RunningSequence | None] = [None] * limits.slots
        self._known_pages = [[0] * limits.slots for _ in self._windows]
        self._constraints, self._stream = constraints, stream

    def stride_ends(self, slots: np.ndarray) -> np.ndarray:
        return self._host_table[slots, STRIDE // PAGE - 1 :: STRIDE // PAGE]

    def sync(self, seqs: list[RunningSequence], admit: _Admit) -> None:
        """Upload what the device does not know yet about these running sequences."""
        if newcomers := [seq for seq in seqs if self._seqs[seq.slot] is not seq]:
            self._add_sequences(newcomers, admit)
        for table, known_pages in enumerate(self._known_pages):
            runs: list[_Run] = []
            for seq in seqs:
                known, pages = known_pages[seq.slot], seq.allocation.tables[table]
                if len(pages) > known:
                    runs.append((seq.slot, known, pages[known:]))
                    known_pages[seq.slot] = len(pages)
            self._scatter(self.page_tables[table], runs)
            for slot, first, values in () if table else runs:
                self._host_table[slot, first : first + len(values)] = values
        for seq in seqs if self._windows[0] else ():  # a page that has been given up stands for no prefix
            self._host_table[seq.slot, : first_seen(self._windows[0], seq.allocation.trimmed)] = -1

    def sync_grammars(self, seqs: list[RunningSequence], drafts: np.ndarray) -> None:
        """For those with a grammar, upload the masks of their next tokens, and of the tokens after their `drafts`.

        Their tokens must all have been recorded.
        """
        rows = [
            i
            for i, seq in enumerate(seqs)
            if seq.sequence.running is seq and seq.sequence.request.params.structured_outputs
        ]
        if not (seqs := [seqs[row] for row in rows]):
            return
        masks = self._stream.host_buffer(1 + drafts.shape[1], len(seqs), self._constraints.start_parses(seqs))
        self._constraints.fill_masks(seqs, drafts[rows], masks.numpy())
        masks = masks.to(self._stream.device, non_blocking=True)[..., : self._constraints.words]
        self._set_masks(seqs, masks.transpose(0, 1).flatten(1))

    def _set_masks(self, seqs: list[RunningSequence], masks: torch.Tensor) -> None:
        slots = self._stream.upload([seq.slot for seq in seqs], np.int64)
        self.state.mask[:, : masks.shape[1]].index_copy_(0, slots, masks)

    def _add_sequences(self, seqs: list[RunningSequence], admit: _Admit) -> None:
        for seq in seqs:
            self._seqs[seq.slot], self._host_table[seq.slot] = seq, -1
            for known_pages in self._known_pages:
                known_pages[seq.slot] = 0
        slots = self._stream.upload([seq.slot for seq in seqs], np.int64)
        if self.state_table.numel():
            states = [(seq.allocation.states[0], seq.allocation.states[-1]) for seq in seqs]
            self.state_table.index_copy_(0, slots, self._stream.upload(states))
        described = map(_describe, seqs, admit(seqs, slots), itertools.repeat(self._constraints))
        settings, runs = zip(*described, strict=True)
        for name in settings[0]:
            target = getattr(self.state, name)
            target.index_copy_(0, slots, self._stream.upload([row[name] for row in settings], _NUMPY[target.dtype]))
        for name in runs[0]:
            self._scatter(getattr(self.state, name), [row[name] for row in runs if row[name][2]])
        if limited := [(seq, ids) for seq in seqs if (ids := seq.sequence.request.params.allowed_token_ids)]:
            distinct = {id(ids): ids for _, ids in limited}  # even hashing a long list for each sample would be slow
            masks = {key: self._constraints.mask_of(ids) for key, ids in distinct.items()}
            self._set_masks([seq for seq, _ in limited], self._stream.upload([masks[id(ids)] for _, ids in limited]))

    def _scatter(self, table: torch.Tensor, runs: list[_Run]) -> None:
        if not runs:
            return
        slots, starts, values = zip(*runs, strict=True)
        lengths = np.array([len(run) for run in values])
        firsts = np.array(slots) * table.shape[1] + starts - (np.cumsum(lengths) - lengths)
        index = self._stream.upload(np.repeat(firsts, lengths) + np.arange(lengths.sum()), np.int64)
        table.view(-1).index_copy_(0, index, self._stream.upload(np.concatenate(values), _NUMPY[table.dtype]))


def _describe(seq: RunningSequence, first: int, constraints: Constraints) -> tuple[dict[str, Any], dict[str, _Run]]:
    """Its values for the fields of `SlotState`: those with one value per slot, and those with a row."""
    sequence = seq.sequence
    request, tokens = sequence.request, sequence.tokens
    params, bias = request.params, request.params.logit_bias or {}
    bad_words = constraints.bad_words(params.bad_words)
    min_tokens = 0 if params.structured_outputs else params.min_tokens  # a grammar's mask sees to it
    settings = {
        "position": len(tokens) - 1,
        "prompt_length": len(request.prompt),
        "min_length": min(len(request.prompt) + min_tokens, request.max_length),
        "max_length": request.max_length,
        "key": sequence.key,
        "temperature": params.temperature,
        "processed": bool(truncates(params) or penalises(params) or bias or bad_words or has_mask(params)),
        "top_k": params.top_k,
        "top_p": params.top_p,
        "min_p": params.min_p,
        "repetition_penalty": params.repetition_penalty,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "bias_count": len(bias),
        "bad_word_count": len(bad_words) // BAD_WORD_TOKENS,
        "masked": MASK_PER_ROW if params.structured_outputs else FIXED_MASK * has_mask(params),
        "stop_count": len(sequence.stop_ids),
    }
    first = 0 if penalises(params) or bad_words else first  # these look back
    return settings, {
        "tokens": (seq.slot, first, tokens[first:]),
        "bias_ids": (seq.slot, 0, list(bias)),
        "bias_values": (seq.slot, 0, list(bias.values())),
        "bad_words": (seq.slot, 0, bad_words),
        "stop_ids": (seq.slot, 0, list(sequence.stop_ids)),
    }
