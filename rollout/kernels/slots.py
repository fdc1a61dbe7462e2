"""The state of the running sequences as it lives on the device, and the step that advances it."""

from typing import NamedTuple

import torch

from . import backend
from .backend import cdiv, jit, pdl_wait, tl

MAX_STOP_IDS = 512
MAX_BIASED_IDS = 4096
"""Enough to ban the padding of a head."""
MAX_BAD_WORDS = 512
BAD_WORD_TOKENS = 16
MASK_BITS = 32
MAX_DRAFTS = 3
"""The most tokens that a step verifies after a sequence's last. With four query heads to a key, they fill a tile."""
FIXED_MASK, MASK_PER_ROW = 1, 2
FAILED = -1
"""Stands for the token of a row that had no valid distribution to draw from."""


class SlotState(NamedTuple):
    """One entry per slot. Lengths count the prompt."""

    tokens: torch.Tensor
    """Drafts follow the last token. The last column is spare: rows at position -1 use it."""
    position: torch.Tensor
    """That of the last token, whose successor is drawn next; -1 once the sequence has ended."""
    prompt_length: torch.Tensor
    min_length: torch.Tensor
    max_length: torch.Tensor
    key: torch.Tensor
    temperature: torch.Tensor
    """0 for greedy."""
    processed: torch.Tensor
    """Whether any of the settings from here to `mask` is not neutral."""
    top_k: torch.Tensor
    top_p: torch.Tensor
    min_p: torch.Tensor
    repetition_penalty: torch.Tensor
    presence_penalty: torch.Tensor
    frequency_penalty: torch.Tensor
    bias_count: torch.Tensor
    bias_ids: torch.Tensor
    bias_values: torch.Tensor
    bad_word_count: torch.Tensor
    bad_words: torch.Tensor
    """`BAD_WORD_TOKENS` entries for each word: -1 as padding, and then its tokens."""
    masked: torch.Tensor
    """0, `FIXED_MASK`, or `MASK_PER_ROW` if each draft has a mask of its own, which follows the one before."""
    mask: torch.Tensor
    """Token `i` can be drawn only if bit `i % MASK_BITS` of entry `i // MASK_BITS` is set."""
    stop_count: torch.Tensor
    stop_ids: torch.Tensor


def new_slot_state(slots: int, max_length: int, vocab: int, device: torch.device, masks: int = 1) -> SlotState:
    widths = {"tokens": max_length, "bias_ids": MAX_BIASED_IDS, "bias_values": MAX_BIASED_IDS, "stop_ids": MAX_STOP_IDS}
    widths |= {"bad_words": MAX_BAD_WORDS * BAD_WORD_TOKENS, "mask": masks * cdiv(vocab, MASK_BITS)}
    floats = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    dtypes = {"key": torch.int64, **dict.fromkeys((*floats, "bias_values"), torch.float32)}

    def field(name: str) -> torch.Tensor:
        shape = (slots, widths[name]) if name in widths else (slots,)
        return torch.zeros(shape, dtype=dtypes.get(name, torch.int32), device=device)

    state = SlotState(*map(field, SlotState._fields))
    state.position.fill_(-1)
    return state


class SamplerOutput(NamedTuple):
    """Tokens with their logprobs: `[rows]` for one step, `[rows, steps]` as a record of several."""

    tokens: torch.Tensor
    logprobs: torch.Tensor
    sampler_logprobs: torch.Tensor


def new_sampler_output(*shape: int, device: torch.device) -> SamplerOutput:
    dtypes = (torch.int32, torch.float32, torch.float32)
    return SamplerOutput(*(torch.empty(shape, dtype=dtype, device=device) for dtype in dtypes))


def advance(
    state: SlotState,
    slots: torch.Tensor,
    draws: SamplerOutput,
    record: SamplerOutput,
    counts: torch.Tensor,
    drafts: torch.Tensor | None = None,
) -> None:
    """Append each live sequence's draw to it and, at `counts`, to `record`. End the sequences that stop.

    With `drafts`, `[sequences, any]`, each has a further draw for each of its drafts. That one counts if all drafts up
    to it equal the draws before them, and if it has not failed.
    """
    if not backend.use_triton(slots):
        return advance_reference(state, slots, draws, record, counts, drafts)
    strides, width = (state.tokens.stride(0), record.tokens.stride(0)), len(draws.tokens) // len(slots)
    operands = (state, slots, draws, record, counts, drafts)
    backend.launch(_advance, (len(slots),), *operands, *strides, WIDTH=width, STOP_IDS=MAX_STOP_IDS)


def advance_reference(
    state: SlotState,
    slots: torch.Tensor,
    draws: SamplerOutput,
    record: SamplerOutput,
    counts: torch.Tensor,
    drafts: torch.Tensor | None = None,
) -> None:
    draws = SamplerOutput(*(each.view(len(slots), -1) for each in draws))
    rows = (state.position[slots] >= 0).nonzero()[:, 0]
    for nth in range(draws.tokens.shape[1]):
        live, tokens = slots[rows], draws.tokens[rows, nth]
        for recorded, drawn in zip(record, draws, strict=True):
            recorded[rows, counts[rows]] = drawn[rows, nth]
        counts[rows] += 1
        position = state.position[live] + 1
        state.tokens[live, position] = tokens
        listed = torch.arange(MAX_STOP_IDS, device=slots.device) < state.stop_count[live, None]
        stopped = ((state.stop_ids[live] == tokens[:, None]) & listed).any(dim=1)
        ended = stopped | (tokens == FAILED) | (position + 1 >= state.max_length[live])
        state.position[live] = torch.where(ended, -1, position)
        if drafts is not None and nth < drafts.shape[1]:
            rows = rows[~ended & (tokens == drafts[rows, nth]) & (draws.tokens[rows, nth + 1] != FAILED)]


@jit
def position_of(state, slot, positions, row):
    return tl.load(state.position + slot) if positions is None else tl.load(positions + row)


@jit
def _advance(
    state, slots, draws, record, counts, drafts, tokens_width, record_width,
    WIDTH: tl.constexpr, STOP_IDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    position = tl.load(state.position + slot)
    count = tl.load(counts + row)
    tl.debug_barrier()  # every warp has read these two before any overwrites them
    if position < 0:
        return
    index, max_length = tl.arange(0, STOP_IDS), tl.load(state.max_length + slot)
    stop_ids = tl.load(state.stop_ids + slot * STOP_IDS + index, index < tl.load(state.stop_count + slot), other=-2)
    going = position >= 0
    for nth in tl.static_range(WIDTH):
        if going:
            drawn, at = row * WIDTH + nth, row * record_width + count
            token, position, count = tl.load(draws.tokens + drawn), position + 1, count + 1
            tl.store(record.tokens + at, token)
            tl.store(record.logprobs + at, tl.load(draws.logprobs + drawn))
            tl.store(record.sampler_logprobs + at, tl.load(draws.sampler_logprobs + drawn))
            tl.store(state.tokens + slot * tokens_width + position, token)
            stopped = tl.max((stop_ids == token).to(tl.int32)) > 0
            position = tl.where(stopped | (token < 0) | (position + 1 >= max_length), -1, position)
            if nth + 1 < WIDTH:
                foreseen = token == tl.load(drafts + row * (WIDTH - 1) + nth)
                going = (position >= 0) & foreseen & (tl.load(draws.tokens + drawn + 1) >= 0)
    tl.store(counts + row, count)
    tl.store(state.position + slot, position)
