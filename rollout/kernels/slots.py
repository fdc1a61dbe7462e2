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
FAILED = -1
"""Stands for the token of a row that had no valid distribution to draw from."""


class SlotState(NamedTuple):
    """One entry per slot. Lengths count the prompt."""

    tokens: torch.Tensor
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
    mask: torch.Tensor
    """If `masked`, token `i` can be drawn only if bit `i % MASK_BITS` of entry `i // MASK_BITS` is set."""
    stop_count: torch.Tensor
    stop_ids: torch.Tensor


def new_slot_state(slots: int, max_length: int, vocab: int, device: torch.device) -> SlotState:
    widths = {"tokens": max_length, "bias_ids": MAX_BIASED_IDS, "bias_values": MAX_BIASED_IDS, "stop_ids": MAX_STOP_IDS}
    widths |= {"bad_words": MAX_BAD_WORDS * BAD_WORD_TOKENS, "mask": cdiv(vocab, MASK_BITS)}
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
    state: SlotState, slots: torch.Tensor, draws: SamplerOutput, record: SamplerOutput, counts: torch.Tensor
) -> None:
    """Append each live row's draw to its sequence and, at `counts`, to `record`. End the sequences that stop."""
    if not backend.use_triton(slots):
        return advance_reference(state, slots, draws, record, counts)
    strides = (state.tokens.stride(0), record.tokens.stride(0))
    backend.launch(_advance, (len(slots),), state, slots, draws, record, counts, *strides, STOP_IDS=MAX_STOP_IDS)


def advance_reference(
    state: SlotState, slots: torch.Tensor, draws: SamplerOutput, record: SamplerOutput, counts: torch.Tensor
) -> None:
    rows = (state.position[slots] >= 0).nonzero()[:, 0]
    live, tokens = slots[rows], draws.tokens[rows]
    for recorded, drawn in zip(record, draws, strict=True):
        recorded[rows, counts[rows]] = drawn[rows]
    counts[rows] += 1
    position = state.position[live] + 1
    state.tokens[live, position] = tokens
    listed = torch.arange(MAX_STOP_IDS, device=slots.device) < state.stop_count[live, None]
    stopped = ((state.stop_ids[live] == tokens[:, None]) & listed).any(dim=1)
    ended = stopped | (tokens == FAILED) | (position + 1 >= state.max_length[live])
    state.position[live] = torch.where(ended, -1, position)


@jit
def _advance(
    state, slots, draws, record, counts, tokens_width, record_width, STOP_IDS: tl.constexpr, PDL: tl.constexpr
):
    pdl_wait(PDL)
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    position = tl.load(state.position + slot) + 1
    count = tl.load(counts + row)
    tl.debug_barrier()  # every warp has read these two before any overwrites them
    if position == 0:
        return
    token = tl.load(draws.tokens + row)
    at = row * record_width + count
    tl.store(record.tokens + at, token)
    tl.store(record.logprobs + at, tl.load(draws.logprobs + row))
    tl.store(record.sampler_logprobs + at, tl.load(draws.sampler_logprobs + row))
    tl.store(counts + row, count + 1)
    tl.store(state.tokens + slot * tokens_width + position, token)

    index = tl.arange(0, STOP_IDS)
    stop_ids = tl.load(state.stop_ids + slot * STOP_IDS + index, index < tl.load(state.stop_count + slot), other=-2)
    stopped = tl.max((stop_ids == token).to(tl.int32)) > 0
    ended = stopped | (token < 0) | (position + 1 >= tl.load(state.max_length + slot))
    tl.store(state.position + slot, tl.where(ended, -1, position))
