import pytest
import torch
from torch.nn import functional

from rollout.kernels.experts import combine_reference, experts, grouped_linear_reference, tiled_grouped_linear
from rollout.kernels.kv_layout import PAGE
from rollout.kernels.linear import Tiling
from rollout.kernels.router import new_counts, route, route_reference

from .helpers import assert_close, ints, prefill_batch


def experts_reference(x, gate_up, down, choice, positions):
    hidden = grouped_linear_reference(x, gate_up, choice, gated=True)
    return combine_reference(grouped_linear_reference(hidden, down, choice), choice, positions)


class Mixture:
    def __init__(self, device, dtype, rows, count, chosen, hidden, width):
        def normal(*shape):
            return torch.randn(shape, device=device, dtype=dtype)

        self.x, self.logits = normal(rows, hidden), normal(rows, count)
        self.logits[:, 1] += 3  # so that one expert takes several tiles
        self.gate_up, self.down = normal(count, 2 * width, hidden) / hidden**0.5, normal(count, hidden, width)
        self.table = torch.randperm(-(-rows // PAGE), device=device).int()[None]
        self.routes = torch.full((self.table.numel() * PAGE, chosen), -1, dtype=torch.int16, device=device)

    def choose(self, rows=None, dead=(), renormalise=True, op=route):
        rows = rows or range(len(self.x))
        batch = prefill_batch(self.table, [(0, rows.start, rows.stop)], 1)
        batch.positions[list(dead)] = -1
        counts = new_counts(1, len(self.down), self.x.device)[0]
        return op(self.logits[rows.start : rows.stop].clone(), renormalise, batch, self.routes, counts), batch.positions

    def run(self, rows=None, op=experts, **settings):
        x = self.x[rows.start : rows.stop].clone() if rows else self.x
        return op(x, self.gate_up, self.down, *self.choose(rows, **settings))

    def recorded(self):
        return self.routes.unflatten(0, (-1, PAGE))[self.table[0]].flatten(0, 1)[: len(self.x)].long()

    def exact(self, renormalise):
        ids = self.logits.double().argsort(dim=1, descending=True, stable=True)[:, : self.routes.shape[1]]
        topk_weights = self.logits.double().softmax(dim=1).gather(1, ids)
        topk_weights /= topk_weights.sum(dim=1, keepdim=True) if renormalise else 1
        inner = torch.einsum("rh,eoh->reo", self.x.double(), self.gate_up.double())
        outer = torch.einsum("rei,ehi->reh", functional.silu(inner[..., 0::2]) * inner[..., 1::2], self.down.double())
        return ids, (outer[torch.arange(len(ids))[:, None], ids] * topk_weights[..., None]).sum(dim=1)


@pytest.mark.parametrize("ops", [(route, experts), (route_reference, experts_reference)], ids=["triton", "reference"])
@pytest.mark.parametrize(
    ("rows", "count", "chosen", "renormalise"), [(1, 8, 2, True), (3, 3, 3, True), (37, 12, 3, False)]
)
def test_a_mixture_matches_the_definition(triton_device, dtype, ops, rows, count, chosen, renormalise):
    mixture = Mixture(triton_device, dtype, rows, count, chosen, hidden=136, width=40)
    result = ops[1](mixture.x, mixture.gate_up, mixture.down, *mixture.choose(renormalise=renormalise, op=ops[0]))
    ids, expected = mixture.exact(renormalise)
    assert torch.equal(mixture.recorded(), ids)
    assert_close(result, expected)


@pytest.mark.parametrize("op", [route, route_reference])
def test_ties_nan_and_rows_that_take_no_part_harm_no_other_row(triton_device, op):
    mixture = Mixture(triton_device, torch.float32, 6, 5, 2, hidden=32, width=16)
    mixture.logits[0], mixture.logits[1], mixture.logits[2:4], mixture.x[3] = 0.5, -torch.inf, torch.nan, torch.nan
    choice, positions = mixture.choose(dead=[3], op=op)
    result = experts(mixture.x, mixture.gate_up, mixture.down, choice, positions)
    assert mixture.recorded()[:4].tolist() == [[0, 1], [0, 1], [0, 1], [-1, -1]]
    assert choice.counts.sum() == 10
    assert result[1:3].isnan().all() and not result[3].any()
    assert_close(result[[0, 4, 5]], mixture.exact(renormalise=True)[1][[0, 4, 5]])


def test_the_grid_holds_the_routing_that_needs_most_tiles(triton_device):
    mixture = Mixture(triton_device, torch.float32, 16 * 4 + 13, 13, 1, hidden=16, width=16)
    mixture.logits[:] = functional.one_hot(ints([0] * 65 + [*range(1, 13)], triton_device).long())
    result = tiled_grouped_linear(Tiling(16, 32, 16, 4, 2, tma=False), mixture.x, mixture.down, mixture.choose()[0])
    assert_close(
        result, torch.einsum("ri,rhi->rh", mixture.x.double(), mixture.down[mixture.recorded()[:, 0]].double())
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "chosen", "hidden", "width"), [(128, 8, 2048, 768), (8, 2, 1000, 1432)])
def test_a_row_has_the_same_bits_in_any_batch(dtype, count, chosen, hidden, width):
    mixture = Mixture("cuda", dtype, 3000, count, chosen, hidden, width)
    whole = mixture.run()
    assert_close(whole, mixture.run(op=experts_reference))
    for size in (1, 4, 16, 50, 200, 512, 1000):
        assert torch.equal(mixture.run(range(77, 77 + size)), whole[77 : 77 + size])
