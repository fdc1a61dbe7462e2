"""A hash table from a group's n-grams to the token that last followed each, and drafts made from it.

An entry is the top of a hash with a token below it. Writers may race, and later entries push earlier ones out. Both
only change which draft is tried.
"""

from typing import NamedTuple

import torch

from . import backend
from .backend import jit, pdl_wait, tl

LONGEST = 8
_LENGTHS = sum(1 << length - 1 for length in (1, 2, 4, LONGEST))
"""A bit for each length of n-gram that is kept."""
_TOKEN_BITS, _TOKEN_MASK, _PLACE_SHIFT = tl.constexpr(24), tl.constexpr(2**24 - 1), tl.constexpr(40)
MOST_ENTRIES = 1 << 23


class NgramIndex(NamedTuple):
    table: torch.Tensor
    """int64. Its size is a power of two, and it may start with any contents."""
    groups: torch.Tensor
    """For each slot, an int64 that sequences share if they are to draft from each other."""
    indexed: torch.Tensor
    """For each slot, how many of its tokens are in the table."""
    factors: torch.Tensor


def new_index(table: torch.Tensor, slots: int) -> NgramIndex:
    factors = torch.randint(-(2**63), 2**63 - 1, (LONGEST,), generator=torch.Generator().manual_seed(0), device="cpu")
    return NgramIndex(
        table, table.new_zeros(slots), table.new_zeros(slots, dtype=torch.int32), (factors | 1).to(table.device)
    )


def index_tokens(index: NgramIndex, tokens: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor) -> None:
    """Enter the tokens up to each slot's position. `tokens` and `positions` are the fields of a `SlotState`."""
    if not backend.use_triton(tokens):
        return index_tokens_reference(index, tokens, slots, positions)
    sizes = (tokens.stride(0), len(index.table) - 1)
    backend.launch(
        _index, (len(slots),), index, tokens, slots, positions, *sizes, LONGEST=LONGEST, LENGTHS=_LENGTHS, BLOCK=64
    )


def look_up(
    index: NgramIndex, tokens: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor, count: int, vocab: int
) -> torch.Tensor:
    """`[slots, count]`: each draft follows the longest known n-gram before it. From the first unknown one on, -1."""
    if not backend.use_triton(tokens):
        return look_up_reference(index, tokens, slots, positions, count, vocab)
    drafts, sizes = slots.new_empty(len(slots), count), (tokens.stride(0), len(index.table) - 1, vocab)
    meta = {"LONGEST": LONGEST, "LENGTHS": _LENGTHS, "COUNT": count, "num_warps": 1}
    backend.launch(_look_up, (len(slots),), index, tokens, slots, positions, drafts, *sizes, **meta)
    return drafts


def index_tokens_reference(
    index: NgramIndex, tokens: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor
) -> None:
    firsts, stops = index.indexed[slots], positions[slots] + 1
    counts = (stops - firsts).clamp_(min=0)
    rows = torch.repeat_interleave(counts)
    owners, at = slots[rows], torch.arange(len(rows), device=rows.device) + (stops - counts.cumsum(0))[rows]
    places, tags = _hashes_reference(index, owners, _before(tokens, owners, at))
    index.table[places] = tags << _TOKEN_BITS.value | tokens[owners, at, None]
    index.indexed[slots] = stops.maximum(firsts)


def look_up_reference(
    index: NgramIndex, tokens: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor, count: int, vocab: int
) -> torch.Tensor:
    recent, drafts, going = _before(tokens, slots, positions[slots] + 1), [], positions[slots, None] >= 0
    for _ in range(count):
        places, tags = _hashes_reference(index, slots, recent)
        entries = index.table[places]
        found = entries & _TOKEN_MASK.value
        known = (entries >> _TOKEN_BITS.value == tags) & (found < vocab)
        going = going & known.any(dim=1, keepdim=True)
        drafts.append(found.gather(1, known.cumsum(dim=1).argmax(dim=1, keepdim=True)).where(going, -1))
        recent = torch.cat([drafts[-1], recent[:, :-1]], dim=1)
    return torch.cat(drafts, dim=1).int()


def _before(tokens: torch.Tensor, slots: torch.Tensor, stops: torch.Tensor) -> torch.Tensor:
    """The latest first, and -1 before the start."""
    at = stops[:, None] - 1 - torch.arange(LONGEST, device=stops.device)
    return tokens[slots[:, None], at.clamp(min=0)].long().masked_fill_(at < 0, -1)


def _hashes_reference(
    index: NgramIndex, slots: torch.Tensor, recent: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    kept = [i for i in range(LONGEST) if _LENGTHS >> i & 1]
    hashes = ((recent + 2) * index.factors).cumsum(dim=1)[:, kept] + index.groups[slots, None]
    return hashes >> _PLACE_SHIFT.value & len(index.table) - 1, hashes >> _TOKEN_BITS.value


@jit
def _hashes(index, slot, recent, last_place):
    """The places and the tags of the n-grams that end with the first column of `recent`, the shortest first."""
    factors = tl.load(index.factors + tl.arange(0, recent.shape[1]))[None, :]
    hashes = tl.cumsum((recent.to(tl.int64) + 2) * factors, axis=1) + tl.load(index.groups + slot)
    return (hashes >> _PLACE_SHIFT) & last_place, hashes >> _TOKEN_BITS


@jit
def _index(
    index, tokens, slots, positions, tokens_width, last_place,
    LONGEST: tl.constexpr, LENGTHS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    slot, back = tl.load(slots + tl.program_id(0)).to(tl.int64), tl.arange(0, LONGEST)[None, :]
    start, stop, own = tl.load(index.indexed + slot), tl.load(positions + slot) + 1, tokens + slot * tokens_width
    tl.debug_barrier()  # every warp has read the count before any overwrites it
    for first in range(start, stop, BLOCK):
        at = first + tl.arange(0, BLOCK)[:, None]
        recent = tl.load(own + at - 1 - back, mask=(at > back) & (at < stop), other=-1)
        places, tags = _hashes(index, slot, recent, last_place)
        entries = (tags << _TOKEN_BITS) | tl.load(own + at, mask=at < stop, other=0)
        tl.store(
            index.table + places,
            entries,
            mask=(at < stop) & ((tl.full([1, LONGEST], LENGTHS, tl.int32) >> back) & 1 == 1),
        )
    tl.store(index.indexed + slot, tl.maximum(start, stop))


@jit
def _look_up(
    index, tokens, slots, positions, drafts, tokens_width, last_place, vocab,
    LONGEST: tl.constexpr, LENGTHS: tl.constexpr, COUNT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    slot, back = tl.load(slots + tl.program_id(0)).to(tl.int64), tl.arange(0, LONGEST)[None, :]
    position, kept = tl.load(positions + slot), (tl.full([1, LONGEST], LENGTHS, tl.int32) >> back) & 1 == 1
    recent, draft = tl.load(tokens + slot * tokens_width + position - back, mask=back <= position, other=-1), position
    for nth in tl.static_range(COUNT):
        places, tags = _hashes(index, slot, recent, last_place)
        entries = tl.load(index.table + places, mask=kept, other=0)
        found = (entries & _TOKEN_MASK).to(tl.int32)
        known = kept & (entries >> _TOKEN_BITS == tags) & (found < vocab)
        best = tl.max(tl.where(known, (back << _TOKEN_BITS) | found, -1))
        draft = tl.where((draft < 0) | (best < 0), -1, best & _TOKEN_MASK)
        tl.store(drafts + tl.program_id(0) * COUNT + nth, draft)
        older = tl.sum(tl.where(back == back.T + 1, recent.T, 0), axis=0)[None, :]
        recent = tl.where(back == 0, draft, older)
