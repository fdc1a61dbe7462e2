"""From logits to the scores that are drawn from: bias, penalties, masks, temperature, min-p, top-k and top-p."""

from typing import NamedTuple

import torch
from torch.nn import functional

from . import backend
from .backend import cdiv, jit, pdl_wait, power_of_two, tl
from .slots import (
    BAD_WORD_TOKENS,
    MASK_BITS,
    MASK_PER_ROW,
    MAX_BAD_WORDS,
    MAX_BIASED_IDS,
    MAX_STOP_IDS,
    SlotState,
    position_of,
)
from .topk_topp import LOWEST, cutoff, cutoff_reference, lane_tops

_BLOCK = 8192


class ProcessedLogits(NamedTuple):
    """fp32 scratch. A token can be drawn if its entry is at least its row's cutoff."""

    table: torch.Tensor
    cutoffs: torch.Tensor


def new_processed_logits(rows: int, vocab: int, device: torch.device) -> ProcessedLogits:
    table = torch.empty(rows, vocab, dtype=torch.float32, device=device)
    return ProcessedLogits(table, table.new_empty(rows))


def process_logits(
    logits: torch.Tensor, state: SlotState, slots: torch.Tensor, out: ProcessedLogits, positions: torch.Tensor | None
) -> None:
    """Write the scores of the rows for which `is_processed` holds."""
    rows, vocab = logits.shape
    block = min(_BLOCK, power_of_two(vocab))
    lanes, depth = max(block // 32, 4), power_of_two(cdiv(vocab, block))
    backend.launch(
        _process_logits,
        (rows,),
        *(logits, state, slots, positions, out, out.table.new_empty(rows, block + lanes * depth)),
        *(vocab, state.tokens.stride(0), state.mask.stride(0)),
        BLOCK=block,
        LANES=lanes,
        DEPTH=depth,
        BIASED_IDS=MAX_BIASED_IDS,
        STOP_IDS=MAX_STOP_IDS,
        BAD_WORDS=MAX_BAD_WORDS,
        WORD_TOKENS=BAD_WORD_TOKENS,
        MASK_BITS=MASK_BITS,
        MASK_PER_ROW=MASK_PER_ROW,
        num_warps=16,
    )


def process_logits_reference(
    logits: torch.Tensor, state: SlotState, slots: torch.Tensor, out: ProcessedLogits, positions: torch.Tensor
) -> None:
    """As `process_logits`, but for every row."""
    temperature = state.temperature[slots, None]
    temperature = torch.where(temperature > 0, temperature, 1.0)
    values = torch.div(logits, temperature, out=out.table[: len(logits)])
    out.cutoffs.fill_(LOWEST)
    processed = (positions >= 0) & ((state.processed[slots] != 0) | (positions + 1 < state.min_length[slots]))
    for row in processed.nonzero()[:, 0].tolist():
        slot = SlotState(*(field[int(slots[row])] for field in state))
        nth = int(positions[row] - slot.position) if slot.masked == MASK_PER_ROW else 0
        slot = slot._replace(position=positions[row], mask=slot.mask[nth * cdiv(logits.shape[1], MASK_BITS) :])
        values[row] = _edit_reference(logits[row], slot) / temperature[row]
        out.cutoffs[row] = cutoff_reference(values[row], float(slot.min_p), int(slot.top_k), float(slot.top_p))


def _edit_reference(logits: torch.Tensor, slot: SlotState) -> torch.Tensor:
    x = logits.to(torch.float32, copy=True)
    x[slot.bias_ids[: slot.bias_count]] += slot.bias_values[: slot.bias_count]
    history = slot.tokens[: slot.position + 1]
    seen = torch.bincount(history, minlength=len(x)) > 0
    counts = torch.bincount(history[slot.prompt_length :], minlength=len(x))
    x = torch.where(seen, torch.where(x > 0, x / slot.repetition_penalty, x * slot.repetition_penalty), x)
    x = x - slot.frequency_penalty * counts - slot.presence_penalty * (counts > 0)
    if len(history) < slot.min_length:
        x[slot.stop_ids[: slot.stop_count]] = -torch.inf
    if slot.bad_word_count:
        words = slot.bad_words.view(-1, BAD_WORD_TOKENS)[: slot.bad_word_count]
        recent = functional.pad(history[slot.prompt_length :], (BAD_WORD_TOKENS, 0), value=-1)[1 - BAD_WORD_TOKENS :]
        begun = ((words[:, :-1] == recent) | (words[:, :-1] < 0)).all(dim=1)
        x[words[begun, -1]] = -torch.inf
    if slot.masked:
        bits = slot.mask[:, None] >> torch.arange(MASK_BITS, dtype=torch.int32, device=x.device) & 1
        x.masked_fill_(bits.view(-1)[: len(x)] == 0, -torch.inf)
    return x


@jit
def is_processed(state, slot, position):
    held_back = position + 1 < tl.load(state.min_length + slot)
    return (tl.load(state.processed + slot) != 0) | held_back


@jit
def _count_tokens(counts, vocab, history, prompt_length, length, BLOCK: tl.constexpr):
    """Set `counts` to how often each token was generated, plus a fraction if the prompt has it."""
    index = tl.arange(0, BLOCK)
    for first in range(0, vocab, BLOCK):
        tl.store(counts + first + index, 0.0, mask=first + index < vocab)
    tl.debug_barrier()
    for first in range(0, prompt_length, BLOCK):
        inside = first + index < prompt_length
        tl.store(counts + tl.load(history + first + index, mask=inside, other=0), 0.5, mask=inside)
    tl.debug_barrier()
    for first in range(prompt_length, length, BLOCK):
        inside = first + index < length
        tl.atomic_add(counts + tl.load(history + first + index, mask=inside, other=0), 1.0, mask=inside)
    tl.debug_barrier()


@jit
def _score(x, counts, repetition, presence, frequency, temperature):
    x = tl.where(counts > 0, tl.where(x > 0, x / repetition, x * repetition), x)
    x = (x - frequency * tl.floor(counts) - tl.where(counts >= 1, presence, 0.0)) / temperature
    return tl.where(tl.abs(x) < 1e38, x, float("-inf"))  # so that bisection ends; sampling reports bad logits


@jit
def _ban_bad_words(scores, words, count, history, prompt_length, length, WORD_TOKENS: tl.constexpr):
    """Ban the last token of each word whose other tokens are the last that were generated."""
    column = tl.arange(0, WORD_TOKENS)[None, :]
    at = length - (WORD_TOKENS - 1) + column
    recent = tl.load(history + at, mask=(at >= prompt_length) & (at < length), other=-1)
    for first in range(0, count, 64):
        word = first + tl.arange(0, 64)
        tokens = tl.load(words + word[:, None] * WORD_TOKENS + column)
        differs = (tokens >= 0) & (tokens != recent) & (column < WORD_TOKENS - 1)
        begun = (tl.max(differs.to(tl.int32), axis=1) == 0) & (word < count)
        tl.store(scores + tl.load(words + word * WORD_TOKENS + WORD_TOKENS - 1), float("-inf"), mask=begun)
    tl.debug_barrier()


@jit
def _apply_mask(scores, vocab, mask, MASK_BITS: tl.constexpr, BLOCK: tl.constexpr):
    for first in range(0, vocab, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        bits = tl.load(mask + ids // MASK_BITS, mask=ids < vocab, other=0) >> (ids % MASK_BITS)
        x = tl.load(scores + ids, mask=ids < vocab)
        tl.store(scores + ids, tl.where((bits & 1) != 0, x, float("-inf")), mask=ids < vocab)
    tl.debug_barrier()


@jit
def _process_logits(
    logits, state, slots, positions, out, scratch, vocab, tokens_width, mask_width,
    BLOCK: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr,
    BIASED_IDS: tl.constexpr, STOP_IDS: tl.constexpr, BAD_WORDS: tl.constexpr, WORD_TOKENS: tl.constexpr,
    MASK_BITS: tl.constexpr, MASK_PER_ROW: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    length = position_of(state, slot, positions, row) + 1
    if (length == 0) | (is_processed(state, slot, length - 1) == 0):
        return
    logits, scores = logits + row * vocab, out.table + row * vocab
    temperature = tl.load(state.temperature + slot)
    temperature = tl.where(temperature > 0, temperature, 1.0)
    repetition = tl.load(state.repetition_penalty + slot)
    presence = tl.load(state.presence_penalty + slot)
    frequency = tl.load(state.frequency_penalty + slot)

    # The row of scores first serves as the table of counts. Atomics bypass L1, so its readers must too.
    counted = tl.where((repetition != 1) | (presence != 0) | (frequency != 0), vocab, 0)
    history = state.tokens + slot * tokens_width
    if counted > 0:
        _count_tokens(scores, vocab, history, tl.load(state.prompt_length + slot), length, BLOCK)
    entry = tl.arange(0, BIASED_IDS)
    biased = entry < tl.load(state.bias_count + slot)
    bias_ids = tl.load(state.bias_ids + slot * BIASED_IDS + entry, mask=biased, other=0)
    bias_counts = tl.load(scores + bias_ids, mask=bias_ids < counted, other=0.0, cache_modifier=".cg")
    tl.debug_barrier()

    tops = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, vocab, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, mask=ids < vocab, other=0.0).to(tl.float32)
        counts = tl.load(scores + ids, mask=ids < counted, other=0.0, cache_modifier=".cg")
        x = tl.where(ids < vocab, _score(x, counts, repetition, presence, frequency, temperature), float("-inf"))
        tl.store(scores + ids, x, mask=ids < vocab)
        tops = tl.maximum(tops, x)
    tl.debug_barrier()
    moved = tl.load(logits + bias_ids).to(tl.float32) + tl.load(state.bias_values + slot * BIASED_IDS + entry)
    moved = _score(moved, bias_counts, repetition, presence, frequency, temperature)
    tl.store(scores + bias_ids, moved, mask=biased)
    tl.debug_barrier()
    stop = tl.arange(0, STOP_IDS)
    held_back = stop < tl.where(length < tl.load(state.min_length + slot), tl.load(state.stop_count + slot), 0)
    tl.store(scores + tl.load(state.stop_ids + slot * STOP_IDS + stop, held_back, other=0), float("-inf"), held_back)
    tl.debug_barrier()
    bad_words, masked = tl.load(state.bad_word_count + slot), tl.load(state.masked + slot)
    if bad_words > 0:
        words = state.bad_words + slot * BAD_WORDS * WORD_TOKENS
        _ban_bad_words(scores, words, bad_words, history, tl.load(state.prompt_length + slot), length, WORD_TOKENS)
    if masked != 0:
        nth = tl.where(masked == MASK_PER_ROW, length - 1 - tl.load(state.position + slot), 0)
        _apply_mask(scores, vocab, state.mask + slot * mask_width + nth * tl.cdiv(vocab, MASK_BITS), MASK_BITS, BLOCK)

    min_p, top_k, top_p = tl.load(state.min_p + slot), tl.load(state.top_k + slot), tl.load(state.top_p + slot)
    lowest = -1e38
    if (min_p > 0) | (top_k > 0) | (top_p < 1):
        edits = tl.load(state.bias_count + slot) + bad_words + masked
        if (edits > 0) | (length < tl.load(state.min_length + slot)):
            tops = lane_tops(scores, vocab, BLOCK)
        scratch += row * (BLOCK + LANES * DEPTH)
        lowest = cutoff(scores, vocab, tops, scratch, min_p, top_k, top_p, LANES, DEPTH)
    tl.store(out.cutoffs + row, lowest)
