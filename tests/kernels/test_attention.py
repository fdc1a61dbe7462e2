from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollout.kernels.attention import attention
from rollout.kernels.attention_plan import CHUNK, STRIDE, AttentionOptions, most_narrow_rows, plan_decode, query_tiles
from rollout.kernels.attention_reference import attention_reference
from rollout.kernels.kv_layout import PAGE, LayerCache

from .helpers import assert_close, decode_batch, ints, prefill_batch


@pytest.fixture(autouse=True, scope="module")
def wide_items_however_few():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rollout.kernels.attention_plan.WIDE_LAUNCH_COST", 0)
        yield


class Group:
    """Sequences with a common prefix. Slots `i` and `size + i` hold the same one, shared and unshared."""

    def __init__(self, device, dtype, heads, kv_heads, dim, prefix, lengths):
        self.heads, self.group, self.dim, self.size = heads, heads // kv_heads, dim, len(lengths)
        width = (max(lengths) // CHUNK + 1) * CHUNK // PAGE
        self.queries = (2 * torch.randn(self.size, width * PAGE, heads, dim, device=device)).to(dtype)
        self.kv = torch.randn(2, self.size, width * PAGE, kv_heads, dim, device=device).to(dtype)
        self.kv[:, :, :prefix] = self.kv[:, :1, :prefix].clone()
        for i, length in enumerate(lengths):
            self.kv[:, i, length:] = torch.nan  # what an earlier user of the page may have left

        self.table = torch.randperm(2 * self.size * width, device=device).view(-1, width).int()
        pages = self.kv.new_empty(2, self.table.numel(), kv_heads, PAGE, dim)
        pages[:, self.table] = self.kv.repeat(1, 2, 1, 1, 1).unflatten(2, (width, PAGE)).transpose(3, 4)
        self.table[: self.size, : prefix // PAGE] = self.table[0, : prefix // PAGE].clone()
        self.cache = LayerCache(*pages)

    def prefill(self, spans, op=attention):
        batch = prefill_batch(self.table, spans, self.group)
        return op(self.queries[batch.slots % self.size, batch.positions], self.cache, batch)

    def decode(self, slots, positions, op=attention):
        batch, order = decode_batch(self.table, slots, positions, self.heads, self.group, self.dim)
        self.keys_read = int((batch.decode.work[1:, 4] - batch.decode.work[1:, 3]).sum())
        return op(self.queries[batch.slots % self.size, batch.positions], self.cache, batch)[np.argsort(order)]

    def exact(self, i, position, scale=None, window=None, cap=None, sinks=None):
        first = max(position + 1 - window, 0) if window else 0
        keys, values = self.kv[:, i, first : position + 1].double().repeat_interleave(self.group, dim=2)
        scores = torch.einsum("hd,thd->ht", self.queries[i, position].double(), keys) * (scale or self.dim**-0.5)
        scores = cap * (scores / cap).tanh() if cap else scores
        scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], dim=1)
        return torch.einsum("ht,thd->hd", scores.softmax(dim=1)[:, : len(values)], values)


@pytest.mark.parametrize("op", [attention, attention_reference])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(6, 2, 32), (1, 1, 80)])
def test_prefill_and_decode_match_the_definition(triton_device, dtype, op, heads, kv_heads, dim):
    lengths = [300, 290, 513]
    group = Group(triton_device, dtype, heads, kv_heads, dim, prefix=280, lengths=lengths)
    spans = [(0, 0, 3), (1, 245, 290), (2, 510, 513)]
    expected = [group.exact(i, at) for i, start, stop in spans for at in range(start, stop)]
    assert_close(group.prefill(spans, op), torch.stack(expected))

    rows = [(2, 512), (3, 0), (0, 299), (4, 255), (1, 289), (5, 256)]
    expected = [group.exact(slot % 3, at) for slot, at in rows]
    assert_close(group.decode(*zip(*rows, strict=True), op), torch.stack(expected))


@pytest.mark.parametrize("op", [attention, attention_reference])
@pytest.mark.parametrize(
    "options", [AttentionOptions(window=1), AttentionOptions(window=150), AttentionOptions(0.4, 270, 5.0)], ids=str
)
def test_a_window_a_scale_and_a_cap_match_the_definition(triton_device, op, options):
    """The rows share a wide item, which some of them have left behind, and one has ended."""
    lengths = [400, 404, 405, 406, 407, 524, 525, 526, 600]
    group, op = Group(triton_device, torch.float32, 8, 1, 16, 390, lengths), partial(op, options=options)
    spans = [(0, 0, 3), (1, 253, 258), (8, 520, 530)]
    expected = [group.exact(i, at, *options) for i, start, stop in spans for at in range(start, stop)]
    assert_close(group.prefill(spans, op), torch.stack(expected))

    expected = torch.stack([group.exact(i, length - 1, *options) for i, length in enumerate(lengths)])
    assert_close(group.decode(range(9), [-1] + [length - 1 for length in lengths[1:]], op)[1:], expected[1:])
    assert_close(group.decode(range(9, 18), [length - 1 for length in lengths], op), expected)


@pytest.mark.parametrize("op", [attention, attention_reference])
@pytest.mark.parametrize("lengths", [[600, 300], [600, 330, 300, 420, 421, 422]], ids=["narrow", "wide"])
def test_pages_behind_a_window_are_never_read(triton_device, op, lengths):
    """The rows share a chunk, of which the first row has given up more than the others may."""
    group, window = Group(triton_device, torch.float32, 8, 1, 16, 290, lengths), 100
    op, last = partial(op, options=AttentionOptions(window=window)), [length - 1 for length in lengths]
    expected = torch.stack([group.exact(i, at, window=window) for i, at in enumerate(last)])
    batch, order = decode_batch(group.table, range(len(last)), last, 8, 8, 16, trimmed=np.array(last))
    for i, at in enumerate(last):
        group.table[i, : (at - window + 1) // PAGE] = group.table[i, -1]  # which holds NaN
    assert_close(op(group.queries[batch.slots, batch.positions], group.cache, batch)[np.argsort(order)], expected)
    assert_close(group.prefill([(i, at, at + 1) for i, at in enumerate(last)], op), expected)


@pytest.mark.parametrize("op", [attention, attention_reference])
def test_a_sink_takes_its_share_of_each_head(triton_device, dtype, op):
    group = Group(triton_device, dtype, 6, 2, 16, prefix=0, lengths=[300])
    sinks = torch.linspace(-3, 9, 6, device=triton_device).to(dtype)
    expected = torch.stack([group.exact(0, at, sinks=sinks) for at in (0, 1, 299)])
    assert_close(group.prefill([(0, 0, 2), (1, 299, 300)], partial(op, sinks=sinks)), expected)
    assert_close(group.decode([0, 1], [0, 299], partial(op, sinks=sinks)), expected[::2])


@pytest.mark.parametrize(
    ("size", "ended"), [(2, 0), (2, 1), *(pytest.param(9, ended, marks=pytest.mark.slow) for ended in (0, 4, 8))]
)
def test_an_ended_row_does_not_disturb_those_that_share_with_it(triton_device, size, ended):
    group = Group(triton_device, torch.float32, 8, 1, 16, prefix=390, lengths=[400] * size)
    live = [i for i in range(size) if i != ended]  # their full strides are equal, so the plan keeps this order
    result = group.decode(range(size), [399 if i in live else -1 for i in range(size)])
    assert_close(result[live], torch.stack([group.exact(i, 399) for i in live]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"),
    [(12, 2, 128), (32, 8, 128), (9, 3, 64), (4, 4, 96), (14, 2, 64), (16, 4, 256), (16, 1, 256), (8, 1, 512)],
)
def test_prefill_decode_and_shared_decode_give_the_same_bits(dtype, heads, kv_heads, dim):
    lengths = [1101, 1152, 1153, 1280, 1281, 1500, 2047, 2600] + [1200 + 7 * i for i in range(16)]
    size = len(lengths)
    group = Group("cuda", dtype, heads, kv_heads, dim, prefix=1100, lengths=lengths)
    whole = [group.prefill([(i, 0, length)]) for i, length in enumerate(lengths)]
    expected = torch.stack([out[-1] for out in whole])
    assert_close(expected, torch.stack([group.exact(i, length - 1) for i, length in enumerate(lengths)]))
    last = [length - 1 for length in lengths]

    assert torch.equal(group.decode(range(size, 2 * size), last), expected)
    unshared = group.keys_read
    assert torch.equal(group.decode(range(size), last), expected)
    tiles = -(-size // (query_tiles(group.group)[size > most_narrow_rows(group.group)] // group.group))
    assert unshared - group.keys_read >= 1024 * (size - tiles), "the prefix was not read once per tile"

    assert torch.equal(group.decode(range(3), last[:3]), expected[:3])

    for at in (0, 1, 63, 64, 255, 256, 700, 1100):
        assert torch.equal(group.decode([7], [at])[0], whole[7][at])
    chunks = [group.prefill([(3, 5, 9), (7, start, min(start + 333, 2600))])[4:] for start in range(0, 2600, 333)]
    assert torch.equal(torch.cat(chunks), whole[7])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [AttentionOptions(window=100), AttentionOptions(window=700), AttentionOptions(0.1, 1024, 30.0)], ids=str
)
def test_a_window_leaves_the_bits_the_same_on_every_route(dtype, options):
    lengths = [1101, 1123, 1124, 1280, 1281, 1500, 2047, 2600] + [1200 + 37 * i for i in range(16)]
    size, last, op = len(lengths), [length - 1 for length in lengths], partial(attention, options=options)
    group = Group("cuda", dtype, 32, 8, 128, prefix=1100, lengths=lengths)
    whole = [group.prefill([(i, 0, length)], op) for i, length in enumerate(lengths)]
    expected = torch.stack([out[-1] for out in whole])
    assert_close(expected, torch.stack([group.exact(i, at, *options) for i, at in enumerate(last)]))
    assert torch.equal(group.decode(range(size), last, op), expected)
    assert torch.equal(group.decode(range(size, 2 * size), last, op), expected)
    chunks = [group.prefill([(7, start, min(start + 333, 2600))], op) for start in range(0, 2600, 333)]
    assert torch.equal(torch.cat(chunks), whole[7])


def plan_for(paths, group):
    """A sequence is a path of choices, one per stride, and one token more."""
    pages, ends = {}, np.full((len(paths), 12), -1)
    for i, path in enumerate(paths):
        ends[i, : len(path)] = [pages.setdefault(tuple(path[: s + 1]), len(pages)) for s in range(len(path))]
    return plan_decode(np.arange(len(paths)), ends, np.array([len(path) * STRIDE + 1 for path in paths]), group, 2)


@given(
    st.lists(st.lists(st.sampled_from([0, 0, 0, 1]), max_size=11), min_size=1, max_size=40), st.sampled_from([1, 6, 32])
)
def test_a_decode_plan_gives_each_row_each_of_its_keys_once_and_in_order(paths, group):
    plan = plan_for(paths, group)
    reached = {}
    for i, (first, count, slot, start, stop) in enumerate(plan.work[1:]):
        wide = i < plan.work[0, 0]
        assert count * group <= query_tiles(group)[int(wide)]
        assert not wide or len(paths) > most_narrow_rows(group)
        for member in plan.order[first : first + count]:
            if wide or count > 1:
                assert paths[member][: stop // STRIDE] == paths[slot][: stop // STRIDE]
                assert len(paths[member]) * STRIDE >= stop
            else:
                assert member == slot
            assert reached.get((member, start // CHUNK), start // CHUNK * CHUNK) == start
            reached[member, start // CHUNK] = stop
    chunks = [(i, chunk) for i, path in enumerate(paths) for chunk in range(len(path) * STRIDE // CHUNK + 1)]
    assert reached == {(i, chunk): (chunk + 1) * CHUNK for i, chunk in chunks}


def test_groups_read_their_prompts_once_however_they_are_interleaved():
    paths = [[0, prompt, 0, 0, 0, 0, sample] for sample in range(8) for prompt in range(3)]
    work = plan_for(paths, group=6).work
    assert sorted(work[1 : work[0, 0] + 1, [1, 3, 4]].tolist()) == [[8, 0, 256]] * 3 + [[8, 256, 384]] * 3
    assert work[work[0, 0] + 1 :, [1, 3, 4]].tolist() == [[1, 384, 512]] * 24


def test_a_few_shared_keys_are_not_worth_a_launch(monkeypatch):
    monkeypatch.setattr("rollout.kernels.attention_plan.WIDE_LAUNCH_COST", 16)
    assert not plan_for([[0] * 4] * 8, group=6).wide
    assert plan_for([[0] * 8] * 8, group=6).wide


@pytest.mark.parametrize("window", [None, 50])
def test_prefill_gives_each_querys_log_sum_exp_with_pages_of_one_token(triton_device, dtype, window):
    queries, keys, values = (torch.randn(300, heads, 32, device=triton_device).to(dtype) for heads in (3, 1, 1))
    batch = prefill_batch(ints([range(300 + STRIDE)], triton_device), [(0, 0, 300)], 3)
    found = torch.empty(300, 3, device=triton_device)
    attention(queries, LayerCache(keys[:, :, None], values[:, :, None]), batch, AttentionOptions(window=window), found)
    back = torch.arange(300, device=triton_device)[:, None] - torch.arange(300, device=triton_device)
    scores = torch.einsum("qhd,kd->hqk", queries.double(), keys[:, 0].double()) / 32**0.5
    expected = scores.masked_fill((back < 0) | (back >= (window or 300)), -torch.inf).logsumexp(dim=2).T
    torch.testing.assert_close(found, expected.float(), rtol=0, atol=1e-4)
