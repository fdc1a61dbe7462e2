"""Draw a token per row and take its logprobs.

The draw is Gumbel-max in two levels: first a block of the vocabulary by its mass, then a token of that
block. It is exact, and needs noise for a few thousand candidates rather than for the whole vocabulary.
"""

import torch
from torch.nn import functional

from . import backend
from .backend import cdiv, jit, pdl_wait, power_of_two, tl
from .logits_processing import ProcessedLogits, is_processed, process_logits, process_logits_reference
from .logprobs import BLOCK, combine, load_scaled, logprobs_reference, summarise
from .noise import gumbel, gumbel_reference
from .slots import FAILED, SamplerOutput, SlotState, new_sampler_output, position_of


def sample(
    logits: torch.Tensor,
    state: SlotState,
    slots: torch.Tensor,
    scores: ProcessedLogits,
    positions: torch.Tensor | None = None,
) -> SamplerOutput:
    """Draw the next token of the live sequences in `slots`, or else the successors of their tokens at `positions`.

    `scores` is left as `process_logits` leaves it. A row with NaN in its logits, or with every token excluded, gets
    `FAILED`.
    """
    if not backend.use_triton(logits):
        return sample_reference(logits, state, slots, scores, positions)
    rows, vocab = logits.shape
    blocks = cdiv(vocab, BLOCK)
    summaries = scores.table.new_empty(rows, 4, blocks)
    draws = new_sampler_output(rows, device=logits.device)
    process_logits(logits, state, slots, scores, positions)
    shared = (logits, scores, state, slots, positions, summaries, vocab)
    backend.launch(_summarise_blocks, (blocks, rows), *shared, BLOCK=BLOCK)
    backend.launch(_draw, (rows,), *shared, draws, blocks, BLOCK=BLOCK, BLOCKS=power_of_two(blocks), num_warps=8)
    return draws


def sample_reference(
    logits: torch.Tensor,
    state: SlotState,
    slots: torch.Tensor,
    scores: ProcessedLogits,
    positions: torch.Tensor | None = None,
) -> SamplerOutput:
    positions = state.position[slots] if positions is None else positions
    process_logits_reference(logits, state, slots, scores, positions)
    rows, vocab = logits.shape
    key, position, temperature = state.key[slots, None], positions[:, None], state.temperature[slots, None]
    values = scores.table[:rows]
    relative = values - values.amax(dim=1, keepdim=True)
    relative.masked_fill_(values < scores.cutoffs[:rows, None], -torch.inf)
    blocked = functional.pad(relative, (0, -vocab % BLOCK), value=-torch.inf).view(rows, -1, BLOCK)
    log_masses = blocked.logsumexp(dim=2)
    every_row, every_block, offsets = (torch.arange(size, device=logits.device) for size in blocked.shape)

    block = (log_masses + gumbel_reference(key, position, 2 * every_block + 1)).argmax(dim=1)
    ids = block[:, None] * BLOCK + offsets
    tokens = ids[every_row, (blocked[every_row, block] + gumbel_reference(key, position, 2 * ids)).argmax(dim=1)]
    greedy = temperature[:, 0] == 0
    tokens[greedy] = values[greedy].argmax(dim=1)

    drawn = relative[every_row, tokens] - log_masses.logsumexp(dim=1)
    raw = logprobs_reference(logits, tokens[:, None], torch.where(greedy, 1.0, temperature[:, 0]))[:, 0]
    tokens = torch.where((raw + drawn).isfinite(), tokens, FAILED)
    return SamplerOutput(tokens.int(), raw, drawn.masked_fill(greedy, 0.0))


@jit
def _load_scores(logits, scores, row, vocab, ids, temperature, processed):
    if processed:
        x = tl.load(scores.table + row * vocab + ids, mask=ids < vocab, other=float("-inf"))
        x = tl.where(x >= tl.load(scores.cutoffs + row), x, float("-inf"))
    else:
        x = load_scaled(logits, ids, vocab, temperature)
    return x


@jit
def _summarise_blocks(
    logits, scores, state, slots, positions, summaries, vocab, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """Summarise each block twice: with only the temperature applied, and as it is drawn from."""
    pdl_wait(PDL)
    block, blocks, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + row)
    temperature = tl.load(state.temperature + slot)
    temperature = tl.where(temperature > 0, temperature, 1.0)
    processed = is_processed(state, slot, position_of(state, slot, positions, row))
    ids = block * BLOCK + tl.arange(0, BLOCK)
    logits, summary = logits + row * vocab, summaries + 4 * row * blocks + block
    top, mass = summarise(load_scaled(logits, ids, vocab, temperature), summary, blocks)
    if processed:
        summarise(_load_scores(logits, scores, row, vocab, ids, temperature, processed), summary + 2 * blocks, blocks)
    else:
        tl.store(summary + 2 * blocks, top)
        tl.store(summary + 3 * blocks, mass)


@jit
def _draw(
    logits, scores, state, slots, positions, summaries, vocab, draws, blocks,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    position, key = position_of(state, slot, positions, row), tl.load(state.key + slot)
    if position < 0:
        return
    temperature = tl.load(state.temperature + slot)
    greedy = temperature == 0
    temperature = tl.where(greedy, 1.0, temperature)
    logits, summary = logits + row * vocab, summaries + 4 * row * blocks
    raw_top, raw_log_mass, _, _ = combine(summary, blocks, BLOCKS)
    top, log_mass, tops, log_masses = combine(summary + 2 * blocks, blocks, BLOCKS)

    noise = gumbel(key, position, 2 * tl.arange(0, BLOCKS) + 1)  # odd counters for blocks, even for tokens
    block = tl.argmax(tl.where(greedy, tops, tops + log_masses + noise), axis=0)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    x = _load_scores(logits, scores, row, vocab, ids, temperature, is_processed(state, slot, position)) - top
    token = block * BLOCK + tl.argmax(tl.where(greedy, x, x + gumbel(key, position, 2 * ids)), axis=0)

    drawn = tl.max(tl.where(ids == token, x, float("-inf"))) - log_mass
    raw = load_scaled(logits, token, vocab, temperature) - raw_top - raw_log_mass
    tl.store(draws.tokens + row, tl.where(tl.abs(raw + drawn) < float("inf"), token, -1))
    tl.store(draws.logprobs + row, raw)
    tl.store(draws.sampler_logprobs + row, tl.where(greedy, 0.0, drawn))
