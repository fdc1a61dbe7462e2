import numpy as np
import torch

from rollout.kernels.attention_plan import (
    CHUNK,
    STRIDE,
    AttentionMetadata,
    DecodeWork,
    new_partials,
    plan_decode,
    plan_prefill,
    plan_unsplit,
)
from rollout.kernels.kv_layout import PAGE
from rollout.kernels.slots import BAD_WORD_TOKENS, new_slot_state

LARGEST_VOCAB = 151_936


def assert_close(actual, expected, roundings=2):
    """Within so many roundings of the output's type, relative to the largest element."""
    tolerance = max(roundings * torch.finfo(actual.dtype).eps, 1e-5) * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def ints(values, device):
    return torch.tensor(np.asarray(values), dtype=torch.int32, device=device)


def prefill_batch(table, spans, group):
    """`spans` holds a (slot, start, stop) for each sequence."""
    slots = [slot for slot, start, stop in spans for _ in range(start, stop)]
    positions = [at for _, start, stop in spans for at in range(start, stop)]
    work = plan_prefill([stop - start for _, start, stop in spans], group)
    return AttentionMetadata(table, *(ints(x, table.device) for x in (slots, positions, work)))


def decode_batch(table, slots, positions, heads, group, dim, trimmed=None, live=None, unsplit=False):
    """A decode batch, and the order in which it puts the sequences. A row at -1 has ended since it was planned.

    With `live`, so many of each sequence's rows take part, and all have as many rows as the one with the most.
    """
    slots, positions, width = np.array(slots), np.array(positions), max(live or [1])
    ends = table.cpu().numpy()[slots, STRIDE // PAGE - 1 :: STRIDE // PAGE]
    lengths = np.where(positions < 0, positions.max(), positions) + width
    ends[np.arange(1, ends.shape[1] + 1) * STRIDE > lengths[:, None]] = -1
    plan = plan_decode(slots, ends, lengths, group, heads // group, trimmed, width)
    partials = new_partials(width * ends.size * STRIDE // CHUNK, heads, dim, table.device).fill_(torch.nan)
    positions = np.where(np.arange(width) < np.array(live or 1)[..., None], positions[:, None] + np.arange(width), -1)
    arrays = (slots[plan.order].repeat(width), positions[plan.order].ravel(), plan.work, plan.partial_starts)
    slots, positions, *planned = (ints(x, table.device) for x in arrays)
    items = ints([*plan_unsplit(plan, lengths, width), (0, 0)], table.device) if unsplit else None
    decode = DecodeWork(len(slots), *planned, partials, plan.wide, width, items)
    return AttentionMetadata(table, slots, positions, None, decode), plan.order


def slot_state(
    rows, device, history=(1, 2, 3), prompt_length=2, bias=None, stop_ids=(), bad_words=(), allowed=None, **settings
):
    """`rows` live sequences that differ only in their keys."""
    state = new_slot_state(rows, len(history) + 8, LARGEST_VOCAB, device)
    padded = [token for word in bad_words for token in [-1] * (BAD_WORD_TOKENS - len(word)) + list(word)]
    state.bad_words[:, : len(padded)] = ints(padded, device)
    if allowed is not None:
        bits = np.isin(np.arange(LARGEST_VOCAB), allowed)
        state.mask[:] = ints(np.packbits(bits, bitorder="little").view(np.int32), device)
        settings["masked"] = 1
    if bad_words:
        settings["bad_word_count"] = len(bad_words)
    state.tokens[:, : len(history)] = ints(history, device)
    state.key.copy_(torch.randint(-(2**63), 2**63 - 1, (rows,), generator=torch.Generator().manual_seed(1)))
    bias = bias or {}
    state.bias_ids[:, : len(bias)] = ints(list(bias), device)
    state.bias_values[:, : len(bias)] = torch.tensor(list(bias.values()))
    state.stop_ids[:, : len(stop_ids)] = ints(stop_ids, device)
    values = {
        "position": len(history) - 1,
        "prompt_length": prompt_length,
        "max_length": len(history) + 8,
        "temperature": 1.0,
        "top_p": 1.0,
        "repetition_penalty": 1.0,
        "bias_count": len(bias),
        "stop_count": len(stop_ids),
        "processed": int(bool(bias or settings.keys() - {"temperature", "min_length", "max_length"})),
    }
    for name, value in (values | settings).items():
        getattr(state, name).fill_(value)
    return state, torch.arange(rows, dtype=torch.int32, device=device)
