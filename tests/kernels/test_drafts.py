"""The ops' part in speculation: several rows for each sequence, and the table of n-grams."""

from functools import partial

import numpy as np
import pytest
import torch

from rollout.kernels.attention import attention
from rollout.kernels.attention_plan import STRIDE, AttentionOptions, plan_decode, plan_unsplit, unsplit_is_faster
from rollout.kernels.attention_reference import attention_reference
from rollout.kernels.logits_processing import new_processed_logits
from rollout.kernels.ngrams import index_tokens, index_tokens_reference, look_up, look_up_reference, new_index
from rollout.kernels.sampling import sample, sample_reference
from rollout.kernels.slots import FAILED, SamplerOutput, advance, advance_reference, new_sampler_output
from rollout.kernels.state_layout import StateSpec

from .delta_net import DeltaNet
from .helpers import assert_close, decode_batch, ints, slot_state
from .test_attention import Group, wide_items_however_few  # noqa: F401
from .test_delta_net import OPS, REAL
from .test_fp8 import in_fp8


def verified(group, lengths, live, op, unsplit):
    """Each sequence's last `live` tokens, as the first of its rows."""
    firsts = [length - count for length, count in zip(lengths, live, strict=True)]
    batch, order = decode_batch(
        group.table, range(len(live)), firsts, group.heads, group.group, group.dim, live=live, unsplit=unsplit
    )
    out = op(group.queries[batch.slots, batch.positions], group.cache, batch).unflatten(0, (len(live), -1))[
        np.argsort(order)
    ]
    return torch.cat([rows[:count] for rows, count in zip(out, live, strict=True)])


@pytest.mark.parametrize(("op", "unsplit"), [(attention, False), (attention, True), (attention_reference, False)])
@pytest.mark.parametrize(
    ("heads", "window", "width", "has_sinks"),
    [(2, None, 4, False), (6, 150, 4, False), (6, 150, 4, True), (4, None, 3, False)],
)
def test_each_draft_attends_to_the_tokens_up_to_itself(triton_device, op, unsplit, heads, window, width, has_sinks):
    lengths, live = [400, 514, 405, 450, 513, 391, 600], [width, width, 1, 3, 2, 0, width]
    group = Group(triton_device, torch.float32, heads, 1, 16, 390, lengths)
    sinks = torch.linspace(-3, 9, heads, device=triton_device) if has_sinks else None
    found = verified(group, lengths, live, partial(op, options=AttentionOptions(window=window), sinks=sinks), unsplit)
    rows = [(i, at) for i, length in enumerate(lengths) for at in range(length - live[i], length)]
    expected = [group.exact(i, at, window=window, sinks=sinks) for i, at in rows]
    assert_close(found, torch.stack(expected))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(12, 2, 128), (32, 8, 128), (9, 3, 64), (16, 4, 256), (16, 1, 128)]
)
@pytest.mark.parametrize("width", [3, 4])
@pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
def test_with_the_bits_of_prefill(dtype, heads, kv_heads, dim, width, fp8):
    lengths = [1105, 1153, 1154, 1281, 1283, 1500, 2049, 2600] + [1200 + 7 * i for i in range(16)]
    group, live = Group("cuda", dtype, heads, kv_heads, dim, prefix=1100, lengths=lengths), [width, 3, 1, 2] * 6
    group = in_fp8(group) if fp8 else group
    expected = group.prefill([(i, length - live[i], length) for i, length in enumerate(lengths)])
    for unsplit in (False, True):
        assert torch.equal(verified(group, lengths, live, attention, unsplit), expected)


@pytest.mark.parametrize(
    ("lengths", "shared", "fp8", "expected"),
    [
        ([3000] * 40, 256, False, True),
        ([3000] * 40, 256, True, False),
        ([3000] * 8, 256, False, False),
        ([300] * 100 + [8000], 0, False, False),
        ([4200] * 64, 4096, False, False),
    ],
    ids=["many", "too few for fp8", "few", "one far longer", "mostly shared"],
)
def test_keys_stay_split_unless_the_sequences_alone_fill_the_gpu(lengths, shared, fp8, expected):
    lengths, ends = np.array(lengths), np.arange(len(lengths) * 128).reshape(-1, 128)
    ends[:, : shared // STRIDE] = ends[0, : shared // STRIDE]
    ends[np.arange(1, 129) * STRIDE > lengths[:, None]] = -1
    plan = plan_decode(np.arange(len(lengths)), ends, lengths, group=4, kv_heads=8, width=4)
    assert unsplit_is_faster(plan, lengths, group=4, kv_heads=8, width=4, fp8=fp8) == expected


def test_unsplit_items_come_longest_first():
    lengths = np.array([300, 900, 10, 600])
    plan = plan_decode(np.arange(4), np.full((4, 16), -1), lengths, group=4, kv_heads=8, width=3)
    assert plan_unsplit(plan, lengths, width=3).tolist() == [[3, 3], [9, 3], [0, 3], [6, 3]]


def with_drafts(net, start, stop):
    """Sequence 0 from a state at `start`. Some of each step's drafts are wrong: they come from sequence 1."""
    found, step = [], 0
    while (at := start + len(found)) < stop:
        width = 3 if step % 3 == 1 else 4
        live = max(min(width, 15 - at % 16), 1)
        right, step = min(1 + step % 4, live), step + 1
        positions = [at + nth if nth < live else -1 for nth in range(width)]
        x = torch.stack([net.inputs[int(nth >= right), position] for nth, position in enumerate(positions)])
        batch = net.metadata(net.pages[torch.tensor([[0, 1]])], [0] * 2 * width, [-1] * width + positions)
        found += net.run(x.repeat(2, 1), batch._replace(tokens=width), None)[width : width + right]
    return torch.stack(found[: stop - start])


@pytest.mark.parametrize("ops", OPS)
def test_rejected_drafts_leave_no_trace_in_a_recurrent_state(triton_device, dtype, ops):
    net = DeltaNet(triton_device, dtype, StateSpec(1, 2, 12, 24, 4), sequences=2, length=44, states=2)
    net.ops = OPS[ops]
    net.prefill((0, 0, 5, -1, 0))
    assert_close(with_drafts(net, 5, 38), net.exact(0)[5:38])


@pytest.mark.parametrize("ops", OPS)
@pytest.mark.parametrize("column", [0, 15, 30, -1], ids=["query", "key", "value", "gate"])
def test_a_draft_that_is_not_finite_spoils_its_own_row_and_none_before(triton_device, ops, column):
    net = DeltaNet(triton_device, torch.float32, StateSpec(1, 2, 12, 24, 4), sequences=1, length=9, states=2)
    net.ops, expected = OPS[ops], net.exact(0)
    net.prefill((0, 0, 5, -1, 0))
    x, batch = net.inputs[0, 5:].clone(), net.metadata(net.pages[None, :2], [0] * 4, range(5, 9))._replace(tokens=4)
    x[2, column] = torch.nan
    found = net.run(x, batch, None)
    assert found[2].isnan().any()
    assert_close(found[:2], expected[5:7])
    assert_close(net.decode((0, 7, 0, 1))[0], expected[7])


@pytest.mark.gpu
def test_drafts_change_no_bit_of_a_recurrent_layer(dtype):
    net = DeltaNet("cuda", dtype, REAL, sequences=2, length=210, states=2)
    (whole,) = net.prefill((0, 0, 200, -1, 0))
    net.prefill((0, 0, 5, -1, 0))
    assert torch.equal(with_drafts(net, 5, 200), whole[5:])


@pytest.mark.parametrize("op", [sample, sample_reference])
def test_a_drafts_row_is_drawn_as_if_its_sequence_had_come_so_far(triton_device, op):
    settings = {"frequency_penalty": 2.0, "min_length": 6, "stop_ids": [9], "bad_words": [[7, 8]]}
    state, slots = slot_state(1, triton_device, history=(1, 2, 3, 7, 7, 5), **settings)
    logits, scores = torch.randn(4, 10, device=triton_device), new_processed_logits(4, 10, triton_device)
    expected = []
    for position in range(2, 6):
        state.position.fill_(position)
        expected.append(torch.stack(op(logits[position - 2, None].clone(), state, slots, scores)))
    state.position.fill_(2)
    found = op(logits, state, slots.repeat(4), scores, ints(range(2, 6), triton_device))
    torch.testing.assert_close(torch.stack(found), torch.cat(expected, dim=1))


@pytest.mark.parametrize("op", [advance, advance_reference])
def test_draws_count_up_to_the_first_that_no_draft_foresaw(triton_device, op):
    state, slots = slot_state(7, triton_device, stop_ids=[8])
    state.max_length[5], state.position[6] = 5, -1
    drafts = ints([[4, 5], [4, 9], [-1, -1], [4, 8], [4, 5], [4, -1], [4, 5]], triton_device)
    draws = ints([[4, 5, 6], [4, 5, 6], [4, 5, 6], [4, 8, 6], [4, 5, FAILED], [4, 5, 6], [4, 5, 6]], triton_device)
    floats, counts = torch.arange(21.0, device=triton_device), torch.zeros_like(slots)
    record = SamplerOutput(*(x.zero_() for x in new_sampler_output(7, 3, device=triton_device)))
    op(state, slots, SamplerOutput(draws.flatten(), -floats, floats), record, counts, drafts)
    assert (counts.tolist(), state.position.tolist()) == ([3, 2, 1, 2, 2, 2, 0], [5, 4, 3, -1, 4, -1, -1])
    kept = torch.arange(3, device=triton_device) < counts[:, None]
    assert torch.equal(record.tokens, draws * kept) and torch.equal(state.tokens[:, 3:6], draws * kept)
    assert torch.equal(record.sampler_logprobs, floats.view(7, 3) * kept)


@pytest.mark.parametrize(
    "ops", [(index_tokens, look_up), (index_tokens_reference, look_up_reference)], ids=["triton", "reference"]
)
def test_a_draft_follows_the_longest_ngram_that_its_group_has(triton_device, ops):
    device = triton_device if ops[0] is index_tokens else "cpu"  # the only place where the engine runs the reference
    texts = [[1, 2, 3, 4, 5, 6, 7, 9, 3, 8, *range(20, 90), 2], [50, 9], [2, 3], [0, 2, 3], [86, 87, 88], [1, 2]]
    tokens = ints([text + [99] * (90 - len(text)) for text in texts], device)
    positions, slots = ints([len(text) - 1 for text in texts[:-1]] + [-1], device), ints(range(6), device)
    index = new_index(torch.randint(-(2**63), 2**63 - 1, (1 << 16,), device=device), 6)
    index.groups[2] = -(2**62) + 12_345_678_901
    for so_far in (positions.clamp(max=3), positions):
        ops[0](index, tokens, slots, so_far)
    found = ops[1](index, tokens, slots, positions, 3, vocab=89).tolist()
    assert found == [[3, 4, 5], [3, 8, 20], [-1, -1, -1], [4, 5, 6], [-1, -1, -1], [-1, -1, -1]]
    assert index.indexed.tolist() == (positions + 1).tolist()
